"""Helpers that start real jobs and inject faults into them."""

import multiprocessing
import os
import shutil
import socket
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from llmtrain.cli import main
from llmtrain.runs.folder import RunFolder
from llmtrain.storage.atomic import write_atomically
from tests.helpers import ROOT


def needs(*programs, root=False):
    missing = [name for name in programs if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")]
    missing += ["root"] * (root and os.geteuid() != 0)
    return pytest.mark.skipif(bool(missing) and not os.environ.get("CI"), reason=f"needs {', '.join(missing)}")


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return result


def events_named(folder, name):
    return [event for event in RunFolder(Path(folder)).events() if event["event"] == name]


def wait_for_steps(folder, start, steps=2):
    """Wait until start number `start` of the run has logged `steps` steps."""

    def taken():
        starts, rows = events_named(folder, "start"), RunFolder(Path(folder)).metrics()
        return len(starts) >= start and rows and rows[-1]["step"] >= starts[start - 1]["step"] + steps

    wait_until(taken)


class Disturbance:
    """Code that each rank runs after every step, if the job has `env`. It can be changed while the job runs."""

    def __init__(self, folder, code=""):
        self.file = folder / "disturbance.py"
        path = os.pathsep.join(map(str, [Path(__file__).with_name("disturbing"), ROOT]))
        self.env = {"DISTURBANCE": str(self.file), "PYTHONPATH": path}
        self.set(code)

    def set(self, code):
        write_atomically(self.file, code.encode(), durable=False)


@contextmanager
def forked_ranks(size, folder, prepare, *arguments):
    """Run `llmtrain train` in forked ranks, each of which first calls `prepare(rank)`.

    Forking saves the import time, and there is no launcher to kill the other ranks when one fails.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.helpers"])
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    ranks = [context.Process(target=_rank, args=(rank, env, folder, prepare, arguments)) for rank in range(size)]
    for process in ranks:
        process.start()
    try:
        yield ranks
    finally:
        for process in ranks:
            process.kill()


def exit_and_output(process, folder, rank):
    process.join(240)
    return process.exitcode, (folder / f"{rank}.out").read_text()


def _rank(rank, env, folder, prepare, arguments):
    os.environ.update(env, RANK=str(rank))
    with (folder / f"{rank}.out").open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    prepare(rank)
    sys.exit(main(["train", *arguments]))
