import json
import os
import shutil

import pytest

from llmtrain.checkpoint import manifest, save
from llmtrain.checkpoint.restore import restore
from llmtrain.config.compose import compose
from llmtrain.errors import UserError
from llmtrain.model import feed_forward
from llmtrain.optim.schedule import lr_multiplier
from llmtrain.runs.folder import RunFolder
from llmtrain.storage import retry
from llmtrain.training import auto_settings
from tests.helpers import (
    CPU,
    PeakMemory,
    assert_same_bits,
    column,
    events,
    make_stepper,
    on_ranks,
    run,
    saved_tensors,
    settings,
)


def test_three_resumes_match_an_uninterrupted_run_bit_for_bit(small_run, reference, tmp_path):
    for stop_at in (1, 4, 5, "null"):
        run(CPU, *small_run, f"run.dir={tmp_path}", f"train.stop_at={stop_at}")
    assert_same_bits(saved_tensors(tmp_path), saved_tensors(reference))
    assert column(tmp_path, "step") == list(range(1, 11))
    assert column(tmp_path, "train/loss") == column(reference, "train/loss")
    optim = compose(file=tmp_path / "config.yaml").optim
    assert column(tmp_path, "train/lr") == pytest.approx([optim.lr * lr_multiplier(optim, i, 10) for i in range(1, 11)])
    assert [event["step"] for event in events(tmp_path) if event["event"] == "start"] == [0, 1, 4, 5]


@pytest.mark.parametrize("optim", ["muon", "adamw"])
def test_a_resume_on_three_ranks_is_bit_equal(small_run, tmp_path, optim):
    on_ranks(3, run, *small_run, f"optim={optim}", f"run.dir={tmp_path}/uninterrupted")
    for stop_at in (4, "null"):
        on_ranks(3, run, *small_run, f"optim={optim}", f"run.dir={tmp_path}/resumed", f"train.stop_at={stop_at}")
    assert_same_bits(saved_tensors(tmp_path / "resumed"), saved_tensors(tmp_path / "uninterrupted"))


def test_a_resumed_run_peaks_no_higher_than_a_fresh_one(small_run, tmp_path):
    def peak(stop_at):
        with PeakMemory() as memory:
            run(CPU, *small_run, "model.dim=256", f"run.dir={tmp_path}", f"train.stop_at={stop_at}")
        return memory.peak

    fresh, resumed = peak(2), peak(4)
    assert resumed <= 1.001 * fresh  # The batches differ by a few document offsets.


@pytest.mark.parametrize("wrapped", ["train.compile=true", "parallel.activation_checkpointing=full"])
def test_compiling_and_activation_checkpointing_rename_nothing_in_a_checkpoint(reference, wrapped):
    tensors = make_stepper(settings(wrapped)).tensors()
    restore(RunFolder(reference).checkpoint(10), tensors)
    assert_same_bits({name: shard.local for name, shard in tensors.items()}, saved_tensors(reference))


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 2
    path.write_bytes(content)


DAMAGE = {
    "flipped weight": lambda folder: flip(folder / "rank-00000.safetensors", -9),
    "truncated file": lambda folder: (folder / "rank-00000.safetensors").write_bytes(b"\0" * 100),
    "missing file": lambda folder: (folder / "rank-00000.safetensors").unlink(),
    "flipped tokenizer": lambda folder: flip(folder / "tokenizer.model", -9),
    "missing manifest": lambda folder: (folder / "manifest.json").unlink(),
    "flipped state": lambda folder: flip(folder / "manifest.json", -30),
    "flipped format": lambda folder: flip(folder / "manifest.json", len('{"format":')),
}


