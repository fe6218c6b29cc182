import json
import shutil
from pathlib import Path

import pytest

from llmtrain.config.compose import compose
from llmtrain.data import load_corpus
from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from tests.helpers import CPU, assert_same_bits, column, events, run, saved_tensors


@pytest.fixture(scope="module")
def parent(small_run, tmp_path_factory):
    settings = *small_run, "data.val=null", "model.qk_norm=false", "optim=adamw", "run.seed=3", "checkpoint.every=2"
    settings += ("model.window=16",)
    return RunFolder(run(CPU, *settings, f"run.dir={tmp_path_factory.mktemp('parent')}").folder)


@pytest.fixture
def branch(small_run, parent, tmp_path):
    """A branch command that omits the model, the optimizer, the seed and the tokenizer."""
    kept = [setting for setting in small_run if setting.startswith(("data.train", "wandb", "log", "eval", "train.pre"))]
    return (*kept, f"run.dir={tmp_path}/branch", f"train.branch_from={parent.checkpoint(6)}")


def test_an_unchanged_branch_ends_as_its_parent_and_resumes_without_it(parent, branch, tmp_path):
    copy = RunFolder(shutil.copytree(parent.path, tmp_path / "parent"))
    settings = *branch, f"train.branch_from={copy.checkpoint(6)}"
    run(CPU, *settings, "train.stop_at=7")
    assert copy.events() == parent.events()
    shutil.rmtree(copy.path)
    folder = run(CPU, *settings).folder
    assert column(folder, "step") == [7, 8, 9, 10] and events(folder)[0]["changes"] == []
    assert_same_bits(saved_tensors(folder), saved_tensors(parent.path))


def test_a_branch_adds_a_source_and_extends_the_context(small_run, parent, branch):
    data = compose(*small_run).data
    sources = json.dumps({"old": {"path": data.train}, "new": {"path": data.val}})
    longer = "data.seq_len=64", "train.batch_tokens=256", "model.rope.factor=2", "train.steps=8", "model.window=null"
    for stop_at in (7, 8):
        folder = run(CPU, *branch, f"data.train={sources}", *longer, f"train.stop_at={stop_at}").folder
    assert column(folder, "data/old/tokens") == [6 * 224 + 128, 6 * 224 + 256]
    assert column(folder, "data/new/tokens") == [128, 256]
    assert {"type": "setting", "key": "data.seq_len", "old": 32, "new": 64} in events(folder)[0]["changes"]
    model = compose(file=folder / "config.yaml").model
    assert (model.rope.original_context, model.window) == (32, None)
    held_out = load_corpus(data, folder).held_out["old"].documents
    assert held_out and held_out == load_corpus(data, parent.path).held_out["train"].documents


@pytest.mark.parametrize(("step", "steps", "warned"), [(6, 10, False), (10, 100, True)])
def test_a_branch_warns_if_the_learning_rate_rises_again(parent, branch, caplog, step, steps, warned):
    run(CPU, *branch, f"train.branch_from={parent.checkpoint(step)}", f"train.steps={steps}", "train.stop_at=11")
    assert ("learning rate climbs" in caplog.text) == warned


def test_other_text_under_the_same_name_starts_at_its_beginning(small_run, branch):
    folder = run(CPU, *branch, f"data.train={compose(*small_run).data.val}", "train.steps=7").folder
    assert column(folder, "data/train/tokens") == [224]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.layers=3", r"model\.layers"),
        ("run.seed=4", r"run\.seed: a branch keeps"),
        ("train.steps=4", "continues from that step"),
        ("train.branch_from=nowhere", "there is no nowhere"),
        ("train.branch_from={lone}", r"train\.init_from"),
    ],
)
def test_an_invalid_branch_is_refused_and_leaves_no_folder(parent, branch, tmp_path, setting, message):
    lone = shutil.copytree(parent.checkpoint(6), tmp_path / "lone")
    with pytest.raises(UserError, match=message):
        run(CPU, *branch, setting.format(lone=lone))
    assert not Path(tmp_path / "branch").exists()
