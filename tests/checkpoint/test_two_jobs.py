"""Conflicts between jobs and folders: a second job, a copy, a stale disk, and a folder that has moved."""

import os
import re
import shlex
import shutil
import threading
import time

import pytest

from llmtrain.checkpoint.remote_lease import RemoteLease
from llmtrain.cli import main
from llmtrain.config.compose import compose
from llmtrain.errors import UserError
from llmtrain.runs import folder as folders
from llmtrain.runs import lease
from llmtrain.runs.folder import RunFolder
from llmtrain.storage.remote_files import UnreachableError
from llmtrain.storage.store import Store
from llmtrain.training.job import Job
from tests.helpers import CPU, assert_same_bits, column, files_in, run, saved_tensors


@pytest.fixture(autouse=True)
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.2)


@pytest.fixture
def on(small_run, tmp_path):
    """The same command on each machine, which has its own disk."""
    remote = f"checkpoint.remote={tmp_path}/remote"
    return lambda machine: (*small_run, "checkpoint.every=2", f"run.dir={tmp_path}/{machine}/run", remote)


def before_step(monkeypatch, number, action):
    """Call `action` once before that step, when no save is in progress."""
    step, pending = Job.step, [action]

    def disturbed(job, rows):
        if job.state.step + 1 == number and pending:
            job.saver.wait()
            pending.pop()(job)
        return step(job, rows)

    monkeypatch.setattr(Job, "step", disturbed)


@pytest.mark.parametrize("logs", ["log.every=1", "log.every=100"])
def test_a_job_that_was_replaced_exits_without_writing(small_run, tmp_path, monkeypatch, logs):
    seen = []

    def take_over(_):
        (other := tmp_path / "other").write_text("elsewhere process 1 0 their-job\n")
        other.replace(tmp_path / "lease")
        seen.append((files_in(tmp_path), (tmp_path / "train.log").read_text()))

    before_step(monkeypatch, 3, take_over)
    with pytest.raises(lease.LeaseLost, match="elsewhere process 1"):
        run(CPU, *small_run, f"run.dir={tmp_path}", "checkpoint.every=1", "checkpoint.keep=1", logs)
    assert seen == [(files_in(tmp_path), (tmp_path / "train.log").read_text())]
    assert "their-job" in (tmp_path / "lease").read_text()


def test_a_live_remote_is_refused_and_an_expired_one_is_taken_over(on, tmp_path, reference):
    run(CPU, *on("a"), "train.stop_at=4")
    other = RemoteLease(str(tmp_path / "remote"), "their-job", "their-folder")
    other.wait_until_free()
    other.acquire()
    before = files_in(tmp_path / "remote")
    with pytest.raises(UserError, match="in use by a live job"):
        run(CPU, *on("b"))
    assert files_in(tmp_path / "remote") == before and not (tmp_path / "b/run").exists()
    other._heartbeat.close()  # Its machine has died.
    assert_same_bits(saved_tensors(run(CPU, *on("b")).folder), saved_tensors(reference))
    with pytest.raises(UserError, match="has taken over"):
        other.check()


def test_a_job_that_loses_its_remote_stops_and_writes_nothing_there(on, tmp_path, monkeypatch):
    seen = []

    def take_over(job):
        while not RunFolder(tmp_path / "remote").has_saved_file.exists():
            time.sleep(0.01)
        (tmp_path / "remote/leases/99999999-their-job").write_text("")
        while not job.saver.manager.conflict:
            time.sleep(0.01)
        seen.append(files_in(tmp_path / "remote"))

    before_step(monkeypatch, 3, take_over)
    with pytest.raises(UserError, match="has taken over"):
        run(CPU, *on("a"))
    assert seen == [files_in(tmp_path / "remote")] and RunFolder(tmp_path / "a/run").saved_steps() == [2, 3]