@pytest.mark.parametrize("fault", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_and_the_previous_one_is_used(small_run, reference, copy, caplog, fault):
    DAMAGE[fault](copy.checkpoint(10))
    run(CPU, *small_run, f"run.dir={copy.path}")
    assert "step-00000010 is damaged" in caplog.text
    assert len(list(copy.checkpoints_folder.glob("*.damaged-*"))) == 1
    assert column(copy.path, "step") == list(range(1, 11))
    assert_same_bits(saved_tensors(copy.path), saved_tensors(reference))


def test_with_no_valid_checkpoint_every_start_is_refused(small_run, copy):
    for folder in copy.checkpoints():
        DAMAGE["truncated file"](folder)
    for _ in range(2):
        with pytest.raises(UserError, match="every checkpoint"):
            run(CPU, *small_run, f"run.dir={copy.path}")
    assert len(copy.metrics()) == 10 and copy.saved_steps() == [4, 6, 8, 10]


def test_a_run_whose_checkpoints_were_deleted_does_not_start_again(small_run, copy):
    shutil.rmtree(copy.checkpoints_folder)
    with pytest.raises(UserError, match="saved before"):
        run(CPU, *small_run, f"run.dir={copy.path}")
    assert len(copy.metrics()) == 10


def in_own_folder(world, folders, *overrides):
    os.chdir(folders[world.rank])
    with pytest.raises(UserError, match="shared filesystem"):
        run(world, *overrides, "run.dir=copy")


def test_a_node_with_an_old_copy_of_the_folder_is_refused_before_checkpoints_are_verified(small_run, copy, tmp_path):
    shutil.copytree(copy.path, tmp_path / "node/copy", ignore=shutil.ignore_patterns("step-*"))
    on_ranks(2, in_own_folder, [tmp_path, tmp_path / "node"], *small_run)
    assert len(copy.checkpoints()) == 4


def test_the_checkpoints_tokenizer_is_the_one_used(small_run, copy):
    original = (copy.path / "tokenizer.model").read_bytes()
    (copy.path / "tokenizer.model").write_bytes(b"another")
    run(CPU, *small_run, f"run.dir={copy.path}")
    assert (copy.path / "tokenizer.model").read_bytes() == original


def test_another_order_of_fused_rows_is_refused(small_run, copy, monkeypatch):
    monkeypatch.setattr(feed_forward, "GATE_GROUP", 4)
    with pytest.raises(UserError, match="fused"):
        run(CPU, *small_run, f"run.dir={copy.path}")


def test_a_resume_on_the_same_layout_repeats_the_automatic_choices(small_run, reference, tmp_path, monkeypatch):
    run(CPU, *small_run, f"run.dir={tmp_path}", "train.stop_at=3")
    monkeypatch.setattr(auto_settings, "choose_micro_batch", lambda *_: ("full", 2))
    monkeypatch.setattr(auto_settings, "BACKENDS", dict(reversed(auto_settings.BACKENDS.items())))
    run(CPU, *small_run, f"run.dir={tmp_path}")
    assert_same_bits(saved_tensors(tmp_path), saved_tensors(reference))


def test_a_newer_format_is_refused_and_left_alone(small_run, copy, monkeypatch):
    with monkeypatch.context() as newer:
        contents = manifest.read_manifest(copy.checkpoint(10))
        newer.setattr(manifest, "FORMAT", 2)
        manifest.write_manifest(copy.checkpoint(10), contents)
    with pytest.raises(UserError, match="format 2"):
        run(CPU, *small_run, f"run.dir={copy.path}")
    assert copy.checkpoint(10).exists()


def test_a_failed_save_leaves_the_earlier_ones_and_the_same_command_resumes(small_run, copy, monkeypatch):
    def full_disk(path, tensors):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    longer = (*small_run, f"run.dir={copy.path}", "train.steps=12", "checkpoint.from_step=10", "checkpoint.every=null")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(save, "_write_safetensors", full_disk)
        patch.setattr(retry, "DISK_ATTEMPTS", 1)
        run(CPU, *longer)
    assert copy.saved_steps() == [4, 6, 8, 10] and len(list(copy.checkpoints_folder.iterdir())) == 4
    (copy.checkpoints_folder / "step-1-mine").mkdir()
    assert run(CPU, *longer).step == 12
    names = sorted(path.name for path in copy.checkpoints_folder.iterdir())
    assert names == [*(f"step-{step:08d}" for step in (4, 6, 8, 10, 12)), "step-1-mine"]
    assert [event for event in events(copy.path) if event["event"] == "start"][-1]["changes"] == [
        {"type": "setting", "key": "train.steps", "old": 10, "new": 12}
    ]


def test_a_fixed_setting_is_refused_by_key_and_nothing_changes(small_run, copy):
    before = copy.config_file.read_text(), copy.metrics()
    with pytest.raises(UserError, match=r"model\.layers"):
        run(CPU, *small_run, f"run.dir={copy.path}", "model.layers=3")
    assert (copy.config_file.read_text(), copy.metrics()) == before


def test_time_based_saves(small_run, tmp_path):
    run(CPU, *small_run, f"run.dir={tmp_path}", "checkpoint.minutes=1e-9", "train.steps=3")
    assert [event["step"] for event in events(tmp_path) if event["event"] == "save"] == [1, 2, 3]


def test_a_checkpoint_is_json_and_safetensors(reference):
    folder = RunFolder(reference).checkpoint(10)
    assert sorted(path.name for path in folder.iterdir()) == [
        "manifest.json",
        "rank-00000.safetensors",
        "tokenizer.model",
    ]
    assert json.loads((folder / "manifest.json").read_text())["manifest"]["state"]["train"]["tokens"] == 2240
