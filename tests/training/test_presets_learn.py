"""Each preset, scaled down but with its own recipe, beats an n-gram model on real text."""

import json
import lzma
from dataclasses import replace

import numpy as np
import pytest
import sentencepiece
import torch
import torch.nn.functional as F

from llmtrain.data.rows import Row
from llmtrain.model.encoders.t5 import Seq2SeqBatch
from llmtrain.objectives import make_batch
from llmtrain.parallel.sharding import forward_only
from tests.helpers import ROOT, make_stepper, settings
from tests.model.family import PRESETS

VOCAB, CONTEXT, ROWS = 400, 32, 32
SCALED = ("model.dim=64", "model.ffn_dim=128", "model.kv_heads=4", f"train.batch_tokens={ROWS * CONTEXT}")
STEPS = {"transformer_2017": 180, "bert_base": 400, "gpt2": 400, "mistral_7b": 200, "switch": 110, "mixtral": 200}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    with lzma.open(ROOT / "llmtrain/demo/shakespeare.jsonl.xz") as file:
        scenes = [json.loads(line)["text"] for line in file][:240]
    prefix = tmp_path_factory.mktemp("pieces") / "pieces"
    lines = iter("".join(scenes[::8]).splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=prefix, vocab_size=VOCAB, model_type="bpe", minloglevel=2
    )
    scenes = sentencepiece.SentencePieceProcessor(f"{prefix}.model").encode(scenes)
    return np.concatenate([s for i, s in enumerate(scenes) if i % 30]), np.concatenate(scenes[::30])


def rows_at(tokens, starts):
    return [Row(tokens[at : at + CONTEXT].astype(np.int32), np.array([CONTEXT]), tokens[at - 1]) for at in starts]


def ngram_loss(train, batch, causal, chosen):
    """The loss of a bigram model with the best of several smoothings, or of a unigram model if not `causal`."""
    single, pairs = np.bincount(train, minlength=VOCAB) + 0.5, np.zeros((VOCAB, VOCAB))
    single /= single.sum()
    if not causal:
        return -np.log(single[batch.targets[chosen]]).mean()
    np.add.at(pairs, (train[:-1], train[1:]), 1)
    tables = [(pairs + prior * single) / (pairs.sum(1, keepdims=True) + prior) for prior in (3, 10, 30, 100)]
    return min(-np.log(table[batch.tokens[chosen], batch.targets[chosen]]).mean() for table in tables)


@pytest.mark.parametrize("preset", PRESETS)
def test_beats_an_ngram_model(text, preset):
    (train, held_out), random = text, np.random.default_rng(0)
    config = settings(f"model={preset}", *SCALED, f"train.steps={STEPS[preset]}", vocab_size=VOCAB)
    stepper, steps = make_stepper(config), config.train.steps
    for step in range(1, steps + 1):
        stepper.step(rows_at(train, random.integers(1, len(train) - CONTEXT, ROWS)), step, steps)

    rows = rows_at(held_out, range(1, len(held_out) - CONTEXT, CONTEXT))
    batch = make_batch(rows, len(rows), config, bos_id=1)
    # Score only masked text. Sentinels, and tokens that an encoder can see, are trivial to predict.
    chosen = (batch.targets >= 0) & (batch.targets < VOCAB) & ((batch.tokens == VOCAB) | config.model.causal)

    def loss(batch):
        with forward_only(stepper.model):
            return F.cross_entropy(stepper.model(batch, logits_at=chosen), batch.targets[chosen]).item()

    assert loss(batch) < ngram_loss(train, batch, config.model.objective == "causal", chosen) - 0.05
    if isinstance(batch, Seq2SeqBatch):  # Shuffling the encoder's words must raise the loss.
        tokens = batch.source.tokens.clone()
        words = (batch.source.mask & (tokens < VOCAB)).nonzero().flatten()
        tokens[words] = tokens[words[torch.randperm(len(words), generator=torch.Generator().manual_seed(0))]]
        assert loss(replace(batch, source=replace(batch.source, tokens=tokens))) > loss(batch) + 0.02
