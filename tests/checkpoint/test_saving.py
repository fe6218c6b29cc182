import errno
import shutil
import threading
from itertools import count

import pytest

from llmtrain.checkpoint import restore, save
from llmtrain.cli.submit import _preflight
from llmtrain.config.compose import compose
from llmtrain.config.resume import to_saved
from llmtrain.errors import UserError
from llmtrain.model.size import state_bytes
from llmtrain.optim.schedule import lr_multiplier
from llmtrain.runs.folder import RunFolder
from llmtrain.storage import retry
from llmtrain.training.job import Job
from llmtrain.training.save_schedule import SaveSchedule, decay_start
from llmtrain.training.saver import check_space
from llmtrain.training.state import TrainState
from tests.helpers import CPU, assert_same_bits, column, derived, events, on_ranks, run, saved_tensors, settings


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_WAIT_S", 0.001)


def contents(checkpoint):
    return (checkpoint / "rank-00000.safetensors").read_bytes()


def test_a_slow_save_stores_the_right_step_and_prunes_only_when_complete(small_run, reference, tmp_path, monkeypatch):
    write, step, folder = save._write_safetensors, Job.step, RunFolder(tmp_path)
    continued, seen = threading.Event(), []

    def slow_write(path, tensors):
        if folder.saved_steps() == [2]:
            assert continued.wait(100), "training waits for the writer"
            seen.append(folder.saved_steps())
        return write(path, tensors)

    def spy_step(job, rows):
        report = step(job, rows)
        if job.state.step == 6:
            continued.set()
        return report

    monkeypatch.setattr(save, "_write_safetensors", slow_write)
    monkeypatch.setattr(Job, "step", spy_step)
    run(CPU, *small_run, f"run.dir={tmp_path}", "checkpoint.every=2", "checkpoint.keep=1")
    assert seen == [[2]] and folder.saved_steps() == [4, 10]
    for kept in (4, 10):
        assert contents(folder.checkpoint(kept)) == contents(RunFolder(reference).checkpoint(kept))


def test_milestones_outlive_the_setting(small_run, tmp_path):
    settings = *small_run, f"run.dir={tmp_path}", "checkpoint.every=1", "checkpoint.keep=2"
    run(CPU, *settings, "checkpoint.milestone_every=3", "train.stop_at=7")
    run(CPU, *settings, "checkpoint.milestone_every=null")
    assert RunFolder(tmp_path).saved_steps() == [3, 4, 6, 9, 10]


@pytest.mark.parametrize("fraction", [0.05, 0.1, 0.35, 0.7, 1.0])
def test_the_decay_starts_after_the_last_step_at_the_peak(fraction):
    config = derived(compose(f"optim.decay_fraction={fraction}"), 300, 10**6)
    optim, saved = config.optim, to_saved(config)
    for steps in range(1, 200):
        last = max(step for step in range(1, steps + 1) if lr_multiplier(optim, step, steps) > 1 - 1e-12)
        assert decay_start(saved, steps) == (last if last < steps else None)


def test_a_lengthened_run_equals_the_longer_run_and_keeps_the_shorter_model(small_run, reference, copy, tmp_path):
    longer = *small_run, "train.steps=16"
    run(CPU, *longer, f"run.dir={copy.path}", "train.stop_at=5")
    run(CPU, *longer, f"run.dir={copy.path}")
    uninterrupted = run(CPU, *longer, f"run.dir={tmp_path}/uninterrupted").folder
    assert_same_bits(saved_tensors(copy.path), saved_tensors(uninterrupted))
    assert column(copy.path, "train/lr") == column(uninterrupted, "train/lr")
    [shorter] = copy.checkpoints_folder.glob("step-00000010.superseded-*")
    assert contents(shorter) == contents(RunFolder(reference).checkpoint(10))


def test_a_run_back_at_its_peak_learning_rate_is_lengthened_from_its_newest_step(small_run, copy):
    for steps, stop_at in (40, 7), (80, 8):
        run(CPU, *small_run, f"run.dir={copy.path}", f"train.steps={steps}", f"train.stop_at={stop_at}")
    assert [event["step"] for event in events(copy.path) if event["event"] == "start"] == [0, 4, 7]
    [shorter] = copy.checkpoints_folder.glob("*00010.superseded-*")
    assert run(CPU, *small_run, f"run.dir={copy.path}-b", f"train.branch_from={shorter}", "train.steps=11").step == 11