def test_another_machine_may_change_the_run_only_by_naming_its_history(on, tmp_path):
    run(CPU, *on("a"))
    changed, before = ("train.steps=16", "optim.lr=0.01"), files_in(tmp_path / "remote")
    with pytest.raises(UserError, match=r"train\.steps: 10 -> 16; optim\.lr") as refusal:
        run(CPU, *on("b"), *changed)
    assert files_in(tmp_path / "remote") == before
    run(CPU, *on("b"), *changed, re.search(r"checkpoint\.history=\w+", str(refusal.value))[0])

    before = files_in(tmp_path)
    with pytest.raises(UserError, match="would change it"):  # The first machine is now the stale one.
        run(CPU, *on("a"))
    assert files_in(tmp_path) == before
    assert not run(CPU, *on("a"), *changed).trained
    assert not run(CPU, *on("a")).trained and len(column(tmp_path / "remote", "step")) == 10


def test_a_disk_that_is_behind_adopts_the_remotes_checkpoints(on, tmp_path, reference):
    for machine, stop_at in ("a", 3), ("b", 7), ("a", 10):
        folder = run(CPU, *on(machine), f"train.stop_at={stop_at}").folder
    assert [event["step"] for event in RunFolder(folder).events() if event["event"] == "start"] == [0, 3, 7]
    assert column(folder, "train/loss") == column(reference, "train/loss")


def test_a_stale_disk_that_names_only_the_run_takes_the_remotes_settings(on, tmp_path):
    run(CPU, *on("a"), "train.stop_at=2")
    run(CPU, *on("b"), "train.stop_at=3")
    run(CPU, *on("b"), "optim.lr=0.01", "train.steps=12", "checkpoint.keep=9", "train.stop_at=4")
    assert main(["train", f"run.dir={tmp_path}/a/run"]) == 0
    config = compose(file=tmp_path / "a/run/config.yaml")
    assert (config.optim.lr, config.train.steps, config.checkpoint.keep) == (0.01, 12, 9)


def test_a_fork_is_refused_and_both_suggested_fixes_work(on, tmp_path):
    run(CPU, *on("a"), "train.stop_at=2")
    history = f"checkpoint.history={RunFolder(tmp_path / 'remote').lineage().current.id}"
    run(CPU, *on("b"), "optim.lr=0.01", history, "train.stop_at=4")
    run(CPU, *on("a"), "checkpoint.remote=none", "train.stop_at=6")
    before = files_in(tmp_path)
    with pytest.raises(UserError, match="has forked") as refusal:
        run(CPU, *on("a"))
    assert files_in(tmp_path) == before

    assert run(CPU, *on("a"), f"checkpoint.remote={tmp_path}/second").step == 10
    (tmp_path / "a/run").rename(tmp_path / "a/mine")
    assert main(shlex.split(re.search(r"`llmtrain (.*)`", str(refusal.value))[1])) == 0
    assert column(tmp_path / "a/run", "train/lr")[3] == pytest.approx(0.01)


def test_an_experiment_in_a_copy_leaves_the_original_and_its_remote_alone(on, tmp_path, reference):
    original = run(CPU, *on("a"), "train.stop_at=4").folder
    copy, before = shutil.copytree(original, tmp_path / "try"), files_in(tmp_path / "remote")
    with pytest.raises(UserError, match="would change it"):
        run(CPU, *on("a"), f"run.dir={copy}", "optim.lr=0.3")
    assert main(["train", f"run.dir={copy}", "optim.lr=0.3"]) == 0
    assert files_in(tmp_path / "remote") == before
    with pytest.raises(UserError, match=r"optim\.lr: 0\.035 -> 0\.3"):  # The original's command, in the copy.
        run(CPU, *on("a"), f"run.dir={copy}")
    assert files_in(tmp_path / "remote") == before
    assert RunFolder(copy).identity().id != RunFolder(original).identity().id
    assert_same_bits(saved_tensors(run(CPU, *on("a")).folder), saved_tensors(reference))


def test_a_cloned_disk_does_not_evict_a_live_job(on, tmp_path, monkeypatch):
    folder = RunFolder(run(CPU, *on("a"), "train.stop_at=4").folder)
    monkeypatch.setattr(lease, "describe_process", lambda: "elsewhere process 1")
    other = RemoteLease(str(tmp_path / "remote"), "their-job", folder.identity().place.id)
    other.wait_until_free()
    other.acquire()
    with pytest.raises(UserError, match="in use by a live job"):
        run(CPU, *on("a"))
    other.release()


