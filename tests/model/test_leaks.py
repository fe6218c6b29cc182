"""Change one token, and check which tokens' logits change."""

from dataclasses import replace

import pytest
import torch

from llmtrain.model.encoders.t5 import Seq2SeqBatch
from tests.model.family import PRESETS, randomised_model


def affected(model, batch, index, in_source=False):
    def changed(batch):
        return replace(batch, tokens=batch.tokens.index_put((torch.tensor(index),), (batch.tokens[index] + 1) % 301))

    other = replace(batch, source=changed(batch.source)) if in_source else changed(batch)
    with torch.no_grad():
        # Not exactly 0: a change of routing changes the shapes of the experts' matmuls.
        return (model(batch, logits_at=slice(None)) - model(other, logits_at=slice(None))).abs().amax(-1) > 1e-5


def documents(offsets):
    return torch.repeat_interleave(offsets.diff().long())


@pytest.mark.parametrize("backend", ["blocked", "sdpa"])
@pytest.mark.parametrize("model", ["model.style=speedrun", *(f"model={preset}" for preset in ("tiny", *PRESETS))])
def test_a_token_affects_exactly_the_tokens_that_may_attend_to_it(model, backend):
    model, config, batch = randomised_model(model, f"model.attention={backend}")
    indices, document = torch.arange(len(batch.tokens)), documents(batch.spans.queries)
    for index in indices[batch.mask][1::6].tolist():
        allowed = (document == document[index]) & ((indices >= index) | (not config.model.causal))
        assert affected(model, batch, index).equal(allowed)
    if isinstance(batch, Seq2SeqBatch):
        for index in batch.source.mask.nonzero().flatten()[::9].tolist():
            readers = documents(batch.cross.queries) == documents(batch.cross.keys)[index]
            assert affected(model, batch, index, in_source=True).equal(readers)


@pytest.mark.parametrize(("full_every", "reached"), [("null", 5), (2, 32)])
def test_a_window_limits_the_receptive_field_unless_a_layer_has_full_attention(full_every, reached):
    model, _, batch = randomised_model("model.window=3", f"model.full_every={full_every}")
    assert [block.attention.core.window for block in model.blocks.values()] == [3, 3 if reached == 5 else None]
    assert affected(model, batch, 96).nonzero().flatten().tolist() == list(range(96, 96 + reached))
