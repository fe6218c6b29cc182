"""A fencing lease: one job at a time may write to a run folder, and a job that has been replaced finds out.

The file names its holder, who refreshes it as a heartbeat. A new holder replaces the file instead of writing into it,
so a frozen job that wakes in the middle of a heartbeat writes only into the old one.
"""

import fcntl
import os
import shlex
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from llmtrain.errors import UserError

HEARTBEAT_SECONDS = 5.0
MISSED_HEARTBEATS = 4
CLOCK_SKEW_SECONDS = 600.0
RELEASED = "released"


class LeaseLost(UserError):
    """Another job has taken over the run."""


@contextmanager
def hold(path: Path, job: str) -> Iterator[None]:
    """`flock` decides on one host. On many clusters it does not reach other hosts, so they watch the heartbeat."""

    def rewrite(text: str) -> None:
        with suppress(OSError), path.open("r+") as file:
            if file.read().split()[-1:] == [job]:
                file.seek(0)
                file.write(f"{text} {job}\n")
                file.truncate()

    def holder() -> str:
        return f"{describe_process()} {time.time():.3f}"

    with _taken_over(path, f"{holder()} {job}\n", job):
        try:
            with heartbeat(lambda: rewrite(holder())):
                yield
        finally:
            rewrite(RELEASED)


@contextmanager
def _taken_over(path: Path, content: str, job: str) -> Iterator[None]:
    fresh = path.with_name(f".{path.name}-{job}")
    with path.open("a+") as old:
        holder = _holder(path.read_text())
        if (locked := _lock(old, fcntl.LOCK_EX)) is False:
            time.sleep(0.2)  # `is_held` has the lock for an instant.
            locked = _lock(old, fcntl.LOCK_EX)
        live = _beats(path) if _needs_heartbeat_check(holder, locked) else locked is False
        if live or not os.path.samestat(os.fstat(old.fileno()), path.stat()):
            raise UserError(
                f"run.dir: {path.parent} is in use by a live job ({' '.join(_holder(path.read_text())[:3])}). "
                f"Use another run.dir, or stop that job with `llmtrain stop {shlex.quote(str(path.parent))}`."
            )
        with fresh.open("w") as new:
            _lock(new, fcntl.LOCK_EX)
            print(content, end="", file=new, flush=True)
            fresh.replace(path)
            old.close()
            yield


def check(path: Path, job: str) -> None:
    """Call this before each write."""
    if (words := path.read_text().split())[-1:] != [job]:
        holder = f" ({' '.join(words[:3])})" if _holder(" ".join(words)) else ""
        raise LeaseLost(f"run.dir: another job{holder} has taken over {path.parent}, so this one exits without saving.")


def is_held(path: Path) -> bool:
    """Whether a live job has the lease. Only a heartbeat that is a little late has to be watched for."""
    if not path.exists():
        return False
    with path.open() as file:
        holder, locked = _holder(file.read()), _lock(file, fcntl.LOCK_SH)
    if not _needs_heartbeat_check(holder, locked):
        return locked is False
    age = abs(time.time() - path.stat().st_mtime)
    return age < MISSED_HEARTBEATS * HEARTBEAT_SECONDS or (age < CLOCK_SKEW_SECONDS and _beats(path))


def describe_process() -> str:
    return f"{socket.gethostname()} process {os.getpid()}"


@contextmanager
def heartbeat(beat: Callable[[], None]) -> Iterator[None]:
    ended = threading.Event()

    def keep_beating() -> None:
        while not ended.wait(HEARTBEAT_SECONDS):
            beat()

    thread = threading.Thread(target=keep_beating, name="lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(MISSED_HEARTBEATS * HEARTBEAT_SECONDS)


def has_heartbeat(read: Callable[[], object]) -> bool:
    """Watch for a change, rather than compare two hosts' clocks. `read` gives None once the lease is released."""
    seen = read()
    for _ in range(5 * MISSED_HEARTBEATS):
        time.sleep(HEARTBEAT_SECONDS / 5)
        if (now := read()) != seen or now is None:
            return now is not None
    return False


def _beats(path: Path) -> bool:
    return has_heartbeat(lambda: _holder(path.read_text()) or None)


def _holder(content: str) -> list[str]:
    """Its host, its process and more. Empty if the lease is released."""
    return [] if content.startswith(RELEASED) else content.split()


def _lock(file: IO[str], kind: int) -> bool | None:
    """Whether the lock was acquired. None on a filesystem with no locks."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


def _needs_heartbeat_check(holder: list[str], locked: bool | None) -> bool:
    """Another host's lock may not show here, or on NFS may outlive that host."""
    return bool(holder) and (locked is None or holder[0] != socket.gethostname())
