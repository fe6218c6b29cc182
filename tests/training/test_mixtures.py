import json
import logging
from pathlib import Path

import pytest

from llmtrain.config.compose import compose
from llmtrain.data import load_corpus
from llmtrain.data.reading.sample import draw_sample, hash_of
from tests.helpers import CPU, column, on_ranks, run


@pytest.fixture
def overlapping(small_run, tmp_path):
    """Settings with no data.val, in which the second source is a subset of the first."""
    full = Path(compose(*small_run).data.train)
    # Take the highest hashes, which the first source would not hold out by itself.
    lines = sorted(full.read_text().splitlines(), key=lambda line: hash_of(json.loads(line)["text"]))
    (tmp_path / "part.jsonl").write_text("\n".join(lines[-150:]))
    sources = json.dumps({"all": {"path": str(full)}, "part": {"path": str(tmp_path / "part.jsonl")}})
    return (*small_run, f"data.train={sources}", "data.val=null", f"run.dir={tmp_path}/run")


def test_no_source_trains_on_another_sources_held_out_documents(overlapping):
    corpus = load_corpus(compose(*overlapping).data, run(CPU, *overlapping, "train.steps=1").folder)
    held = set(corpus.held_out["part"].documents)
    documents = draw_sample(corpus.train["all"]).documents
    assert held - set(corpus.held_out["all"].documents) and held <= set(documents)
    assert not held & set(corpus.held_out["all"].removed_from(documents))


def test_logged_mixture_shares_include_the_steps_before_a_weight_change(overlapping, tmp_path, caplog):
    on_ranks(2, run, *overlapping, "train.stop_at=4")
    with caplog.at_level(logging.INFO, "llmtrain"):
        run(CPU, *overlapping, "data.train.part.weight=0")
    assert "80% of the run" in caplog.text and "20% of the run" in caplog.text
    assert column(tmp_path / "run", "data/all/tokens")[-1] == 0.8 * 2240
    assert len(column(tmp_path / "run", "val/part/loss")) == 2


def test_skipped_rows_are_reported(overlapping, tmp_path, caplog):
    with (tmp_path / "part.jsonl").open("a") as file:
        file.write("\n{broken\n")
    run(CPU, *overlapping, "data.skip_bad_rows=true")
    assert caplog.text.count("Source 'part': data.skip_bad_rows has left out 1 so far") == 1
