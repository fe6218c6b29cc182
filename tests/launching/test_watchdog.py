import cProfile
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import llmtrain.data.tokenizer_setup
from llmtrain.data import Stream
from llmtrain.runs.folder import RunFolder
from llmtrain.runs.status import read_status
from llmtrain.runtime import phase, watchdog
from llmtrain.step.stepper import Stepper
from tests.helpers import assert_same_bits, on_ranks, run, saved_tensors
from tests.launching.jobs import Disturbance, events_named, exit_and_output, forked_ranks, wait_until

TIMEOUT_S = 5


def before_call(owner, name, number, action):
    original, calls = getattr(owner, name), itertools.count(1)

    def wrapped(*arguments, **options):
        if next(calls) == number:
            action()
        return original(*arguments, **options)

    setattr(owner, name, wrapped)


def stuck_in_a_driver():
    time.sleep(9999)


def run_out_of_memory():
    raise torch.OutOfMemoryError


FAULTS = {
    "memory": (Stepper, "step", run_out_of_memory),
    "hang": (Stepper, "step", stuck_in_a_driver),
    "freeze": (Stepper, "step", lambda: os.kill(os.getpid(), signal.SIGSTOP)),
    "kill": (Stepper, "step", lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "bug": (Stepper, "step", lambda: 1 / 0),
}


def break_rank(victim, fault, rank):
    if rank == victim:
        owner, name, action = FAULTS[fault]
        before_call(owner, name, 4, action)


@pytest.mark.parametrize(
    ("fault", "victim", "words"),
    [
        ("hang", 1, ["while taking a step. Rank 1 on", "stuck_in_a_driver", "waiting for other", "job.timeout_s"]),
        ("freeze", 1, ["Rank 1 on", "stopped responding"]),
        ("kill", 1, ["Rank 1 on", "stopped responding"]),
        ("kill", 0, ["lost contact with the job's first node"]),
        ("memory", 1, ["Rank 1 on", "train.micro_batch_size", "parallel.activation_checkpointing"]),
        ("bug", 1, ["Rank 1 on", "ZeroDivisionError: division by zero"]),
    ],
)
def test_a_broken_rank_ends_the_other_with_the_cause(small_run, tmp_path, fault, victim, words):
    settings = (*small_run, f"run.dir={tmp_path}/run", f"job.timeout_s={TIMEOUT_S}")
    with forked_ranks(2, tmp_path, partial(break_rank, victim, fault), *settings) as ranks:
        status, output = exit_and_output(ranks[1 - victim], tmp_path, 1 - victim)
        if fault == "hang":
            assert exit_and_output(ranks[victim], tmp_path, victim)[0] == 1
    shown = read_status(RunFolder(tmp_path / "run"))
    assert (status, shown.state) == (1, "failed"), output
    assert all(word in output and word in shown.reason for word in words), output


def hang_in_set_up(rank):
    before_call(Stepper, "__init__", 1, stuck_in_a_driver)


def test_a_slow_phase_has_its_own_limit_even_in_a_single_process(small_run, tmp_path):
    settings = (*small_run, f"run.dir={tmp_path}/run", "job.slow_timeout_s=3")
    with forked_ranks(1, tmp_path, hang_in_set_up, *settings) as ranks:
        status, output = exit_and_output(ranks[0], tmp_path, 0)
    assert status == 1 and "while setting up" in output and "raise job.slow_timeout_s" in output, output


def check_the_groups_timeouts():
    groups = [dist.group.WORLD, *init_device_mesh("cpu", (2, 1)).get_all_groups()]
    assert all(group._get_backend(torch.device("cpu")).options._timeout > timedelta(hours=2) for group in groups)


def be_slow(rank):
    """Delay each slow phase for longer than the timeout plus the check for silent ranks."""
    before_call(Stepper, "step", 2, check_the_groups_timeouts)
    delay = partial(time.sleep, TIMEOUT_S + 5)
    if rank == 0:
        before_call(llmtrain.data.tokenizer_setup, "load_tokenizer", 1, delay)
        before_call(Stream, "take", 8, delay)
    else:
        before_call(Stepper, "step", 1, delay)
        before_call(Stepper, "tensors", 1, delay)


def test_slow_set_up_compiling_saving_and_data_are_not_hangs(small_run, tmp_path):
    settings = (*small_run, f"run.dir={tmp_path}/run", f"job.timeout_s={TIMEOUT_S}", "checkpoint.every=5")
    with forked_ranks(2, tmp_path, be_slow, *settings) as ranks:
        results = [exit_and_output(process, tmp_path, rank) for rank, process in enumerate(ranks)]
    assert [status for status, _ in results] == [0, 0], results
    assert not events_named(tmp_path / "run", "failure")


def test_a_slow_phase_within_a_step_does_not_count_as_step_time(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(phase, "time", clock)
    monkeypatch.setattr(phase, "current", phase.current)
    now = 0
    phase.begin(None)
    now = 400
    with phase.slow_phase("rolling back"):
        now = 1400
    phase.step_ended()
    assert phase.current.expected_s == 400


def stop_in_pdb(folder):
    os.environ.pop("PYTHONBREAKPOINT", None)
    with (folder / "keyboard").open() as sys.stdin:
        breakpoint()


@contextmanager
def pdb_user(folder):
    """Wait for the prompt, and yield a way to continue."""
    os.mkfifo(folder / "keyboard")
    with os.fdopen(os.open(folder / "keyboard", os.O_RDWR), "w") as keyboard:
        wait_until(lambda: any("(Pdb)" in path.read_text() for path in folder.glob("*.out")))
        yield partial(print, "continue", file=keyboard, flush=True)


def wait_for_debugpy(folder):
    import debugpy

    _, port = debugpy.listen(("127.0.0.1", 0))
    (folder / f"{port}.port").touch()
    debugpy.wait_for_client()
    return debugpy.breakpoint


@contextmanager
def debugpy_user(folder):
    """Attach as an editor does, wait for the breakpoint, and yield a way to continue."""
    port = int(wait_until(lambda: next(folder.glob("*.port"), None)).stem)
    numbers = itertools.count(1)

    def send(command, **arguments):
        body = json.dumps({"seq": next(numbers), "type": "request", "command": command, "arguments": arguments})
        link.sendall(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())

    def receive(event):
        while True:
            length, _ = int(replies.readline().split()[1]), replies.readline()
            if (message := json.loads(replies.read(length))).get("event") == event:
                return message.get("body")

    with socket.create_connection(("127.0.0.1", port), timeout=240) as link, link.makefile("rb") as replies:
        send("initialize", adapterID="test")
        send("attach", justMyCode=False)
        receive("initialized")
        send("configurationDone")
        thread = receive("stopped")["threadId"]
        yield partial(send, "continue", threadId=thread)


def debug_then_hang(debugger, folder, victim, rank):
    def hang_under_tools():
        if debugger == "pdb":
            sys.settrace(lambda *_: None)  # As coverage does.
        cProfile.Profile().runcall(stuck_in_a_driver)

    def stop_and_continue():
        stop()
        time.sleep(1.5)  # The rest of the step is not overdue.

    if rank == victim:
        stop = partial(stop_in_pdb, folder) if debugger == "pdb" else wait_for_debugpy(folder)
        before_call(Stepper, "step", 3, stop_and_continue)
        before_call(Stepper, "step", 6, hang_under_tools)


@pytest.mark.parametrize(("debugger", "size", "victim"), [("pdb", 1, 0), ("pdb", 2, 1), ("debugpy", 2, 0)])
def test_a_breakpoint_is_not_a_hang_and_a_later_hang_is_caught(small_run, tmp_path, debugger, size, victim):
    if debugger == "debugpy":
        pytest.importorskip("debugpy")
    user = pdb_user if debugger == "pdb" else debugpy_user
    settings = (*small_run, f"run.dir={tmp_path}/run", f"job.timeout_s={TIMEOUT_S}")
    prepare = partial(debug_then_hang, debugger, tmp_path, victim)
    with forked_ranks(size, tmp_path, prepare, *settings) as ranks, user(tmp_path) as resume:
        time.sleep(TIMEOUT_S + 8)  # Longer than the watchdog would take to end the job.
        assert all(process.is_alive() for process in ranks)
        resume()
        results = [exit_and_output(process, tmp_path, rank) for rank, process in enumerate(ranks)]
    assert all(status == 1 and "in stuck_in_a_driver" in output for status, output in results), results


def never_arrive(rank):
    watchdog.JOIN_MARGIN_S = 0
    if rank == 1:
        stuck_in_a_driver()


def test_a_rank_that_never_joins_ends_the_other(small_run, tmp_path):
    with forked_ranks(2, tmp_path, never_arrive, *small_run, f"run.dir={tmp_path}/run", "job.timeout_s=3") as ranks:
        status, output = exit_and_output(ranks[0], tmp_path, 0)
    assert status == 1 and "could not join the others" in output, output


def test_torchruns_on_two_nodes_restart_after_a_kill_and_end_with_the_same_bits(small_run, tmp_path):
    """The healthy node restarts too, although its torchrun does not count that restart."""
    kill = "if (rank, step) == (1, 7) and not os.path.exists('killed'): os.mkdir('killed'); os.kill(os.getpid(), 9)"
    with socket.create_server(("127.0.0.1", 0)) as free:
        rendezvous = [
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint=127.0.0.1:{free.getsockname()[1]}",
            "--local-addr=127.0.0.1",
        ]
    line = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=2", *rendezvous]
    line += ["-m", "llmtrain", "train", *small_run, "checkpoint.every=2"]
    env = os.environ | Disturbance(tmp_path, kill).env
    nodes = [subprocess.Popen(line, env=env, cwd=tmp_path) for _ in range(2)]
    try:
        assert [node.wait(280) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    (folder,) = tmp_path.glob("runs/train-*")  # Both ranks chose the same automatic name at both starts.
    assert [event["step"] for event in events_named(folder, "start")] in ([0, 4], [0, 6])
    on_ranks(2, run, *small_run, f"run.dir={tmp_path}/reference")
    assert_same_bits(saved_tensors(folder), saved_tensors(tmp_path / "reference"))
