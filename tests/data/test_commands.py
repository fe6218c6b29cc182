import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from llmtrain.cli import main
from llmtrain.config.compose import compose
from llmtrain.data import Stream, pin_corpus, pin_tokenizer, tokenizer_setup
from llmtrain.data.stream import shard_loader
from llmtrain.recipe import derive_shape
from llmtrain.runs.naming import run_path
from llmtrain.tokenizer import load_tokenizer
from tests.data.corpora import write
from tests.tokenizer.texts import scenes

TEXTS = [*scenes(), "naïve 漢字"]
ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "corpus/a.jsonl.gz", [*TEXTS[:6], ""])
    write(tmp_path / "corpus/b.parquet", TEXTS[6:])


def test_prepare_counts_every_document(capsys):
    assert main(["tokenizer", "new/out.model", "data.train=corpus", "tokenizer.vocab_size=500"]) == 0
    tokenizer = load_tokenizer("new/out.model")
    assert tokenizer.vocab_size == 500
    capsys.readouterr()
    assert main(["prepare", "data.train=corpus", "tokenizer.path=new/out.model", "--json"]) == 0
    totals = json.loads(capsys.readouterr().out)
    assert (totals["documents"], totals["bytes"], totals["empty_rows"]) == (13, len("".join(TEXTS).encode()), 1)
    assert totals["tokens"] == sum(len(ids) + 1 for ids in tokenizer.encode(TEXTS)) > totals["training_tokens"]


def test_tokenizer_command_needs_force_to_overwrite_a_file(capsys):
    Path("out.model").write_text("mine")
    assert main(["tokenizer", "out.model", "data.train=corpus"]) == 1
    assert "--force" in capsys.readouterr().err
    assert Path("out.model").read_text() == "mine"


def assert_run_needs_no_tokenising(monkeypatch, *settings):
    monkeypatch.delattr(tokenizer_setup, "train_tokenizer")
    monkeypatch.delattr(shard_loader, "start_shard")
    config = compose(*settings)
    (folder := run_path(config)).mkdir(parents=True)
    corpus = pin_corpus(config.data, folder, resuming=False)
    config = derive_shape(config, corpus.text_bytes)
    tokenizer = pin_tokenizer(config.tokenizer, config.model.default_vocab_size, corpus, folder, resuming=False)
    with Stream(corpus, tokenizer, config.data, folder, seed=3, rank=0, ranks=1, position=None) as stream:
        assert len(stream.take(300)) == 300


def test_a_run_uses_what_prepare_made_and_needs_no_network(monkeypatch, server):
    write(server.folder / "a.jsonl", TEXTS)
    assert main(["prepare", f"data.train={server.url}/a.jsonl"]) == 0
    server.fault = lambda: 503
    assert_run_needs_no_tokenising(monkeypatch, f"data.train={server.url}/a.jsonl")


def test_prepare_can_just_download(server, capsys):
    path = write(server.folder / "a.jsonl", TEXTS)
    assert main(["prepare", f"data.train={server.url}/a.jsonl", "--download", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["downloaded_bytes"] == path.stat().st_size
    assert not list(Path("runs").rglob("*.entry"))


def test_prepare_on_two_processes_and_without_torch_or_datasets(monkeypatch):
    script = "import sys, llmtrain.cli; assert not llmtrain.cli.main() and not {'torch', 'datasets'} & set(sys.modules)"
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", script, "prepare", "data.train=corpus", "run.dir=far/run", "--json"],
            env=os.environ | {"RANK": str(rank), "WORLD_SIZE": "2", "PYTHONPATH": str(ROOT)},
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    first, second = (process.communicate(timeout=120)[0] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert (json.loads(first)["documents"], second) == (13, b"")
    assert_run_needs_no_tokenising(monkeypatch, "data.train=corpus", "run.dir=far/run")