def test_an_outage_during_a_restore_loses_no_metric(on, tmp_path, monkeypatch):
    run(CPU, *on("a"), "train.stop_at=2")
    run(CPU, *on("b"), "train.stop_at=4")
    read = Store.read

    def failing(store, name):
        if name == "has-saved":
            raise UnreachableError("The remote is away.")
        return read(store, name)

    with monkeypatch.context() as patch, pytest.raises(UserError):
        patch.setattr(Store, "read", failing)
        run(CPU, *on("a"), "train.stop_at=8")
    assert column(run(CPU, *on("a")).folder, "step") == list(range(1, 11))


def test_a_set_aside_history_is_restored_with_its_own_settings(on, tmp_path):
    first = RunFolder(run(CPU, *on("a")).folder).lineage().current.id
    run(CPU, *on("a"), "train.steps=100", "train.stop_at=5")
    command = f"run.dir={tmp_path}/b/run", f"checkpoint.remote={tmp_path}/remote", f"checkpoint.history={first}"
    assert main(["train", *command]) == 0
    assert RunFolder(tmp_path / "b/run").lineage().current.id == first
    assert column(tmp_path / "b/run", "step") == list(range(1, 11))


def test_a_renamed_folder_keeps_its_remote(on, tmp_path):
    moved = run(CPU, *on("a"), "train.stop_at=4").folder.rename(tmp_path / "moved")
    assert main(["train", f"run.dir={moved}", "optim.lr=0.01"]) == 0
    assert column(tmp_path / "remote", "train/lr") == column(moved, "train/lr")


@pytest.mark.parametrize("logs", ["log.every=1", "log.every=100"])
def test_writes_wait_for_a_folder_that_is_gone_for_a_moment(small_run, tmp_path, reference, monkeypatch, logs):
    def hide_briefly(job):
        away = job.run.path.rename(tmp_path / "away")
        threading.Timer(0.5, away.rename, [job.run.path]).start()

    before_step(monkeypatch, 4, hide_briefly)
    folder = run(CPU, *small_run, f"run.dir={tmp_path}/run", logs).folder
    assert RunFolder(folder).saved_steps() == [4, 10]
    assert_same_bits(saved_tensors(folder), saved_tensors(reference))


def test_a_folder_that_stays_missing_is_a_clear_error_and_resumes_in_its_new_place(small_run, tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "MISSING_FOLDER_WAIT_S", 0.2)
    before_step(monkeypatch, 6, lambda job: job.run.path.rename(tmp_path / "renamed"))
    with pytest.raises(UserError, match="has been gone"):
        run(CPU, *small_run, f"run.dir={tmp_path}/run")
    assert not (tmp_path / "run").exists()
    assert run(CPU, *small_run, f"run.dir={tmp_path}/renamed").step == 10


def test_checkpoints_may_be_a_link_to_another_disk(small_run, copy, tmp_path):
    copy.checkpoints_folder.symlink_to(copy.checkpoints_folder.rename(tmp_path / "scratch"))
    assert run(CPU, *small_run, f"run.dir={copy.path}", "train.steps=12").step == 12
    assert main(["eval", str(copy.path)]) == 0
    for number, parent in enumerate([copy.path, copy.checkpoint(12)]):
        assert main(["train", f"train.branch_from={parent}", f"run.dir={tmp_path}/{number}", "train.steps=13"]) == 0

    shallow = shutil.copytree(copy.path, tmp_path / "shallow", symlinks=True)
    with pytest.raises(UserError, match="link to the same folder"):
        run(CPU, *small_run, f"run.dir={shallow}")
    (tmp_path / "scratch").rename(tmp_path / "unmounted")
    with pytest.raises(UserError, match="Mount it"):
        run(CPU, *small_run, f"run.dir={copy.path}")


def test_a_run_that_cannot_be_written_to_is_refused_at_once_and_can_be_branched(small_run, copy, tmp_path, monkeypatch):
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, mode: path != copy.checkpoints_folder and access(path, mode))
    with pytest.raises(UserError, match="Permission denied") as refusal:
        run(CPU, *small_run, f"run.dir={copy.path}", "train.steps=11")
    advice = re.search(r"train\.branch_from=.*(?=\.$)", str(refusal.value))[0]
    assert run(CPU, *small_run, f"run.dir={tmp_path}/mine", "train.steps=11", advice).step == 11
