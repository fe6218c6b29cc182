"""Change one token, and see whose logits move."""

from dataclasses import replace

import pytest
import torch

from llmtrain.model.encoders.t5 import Seq2SeqBatch
from tests.model.family import PRESETS, scrambled


def moved(model, batch, place, in_source=False):
    def changed(batch):
        return replace(batch, tokens=batch.tokens.index_put((torch.tensor(place),), (batch.tokens[place] + 1) % 301))

    other = replace(batch, source=changed(batch.source)) if in_source else changed(batch)
    with torch.no_grad():
        # Not exactly 0: another routing gives the other tokens' matrix products another shape.
        return (model(batch, logits_at=slice(None)) - model(other, logits_at=slice(None))).abs().amax(-1) > 1e-5


def documents(offsets):
    return torch.repeat_interleave(offsets.diff().long())


@pytest.mark.parametrize("backend", ["blocked", "sdpa"])
@pytest.mark.parametrize("preset", ["tiny", *PRESETS])
def test_a_token_reaches_all_of_its_document_that_it_may_and_nothing_else(preset, backend):
    model, config, batch = scrambled(f"model={preset}", f"model.attention={backend}")
    places, document = torch.arange(len(batch.tokens)), documents(batch.spans.queries)
    for place in places[batch.mask][1::6].tolist():
        allowed = (document == document[place]) & ((places >= place) | (not config.model.causal))
        assert moved(model, batch, place).equal(allowed)
    if isinstance(batch, Seq2SeqBatch):
        for place in batch.source.mask.nonzero().flatten()[::9].tolist():
            readers = documents(batch.cross.queries) == documents(batch.cross.keys)[place]
            assert moved(model, batch, place, in_source=True).equal(readers)


@pytest.mark.parametrize(("full_every", "reached"), [("null", 5), (2, 32)])
def test_a_window_limits_the_reach_unless_a_layer_is_full(full_every, reached):
    model, _, batch = scrambled("model.window=3", f"model.full_every={full_every}")
    assert [block.attention.core.window for block in model.blocks.values()] == [3, 3 if reached == 5 else None]
    assert moved(model, batch, 96).nonzero().flatten().tolist() == list(range(96, 96 + reached))
