"""The parts of the time-to-loss benchmark that decide its figures."""

import json
import math
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
import torch.nn.functional as F


@pytest.fixture
def script(monkeypatch):
    """Import a benchmark. They import each other as top-level modules, which must not outlive the test."""
    folder = Path(__file__).parents[1] / "benchmarks"
    monkeypatch.syspath_prepend(folder)
    yield import_module
    for path in folder.glob("*.py"):
        if getattr(sys.modules.get(path.stem), "__file__", None) == str(path):
            del sys.modules[path.stem]


def ideal_run(steps):
    return {"steps": steps, "loss": 5 - 0.3 * math.log(steps), "train_s": steps / 5, "total_s": steps / 4}


def test_the_search_for_lengths_finds_the_time_to_each_loss(script):
    benchmark, wanted = script("time_to_loss"), [ideal_run(500), ideal_run(2000)]
    runs = benchmark.runs_around(ideal_run, 1500, [run["loss"] for run in wanted])
    assert [run["steps"] for run in runs] == [445, 667, 1000, 1500, 2250]
    for run in wanted:
        assert benchmark.at_loss(runs, run.pop("loss")) == pytest.approx(run)


@pytest.mark.parametrize("steps", [900, 1600])
def test_a_time_is_never_extrapolated(script, steps):
    assert script("time_to_loss").at_loss([ideal_run(1000), ideal_run(1500)], ideal_run(steps)["loss"]) is None


def test_the_evaluator_scores_each_token_once(script, tmp_path):
    shape = script("shapes").Shape(8, 1, 1, 1, 8, vocab_size=11, seq_len=4, rows=2, micro_rows=2)
    generator = torch.Generator().manual_seed(0)
    tokens, bigrams = torch.randint(11, (21,), generator=generator), torch.randn(11, 11, generator=generator)
    tokens.int().numpy().tofile(tmp_path / "val")
    loss = script("train_and_score").validation_loss(bigrams.__getitem__, tmp_path / "val", shape, torch.device("cpu"))
    assert loss == pytest.approx(F.cross_entropy(bigrams[tokens[:-1]], tokens[1:]).item())


def test_peers_get_every_document_once_per_epoch_in_the_seeds_order(script, tmp_path):
    texts = [f"{number:03}" for number in range(300)]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_prefix=tmp_path / "tokenizer-14", model_type="char", minloglevel=2
    )
    tokenizer = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer-14.model"))
    shape = script("shapes").Shape(8, 1, 1, 1, 8, vocab_size=14, seq_len=5, rows=4, micro_rows=4)

    def documents(seed):
        ids = np.fromfile(script("corpus_tokens").training_file(tmp_path, shape, 150, seed), np.int32)
        rows = ids[:-1].reshape(600, 5)  # A document is a BOS, a space and three digits.
        assert (rows[:, 0] == tokenizer.bos_id()).all()
        return tokenizer.decode(rows.tolist())

    first = documents(0)
    assert sorted(first[:300]) == sorted(first[300:]) == texts
    assert first != documents(1)


def test_no_validation_document_is_trained_on(script):
    texts = [f"File {number}. " * 50 for number in range(1000)]
    splits = script("make_corpus").split_documents(texts + texts)
    assert splits["val"]
    assert sorted(splits["train"] + splits["val"]) == sorted(text.strip() for text in texts)
