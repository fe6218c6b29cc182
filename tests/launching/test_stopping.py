import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import pytest

from llmtrain.cli import main
from llmtrain.data.stream.row_stream import _SourceFeed
from llmtrain.runs import lease
from llmtrain.runs.folder import RunFolder
from llmtrain.step.stepper import Stepper
from tests.helpers import CPU, ROOT, column, command, run
from tests.launching.jobs import events_named, exit_and_output, forked_ranks, wait_for_steps, wait_until
from tests.launching.test_watchdog import before_call

ENDLESS = "train.steps=999999"


@pytest.fixture
def status(capsys):
    def read(folder):
        capsys.readouterr()
        assert main(["status", str(folder), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return read


def no_fault(rank):
    pass


def test_stop_saves_on_all_ranks_and_the_same_command_resumes(small_run, tmp_path, status):
    folder, settings = tmp_path / "run", (*small_run, ENDLESS, f"run.dir={tmp_path}/run")
    with forked_ranks(2, tmp_path, no_fault, *settings) as ranks:
        wait_for_steps(folder, start=1)
        running = status(folder)
        assert main(["stop", str(folder), "--wait"]) == 0
        stopped = status(folder)
        assert [exit_and_output(process, tmp_path, rank)[0] for rank, process in enumerate(ranks)] == [0, 0]
    assert (running["state"], running["steps"]) == ("running", 999999)
    assert running["seconds_left"] == pytest.approx((999999 - running["step"]) * 224 / running["tokens_per_s"])
    assert (stopped["state"], stopped["reason"]) == ("stopped", "stop file")
    assert stopped["loss"] == column(folder, "train/loss")[-1]
    assert stopped["last_checkpoint"] == str(RunFolder(folder).checkpoint(stopped["step"]))
    assert not (folder / "done").exists()

    assert main(["train", *settings, f"train.stop_at={stopped['step'] + 3}"]) == 0
    assert status(folder)["step"] == stopped["step"] + 3
    assert (folder / "done").exists()


def test_a_time_budget_saves_and_stops(small_run, tmp_path):
    outcome = run(CPU, *small_run, ENDLESS, "job.minutes=0.001", f"run.dir={tmp_path}")
    assert outcome.interrupted and RunFolder(tmp_path).checkpoints() == [RunFolder(tmp_path).checkpoint(outcome.step)]
    assert events_named(tmp_path, "stop")[0]["reason"] == "time budget"


def test_repeated_signals_give_a_checkpoint_a_clean_exit_and_no_orphan(small_run, tmp_path):
    arguments = (*small_run, ENDLESS, "wandb.mode=offline", f"run.dir={tmp_path}")
    with command("train", *arguments, background=True) as process:
        wait_for_steps(tmp_path, start=1)
        children = subprocess.run(["cat", f"/proc/{process.pid}/task/{process.pid}/children"], capture_output=True)
        while process.poll() is None:
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
                process.send_signal(number)
            time.sleep(0.005)
        assert process.returncode == 0, process.stdout.read()
    assert [event["step"] for event in events_named(tmp_path, "stop")] == [events_named(tmp_path, "save")[-1]["step"]]
    assert children.stdout.split() and not any(os.path.exists(b"/proc/" + pid) for pid in children.stdout.split())  # noqa: PTH110


def warn_during_set_up(rank):
    before_call(Stepper, "__init__", 1, partial(os.kill, os.getpid(), signal.SIGUSR1))


def test_a_warning_during_set_up_is_kept_for_the_first_step(small_run, tmp_path):
    with forked_ranks(1, tmp_path, warn_during_set_up, *small_run, f"run.dir={tmp_path}/run") as ranks:
        assert exit_and_output(ranks[0], tmp_path, 0)[0] == 0
    assert [event["step"] for event in events_named(tmp_path / "run", "save")] == [1]


def starve(rank):
    """Rank 1 gets only its first shuffle buffer, as if its server had stopped responding."""
    if rank == 1:
        build, calls = _SourceFeed._build_next, []

        def build_only_the_first(feed):
            build(feed)
            if calls:
                feed._next = type(feed._next)()
            calls.append(feed)

        _SourceFeed._build_next = build_only_the_first


def test_a_stop_does_not_wait_for_data_that_does_not_come(small_run, tmp_path):
    settings = (*small_run, ENDLESS, "train.batch_tokens=4096", f"run.dir={tmp_path}/run")
    with forked_ranks(2, tmp_path, starve, *settings) as ranks:
        epoch = wait_until(lambda: list(tmp_path.glob("run/data-tokens.json")))[0]
        last = json.loads(epoch.read_text())["tokens"]["train"] // 4096
        wait_for_steps(tmp_path / "run", start=1, steps=last)
        time.sleep(1)
        (tmp_path / "run/stop").touch()
        assert [exit_and_output(process, tmp_path, rank)[0] for rank, process in enumerate(ranks)] == [0, 0]
    assert [event["step"] for event in events_named(tmp_path / "run", "save")] == [last]


def test_status_of_an_old_run_needs_no_torch_and_writes_nothing(tmp_path):
    folder = shutil.copytree(ROOT / "tests/checkpoint/format1/run", tmp_path / "run")
    before = sorted(folder.rglob("*"))
    line = [sys.executable, "-X", "importtime", "-m", "llmtrain"]
    shown = subprocess.run([*line, "status", folder], capture_output=True, text=True, cwd=ROOT)
    assert sorted(folder.rglob("*")) == before
    seconds = sum(64 / speed for speed in column(folder, "perf/tokens_per_s")[1:])
    for expected in ("stopped", "4 of 8", "5.534", f"{3 * 64 / seconds:,.0f} tokens/s", "step-00000004"):
        assert expected in shown.stdout
    stopped = subprocess.run([*line, "stop", folder], capture_output=True, text=True, cwd=ROOT)
    assert "not training" in stopped.stdout and "torch" not in shown.stderr + stopped.stderr


def test_status_tells_a_finish_from_a_kill(small_run, tmp_path, status, capsys):
    run(CPU, *small_run, f"run.dir={tmp_path}/run")
    assert {"state": "finished", "step": 10, "seconds_left": 0}.items() <= status(tmp_path / "run").items()
    RunFolder(tmp_path / "run").record("start", step=10, steps=20)
    assert status(tmp_path / "run")["state"] == "interrupted"
    for name, near in (("status", tmp_path / "run/checkpoints"), ("stop", tmp_path)):
        assert main([name, str(near)]) == 1
        assert f"Did you mean {tmp_path}/run?" in capsys.readouterr().err


def test_a_lock_that_outlives_its_host_does_not_hold_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.1)
    (path := tmp_path / "lease").write_text("elsewhere process 1 0")
    os.utime(path, (0, 0))
    with path.open() as dead:
        fcntl.flock(dead, fcntl.LOCK_EX)
        assert not lease.is_held(path)
        with lease.hold(path, "mine"):
            assert "elsewhere" not in path.read_text()


def test_a_job_on_another_host_is_live_while_it_has_a_heartbeat_despite_clock_skew(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.5)
    path, dead = tmp_path / "lease", threading.Event()

    def beat(behind):
        (beating := tmp_path / "new").write_text(f"elsewhere process 1 {time.time()}")
        os.utime(beating, (time.time() - behind,) * 2)
        beating.replace(path)

    def keep_beating():
        while not dead.wait(0.05):
            beat(behind=60)

    beat(behind=0)
    assert lease.is_held(path)
    beat(behind=60)
    (holder := threading.Thread(target=keep_beating, daemon=True)).start()
    assert lease.is_held(path)
    dead.set()
    holder.join()
    assert not lease.is_held(path)
