"""No command discards steps, metrics or checkpoints, or changes what a run says it was trained with."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest

from benchmarks.divergence import injected_faults, weights_plus
from llmtrain.checkpoint.manifest import read_manifest
from llmtrain.cli import main
from llmtrain.config.compose import compose
from llmtrain.config.resume import with_resumed_values
from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from llmtrain.runs.status import read_status
from llmtrain.runs.superseded import logs_of
from llmtrain.training.saver import Saver
from tests.helpers import CPU, assert_same_bits, column, events, files_in, run, saved_tensors


@pytest.fixture
def same(small_run, copy):
    """The command of a finished run, without its `checkpoint.every`."""
    return *small_run, f"run.dir={copy.path}"


def starts(folder):
    return [event for event in events(folder) if event["event"] == "start"]


def test_a_finished_run_refuses_other_settings_and_the_advice_works(same, copy):
    before = files_in(copy.path)
    with pytest.raises(UserError, match=r"has finished.*optim\.lr: 0\.035 -> 0\.001") as refusal:
        run(CPU, *same, "optim.lr=0.001")
    assert files_in(copy.path) == before
    assert run(CPU, *same, "optim.lr=0.001", re.search(r"checkpoint\.from_step=\d+", str(refusal.value))[0]).trained
    assert run(CPU, *same, "optim.lr=0.002", "checkpoint.from_step=8").trained
    assert not run(CPU, *same, "optim.lr=0.002", "checkpoint.from_step=8").trained


def test_a_finished_run_takes_other_settings_if_it_is_lengthened_as_advised(same, copy, caplog):
    with pytest.raises(UserError, match="raise its length") as refusal:
        run(CPU, *same, "optim.lr=0.001")
    with caplog.at_level("INFO", "llmtrain"):
        assert run(CPU, *same, "optim.lr=0.001", re.search(r"train\.steps=\d+", str(refusal.value))[0]).step == 20
    assert "from step 4, the last checkpoint before the learning rate decay. " in caplog.text
    assert f"The 10-step run is kept as history {read_status(copy).set_aside[0].id}. " in caplog.text


def test_repeating_a_finished_command_on_another_layout_rewrites_nothing(same, copy):
    before = copy.config_file.read_text(), copy.metrics(), copy.samples(), copy.checkpoint_names()
    assert not run(CPU, *same, "train.micro_batch_size=1").trained
    assert (copy.config_file.read_text(), copy.metrics(), copy.samples(), copy.checkpoint_names()) == before


def test_saving_and_logging_are_kept_until_a_command_gives_new_ones(small_run, tmp_path):
    command = *(each for each in small_run if each != "log.every=1"), f"run.dir={tmp_path}"
    run(CPU, *command, "checkpoint.every=1", "checkpoint.keep=100", "log.every=2", "train.stop_at=5")
    run(CPU, *command, "train.stop_at=8")
    assert RunFolder(tmp_path).saved_steps() == list(range(1, 9)) and column(tmp_path, "step") == [1, 2, 4, 5, 6, 8]
    run(CPU, *command, "checkpoint.keep=3")  # The default value.
    assert RunFolder(tmp_path).saved_steps() == [4, 8, 9, 10]


def test_a_changeable_setting_stays_until_a_command_gives_another(small_run, tmp_path):
    command = *small_run, f"run.dir={tmp_path}"
    run(CPU, *command, "optim.clip=0.5", "optim.schedule=cosine", "train.stop_at=1")
    run(CPU, *command, "train.stop_at=2")
    run(CPU, *command, "optim.clip=1", "train.stop_at=3")  # The default value.
    (config := tmp_path / "config.yaml").write_text(config.read_text().replace("momentum: 0.95", "momentum: 0.9"))
    assert main(["train", f"run.dir={tmp_path}", "train.stop_at=4"]) == 0
    changed = [[change["key"] for change in start["changes"]] for start in starts(tmp_path)]
    assert changed == [[], [], ["optim.clip"], ["optim.momentum"]]


def test_a_submitted_job_lists_the_settings_that_it_inherits_from_the_run(small_run):
    resumed = compose(*small_run, "optim.clip=0.5", "checkpoint.keep=9", "optim.lr=0.1", "guard.rollbacks=1")
    job = with_resumed_values(compose(*small_run, "guard.rollbacks=3"), resumed)
    assert (job.optim.clip, job.checkpoint.keep, job.optim.lr, job.guard.rollbacks) == (0.5, 9, None, 3)


def test_without_the_checkpoint_before_the_decay_lengthening_needs_a_decision(same, copy):
    shutil.rmtree(copy.checkpoint(4))
    with pytest.raises(UserError, match="where the decay began") as refusal:
        run(CPU, *same, "train.steps=12")
    assert run(CPU, *same, "train.steps=12", re.search(r"checkpoint\.from_step=\d+", str(refusal.value))[0]).step == 12


def test_the_time_budget_and_the_layout_come_only_from_the_command(copy, capsys):
    text = copy.config_file.read_text().replace("minutes: null", "minutes: 1").replace("tensor: 1", "tensor: 2")
    copy.config_file.write_text(text)
    assert main(["train", f"run.dir={copy.path}", "--cfg", "job"]) == 0
    assert "tensor: 2" in text and re.search(r"(?s)tensor: 1.*every: 2.*job:\n  minutes: null", capsys.readouterr().out)


@pytest.mark.parametrize("schedule", ["wsd", "cosine"])
def test_the_old_command_returns_to_a_run_that_was_lengthened_by_mistake(small_run, tmp_path, schedule, capsys):
    command = *small_run, f"run.dir={tmp_path}", f"optim.schedule={schedule}", "checkpoint.every=2", "checkpoint.keep=2"
    folder = RunFolder(run(CPU, *command).folder)
    finished = folder.metrics(), folder.config_file.read_text(), saved_tensors(tmp_path), folder.saved_steps()
    run(CPU, *command, "train.steps=100", "train.stop_at=14")

    [aside] = read_status(folder).set_aside
    assert (aside.reason, aside.steps) == ("lengthened", 10) and len(aside.checkpoints) == 2 * (schedule == "wsd")
    assert aside.bytes > sum(file.stat().st_size for path in aside.checkpoints for file in Path(path).iterdir())
    assert all(logs_of(Path(path)).metrics() == finished[0] for path in aside.checkpoints)
    assert main(["status", str(tmp_path)]) == 0
    assert re.search(rf"set aside +{aside.id} \(lengthened\).*kB", capsys.readouterr().out)

    assert not run(CPU, *command).trained
    assert (folder.metrics(), folder.config_file.read_text()) == finished[:2] and folder.saved_steps() == finished[3]
    assert_same_bits(saved_tensors(tmp_path), finished[2])
    [longer] = read_status(folder).set_aside
    assert main(["train", f"run.dir={tmp_path}", f"checkpoint.history={longer.id}", "train.stop_at=15"]) == 0
    assert [(each["step"], each["steps"]) for each in starts(tmp_path)[-2:]] == [(10, 10), (14, 100)]
    assert column(tmp_path, "step") == list(range(1, 16))


def test_a_command_with_no_length_also_returns_to_its_history(small_run, tmp_path):
    (text := tmp_path / "little.txt").write_text("To be, or not to be, that is the question.\n" * 20)
    command = *small_run, f"data.train={text}", f"run.dir={tmp_path}/run", "train.steps=null"
    steps = run(CPU, *command).steps
    run(CPU, *command, "train.steps=100", f"train.stop_at={steps + 1}")
    outcome = run(CPU, *command)
    assert (outcome.steps, outcome.trained) == (steps, False)


def test_a_length_that_made_no_difference_yet_is_simply_changed_back(small_run, tmp_path):
    for steps, stop_at in (40, 2), (400, 5), (40, 6):
        run(CPU, *small_run, f"run.dir={tmp_path}", f"train.steps={steps}", f"train.stop_at={stop_at}")
    assert [each["step"] for each in starts(tmp_path)] == [0, 2, 5]


def test_a_shortened_run_is_lengthened_from_the_start_of_its_decay(small_run, tmp_path):
    for steps, stop_at in (40, 6), (10, 10), (30, 7):
        command = f"run.dir={tmp_path}", f"train.steps={steps}", f"train.stop_at={stop_at}", "checkpoint.keep=1"
        run(CPU, *small_run, *command)
    assert [each["step"] for each in starts(tmp_path)] == [0, 6, 6]


def test_a_command_does_not_return_to_a_history_that_was_abandoned_long_ago(small_run, tmp_path):
    command = *small_run, "train.steps=20", "checkpoint.every=2", f"run.dir={tmp_path}/a"
    for settings in (
        ["train.stop_at=6"],
        ["checkpoint.from_step=4", "train.stop_at=8"],
        ["optim.lr=0.01", "train.stop_at=9"],
    ):
        run(CPU, *command, *settings)
    run(CPU, *command, "train.stop_at=10")
    assert starts(tmp_path / "a")[-1]["step"] == 9

    for steps, stop_at in (10, 10), (100, 5), (10, 10), (20, 20), (100, 8):
        run(CPU, *small_run, f"run.dir={tmp_path}/b", f"train.steps={steps}", f"train.stop_at={stop_at}")
    assert [each["step"] for each in starts(tmp_path / "b")] == [0, 4, 10, 4, 7]


@pytest.mark.parametrize("change", ["train.steps=20", "optim.lr=0.01"])
def test_a_command_that_still_names_the_history_it_changed_resumes(small_run, tmp_path, change):
    command = *small_run, f"run.dir={tmp_path}"
    named = f"checkpoint.history={RunFolder(run(CPU, *command, 'train.stop_at=6').folder).lineage().current.id}"
    for stop_at, key in (7, [named]), (8, []), (9, [named]):
        run(CPU, *command, change, *key, f"train.stop_at={stop_at}")
    assert [each["step"] for each in starts(tmp_path)[-2:]] == [7, 8]


def test_going_back_keeps_the_settings_that_the_run_has_now(small_run, tmp_path):
    for settings in ["train.stop_at=2"], ["optim.lr=0.01", "train.stop_at=3"], ["checkpoint.from_step=2"]:
        run(CPU, *small_run, f"run.dir={tmp_path}", *settings)
    assert column(tmp_path, "train/lr")[:4] == pytest.approx([0.035, 0.035, 0.01, 0.01])


def test_a_step_that_only_a_set_aside_history_has_can_be_named(same, copy, reference):
    run(CPU, *same, "checkpoint.from_step=4", "train.stop_at=5")
    assert not run(CPU, *same, "checkpoint.from_step=10").trained
    assert copy.metrics() == RunFolder(reference).metrics()


def test_changed_settings_are_pending_until_a_checkpoint_has_them(small_run, tmp_path, monkeypatch):
    folder = RunFolder(run(CPU, *small_run, f"run.dir={tmp_path}", "train.stop_at=2").folder)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Saver, "save", lambda *_: 1 / 0)
        run(CPU, *small_run, f"run.dir={tmp_path}", "optim.lr=0.01")
    assert compose(file=folder.config_file).optim.lr == 0.035
    assert main(["train", f"run.dir={tmp_path}"]) == 0
    assert compose(file=folder.config_file).optim.lr == 0.01 and not folder.pending_config_file.exists()
    assert column(tmp_path, "train/lr")[2] == pytest.approx(0.01)


def test_each_checkpoint_names_its_parent_and_each_start_its_changes(small_run, tmp_path):
    data = compose(*small_run).data
    for weight, stop_at in (1, 1), (3, 2):
        sources = json.dumps({"a.b": {"path": data.train, "weight": weight}, "c": {"path": data.train}})
        run(CPU, *small_run, f"run.dir={tmp_path}", f"data.train={sources}", f"train.stop_at={stop_at}")
    assert starts(tmp_path)[1]["changes"] == [{"type": "setting", "key": "data.train.a.b.weight", "old": 1, "new": 3}]
    first, second = (read_manifest(path).state for path in RunFolder(tmp_path).checkpoints())
    assert first["parent"] is None and second["parent"] == [1, first["history"]] != [1, second["history"]]


def test_a_rollback_sets_milestones_and_metrics_aside(small_run, tmp_path):
    settings = "train.steps=40", "checkpoint.milestone_every=12", "model.layers=1", "eval.every=40"
    with injected_faults({25: weights_plus(math.nan)}):
        folder = RunFolder(run(CPU, *small_run, f"run.dir={tmp_path}/run", *settings).folder)
    [aside] = read_status(folder).set_aside
    milestone = next(Path(path) for path in aside.checkpoints if "step-00000024" in path)
    assert aside.reason == "rolled back" and len(logs_of(milestone).metrics()) > 24
    assert run(CPU, *small_run, *settings, f"run.dir={tmp_path}/b", f"train.branch_from={milestone}").step == 40


def test_a_run_that_is_still_being_copied_is_left_alone(same, copy, reference):
    for file in copy.checkpoints_folder.glob("*/rank-*"):
        file.unlink()
    with pytest.raises(UserError, match="still being copied"):
        run(CPU, *same)
    shutil.copytree(RunFolder(reference).checkpoints_folder, copy.checkpoints_folder, dirs_exist_ok=True)
    assert not run(CPU, *same).trained and copy.checkpoint_names() == RunFolder(reference).checkpoint_names()


def test_a_lost_lineage_costs_no_step(same, copy):
    run(CPU, *same, "train.steps=20", "train.stop_at=8")
    copy.lineage_file.write_bytes(b"\0")
    assert run(CPU, *same, "train.steps=20", "train.stop_at=9").step == 9 and starts(copy.path)[-1]["step"] == 8
    assert len(list(copy.checkpoints_folder.glob("*.superseded-*"))) == 3