def test_a_disk_that_was_enough_at_the_start_is_enough_for_a_resume(tmp_path, monkeypatch):
    config, folder, usage = settings("train.steps=200"), RunFolder(tmp_path), shutil.disk_usage(tmp_path)
    for saved in [], [61, 150, 183, 193, 195]:
        for step in saved:
            folder.checkpoint(step).mkdir(parents=True)
        room = usage._replace(free=(6 - len(saved)) * state_bytes(config))
        monkeypatch.setattr(shutil, "disk_usage", lambda _, room=room: room)
        state = TrainState(max(saved, default=0), milestones=saved[:1])
        check_space(config, SaveSchedule(config, 200), state, folder)
        with pytest.raises(UserError, match="will need"):
            check_space(settings("checkpoint.keep=4", "train.steps=200"), SaveSchedule(config, 200), state, folder)


def test_going_back_to_a_chosen_step_takes_effect_once(small_run, reference, copy):
    settings = *small_run, f"run.dir={copy.path}", "checkpoint.from_step=6"
    with pytest.raises(UserError, match=r"model\.layers"):
        run(CPU, *settings, "model.layers=3")
    with pytest.raises(UserError, match="It has 4, 6, 8, 10"):
        run(CPU, *settings, "checkpoint.from_step=5")
    run(CPU, *settings, "train.stop_at=7")
    run(CPU, *settings)
    assert [event["step"] for event in events(copy.path) if event["event"] == "start"] == [0, 6, 7]
    assert column(copy.path, "train/loss") == column(reference, "train/loss")
    assert len(list(copy.checkpoints_folder.glob("*.superseded-*"))) == 2
    assert compose(file=copy.config_file).checkpoint.from_step is None


def test_too_small_a_disk_is_refused_before_step_1(small_run, reference, tmp_path, monkeypatch):
    size, usage = len(contents(RunFolder(reference).checkpoint(10))), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=3 * size))
    with pytest.raises(UserError, match=r"need [\d.]+ .B more \(5 of .* has [\d.]+ .B free.*checkpoint\.keep"):
        run(CPU, *small_run, f"run.dir={tmp_path}/run")
    assert run(CPU, *small_run, f"run.dir={tmp_path}/run", "checkpoint.keep=1").step == 10


def failing(function, times, number=errno.EIO):
    calls = count()

    def flaky(*arguments):
        if next(calls) < times:
            raise OSError(number, "injected disk error")
        return function(*arguments)

    return flaky


def test_transient_disk_errors_are_retried(small_run, copy, monkeypatch, no_waiting):
    for module, name in (restore, "checksum"), (restore, "_restore"), (save, "_write_safetensors"):
        monkeypatch.setattr(module, name, failing(getattr(module, name), 2))
    run(CPU, *small_run, f"run.dir={copy.path}", "checkpoint.from_step=8")
    assert copy.saved_steps()[-1] == 10 and not list(copy.checkpoints_folder.glob("*.damaged-*"))


def test_only_a_persistent_read_error_is_damage(small_run, copy, monkeypatch, no_waiting):
    checksum = restore.checksum
    monkeypatch.setattr(restore, "checksum", failing(checksum, retry.DISK_ATTEMPTS, errno.ESTALE))
    with pytest.raises(UserError, match="Cannot read"):
        run(CPU, *small_run, f"run.dir={copy.path}")
    monkeypatch.setattr(restore, "checksum", failing(checksum, retry.DISK_ATTEMPTS))
    run(CPU, *small_run, f"run.dir={copy.path}")
    assert [event["step"] for event in events(copy.path) if event["event"] == "start"] == [0, 8]


def full_on_the_last_rank(world, *settings):
    if world.rank == world.size - 1:
        retry.DISK_ATTEMPTS, save._write_safetensors = 1, failing(None, 99, errno.ENOSPC)
    with pytest.raises(UserError) as failure:
        run(world, *settings)
    return world.gather(str(failure.value))


def test_one_ranks_failed_save_ends_all_with_its_cause(small_run, copy):
    messages = on_ranks(2, full_on_the_last_rank, *small_run, f"run.dir={copy.path}", "train.steps=40")
    assert messages[0] == messages[1] and "injected disk error" in messages[0]
    assert events(copy.path)[-1]["event"] == "failure" and copy.saved_steps() == [4]


def test_submit_chooses_the_same_checkpoint_as_train(small_run, copy):
    def step(*settings):
        with _preflight(compose(*small_run, *settings), RunFolder(copy.path)) as plan:
            return plan.state.step

    (copy.checkpoint(10) / "tokenizer.model").write_bytes(b"")
    assert (step(), step("checkpoint.from_step=4", "train.steps=5")) == (8, 4)
    shutil.rmtree(copy.checkpoints_folder)
    with pytest.raises(UserError, match="saved before"):
        step()
