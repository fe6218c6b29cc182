"""`format1/` was written by version 0.1.0, on two ranks. Every later version must resume it: never regenerate it."""

import json
import shutil
from pathlib import Path

import pytest

from llmtrain.checkpoint.manifest import read_manifest
from llmtrain.cli import main
from llmtrain.runs.folder import RunFolder
from tests.helpers import column, events

UNINTERRUPTED = [5.6349, 5.61504, 5.58994, 5.53386, 5.54025, 5.43902, 5.43596, 5.40496]
COMMAND = (
    *("train", "data.train=corpus.jsonl", "data.seq_len=16", "tokenizer.vocab_size=280", "train.precision=fp32"),
    *("model.dim=8", "model.layers=1", "model.heads=2", "model.kv_heads=1", "model.ffn_dim=64"),
    *("train.steps=8", "train.batch_tokens=64", "train.compile=false", "wandb.mode=disabled"),
)
# The name that version 0.3.1 gives this command, with the source hash in run.json.
AUTOMATIC_NAME = "corpus-f6e0731e-9034e7af"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "copy"))


def starts(folder):
    return [event["step"] for event in events(folder) if event["event"] == "start"]


def test_a_format_1_run_resumes_with_the_same_losses():
    assert main(["train", "run.dir=run"]) == 0
    assert column("run", "train/loss") == pytest.approx(UNINTERRUPTED, abs=1e-4)


def test_a_refused_start_leaves_it_in_format_1():
    assert main(["train", "run.dir=run", "model.layers=2"]) == 1
    assert json.loads(Path("run/run.json").read_text())["format"] == 1 and not Path("run/lineage.json").exists()


@pytest.mark.parametrize("place", ["runs", "remote"])
def test_an_automatically_named_run_resumes_after_the_upgrade(place):
    Path(place).mkdir()
    Path("run").rename(f"{place}/{AUTOMATIC_NAME}")
    remote = ["checkpoint.remote=remote"] * (place == "remote")
    for last in "train.stop_at=6", "train.stop_at=null":
        assert main([*COMMAND, *remote, last]) == 0
    assert starts(f"runs/{AUTOMATIC_NAME}") == [0, 4, 6]
    assert column(f"{place}/{AUTOMATIC_NAME}", "train/loss") == pytest.approx(UNINTERRUPTED, abs=1e-4)
    assert (Path(place, AUTOMATIC_NAME) / "data-held-out.json").exists() == (place == "runs")

    assert main([*COMMAND, *remote, "train.precision=auto", "train.stop_at=1"]) == 0
    assert len([path for path in Path("runs").iterdir() if (path / "run.json").exists()]) == 2


def test_a_job_of_an_automatically_named_sweep_resumes_too():
    (job := Path("runs", AUTOMATIC_NAME, "train.precision=fp32")).parent.mkdir(parents=True)
    Path("run").rename(job)
    assert main(COMMAND) == 0 and starts(job) == [0, 4]


def test_a_setting_missing_from_its_checkpoints_is_compared_with_its_config():
    assert main(["train", "run.dir=run", "train.precision=auto", "train.stop_at=4"]) == 0
    [change] = [event for event in events("run") if event["event"] == "start"][-1]["changes"]
    assert (change["old"], change["new"]) == ("fp32", "auto")
    assert "precision: fp32" in Path("run/config.yaml").read_text()


def test_a_rollback_interrupted_by_a_kill_is_completed():
    position = read_manifest(Path("run/checkpoints/step-00000004")).state["train"]["position"]
    rollback = {"step": 4, "to": 0, "sound": 0, "position": position}
    Path("run/journal.json").write_text(json.dumps({"rollbacks": [rollback]}))
    assert main(["train", "run.dir=run", "train.stop_at=1"]) == 0
    assert starts("run") == [0, 0] and column("run", "data/train/tokens") == [5 * 64]
    assert RunFolder(Path("run")).checkpoint_names()[-1].startswith("step-00000004.supers")


def test_a_setting_that_is_newer_than_the_run_has_the_value_that_the_run_trained_with(capsys):
    assert main(["train", "run.dir=run", "model.attention_gate=false", "model.max_ngram=1", "train.stop_at=5"]) == 0
    assert main(["train", "run.dir=run", "model.attention_gate=true"]) == 1
    assert "began with false" in capsys.readouterr().err
