from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from llmtrain.data.rows import Row
from llmtrain.model.encoders.t5 import Seq2SeqBatch
from llmtrain.model.size import size_of
from llmtrain.objectives import make_batch
from tests.helpers import VOCAB, random_rows, settings


def configured(objective, seq_len, *more):
    return settings(f"model.objective={objective}", f"data.seq_len={seq_len}", f"train.batch_tokens={seq_len}", *more)


def uniform_rows(count, seq_len):
    tokens = np.random.default_rng(0).integers(VOCAB, size=(count, seq_len), dtype=np.int32)
    return [Row(row, np.array([seq_len]), None) for row in tokens]


def restored(batch):
    """Each document, with the decoder's spans put back in place of the encoder's sentinels."""
    for (a, b), (c, d) in zip(pairwise(batch.cross.queries), pairwise(batch.cross.keys), strict=True):
        if written := batch.targets[a:b][batch.mask[a:b]].tolist():
            marks = [index for index, token in enumerate(written) if token >= VOCAB]
            assert [written[mark] for mark in marks] == list(range(VOCAB, VOCAB + len(marks)))
            assert (marks[0], marks[-1]) == (0, len(written) - 1)
            assert batch.tokens[a : a + len(written)].tolist() == [1, *written[:-1]]
            assert batch.positions[a : a + len(written)].tolist() == list(range(len(written)))
            cut = {written[mark]: written[mark + 1 : end] for mark, end in pairwise(marks)}
            yield [token for read in batch.source.tokens[c:d].tolist() for token in cut.get(read, [read])]


@pytest.mark.parametrize("noise", [(), ("fraction=0.5", "span=1"), ("sentinels=2",), ("fraction=0.001",)])
@pytest.mark.parametrize("seq_len", [8, 9, 11, 33, 300])
def test_span_corruption_loses_nothing(seq_len, noise):
    config = configured("span", seq_len, *(f"model.noise.{setting}" for setting in noise))
    one_token_documents = Row(np.arange(seq_len, dtype=np.int32), np.ones(seq_len, np.int32), None)
    sentences = [[replace(one_token_documents, lengths=np.full(20, 15))]] if seq_len == 300 and not noise else []
    for rows in (random_rows(3, seq_len), uniform_rows(3, seq_len), [one_token_documents], *sentences, []):
        batch = make_batch(rows, 10, config, bos_id=1)
        documents = [part.tolist() for row in rows for part in np.split(row.tokens, row.lengths.cumsum()[:-1])]
        decoder_width = len(batch.tokens) // 10
        assert decoder_width == len(make_batch([], 1, config, bos_id=1).tokens)
        assert list(restored(batch)) == (
            documents[: decoder_width // 3] if rows and rows[0] is one_token_documents else documents
        )
        assert batch.targets.max() < VOCAB + config.model.extra_ids
        assert ((batch.cross.queries.diff() == 0) | (batch.cross.keys.diff() > 0)).all()
        assert batch.cross.queries.diff().max() <= batch.cross.max_queries


def test_spans_mask_15_percent_with_a_mean_length_of_3_at_any_position():
    rows = uniform_rows(200, 300)
    batch = make_batch(rows, 200, configured("span", 300), bos_id=1)
    sentinels = batch.source.tokens.view(200, 300) >= VOCAB
    assert ((batch.targets >= 0) & (batch.targets < VOCAB)).sum() == 45 * 200
    assert sentinels.sum() == 15 * 200 and not (sentinels[:, 1:] & sentinels[:, :-1]).any()
    assert sentinels[:, :270].any(0).all()


def test_masking_follows_bert():
    rows = uniform_rows(100, 400)
    batch = make_batch(rows, 100, configured("masked", 400), bos_id=1)
    text, chosen = torch.tensor(np.concatenate([row.tokens for row in rows])).long(), batch.targets >= 0
    assert chosen.sum() == 6000 and batch.targets[chosen].equal(text[chosen])
    assert batch.tokens[~chosen].equal(text[~chosen])
    masked, kept = (batch.tokens[chosen] == VOCAB).float().mean(), (batch.tokens == text)[chosen].float().mean()
    assert (masked, kept) == pytest.approx((0.8, 0.1), abs=0.015)


@pytest.mark.parametrize("objective", ["masked", "span"])
def test_noise_depends_only_on_the_seed_and_the_row(objective):
    def last_row(rows, seed):
        batch = make_batch(rows, len(rows), configured(objective, 64, f"run.seed={seed}"), bos_id=1)
        return getattr(batch, "source", batch).tokens[-64:]

    rows = uniform_rows(3, 64)
    assert last_row(rows, 0).equal(last_row(rows[2:], 0))
    assert not last_row(rows, 0).equal(last_row(rows, 1))


@pytest.mark.parametrize("objective", ["causal", "masked", "span"])
def test_attention_flops_count_only_unmasked_pairs(objective):
    config = configured(objective, 400, "model.window=20", "model.full_every=2")
    rows = [Row(np.zeros(400, np.int32), np.array([100, 300]), None)]
    batch = make_batch(rows, 1, config, bos_id=1)

    def in_both_layers(batch, causal):
        document, positions = torch.repeat_interleave(batch.spans.queries.diff().long()), batch.positions
        distance = positions[:, None] - positions
        seen = (document[:, None] == document) & batch.mask & ((distance >= 0) | (not causal))
        return seen.sum() + (seen & (distance.abs() < 20)).sum()

    pairs = in_both_layers(batch, config.model.causal)
    if isinstance(batch, Seq2SeqBatch):
        pairs += in_both_layers(batch.source, False) + 2 * (21 * 90 + 61 * 270)
    tolerance = 0.01 if objective == "span" else 0
    size = size_of(config)
    scores = size.flops([100, 300]) - 400 * size.flops_per_token
    assert scores == pytest.approx(12 * 4 * 8 * pairs.item(), rel=tolerance)
