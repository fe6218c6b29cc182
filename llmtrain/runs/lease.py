"""The lease: a lock, kept alive by a heartbeat, that lets one job at a time write to a run folder.

The lease file names the job that holds it, so a job can notice that another has taken over. The holder rewrites the
file periodically as its heartbeat. A new holder replaces the file instead of writing into it, so a frozen job that
wakes up in the middle of a heartbeat writes only to the old file.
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
    """Hold the lease. A live holder is detected by `flock` on the same host, and by its heartbeat on other hosts."""

    def rewrite(text: str) -> None:
        with suppress(OSError), path.open("r+") as file:
            if file.read().split()[-1:] == [job]:
                file.seek(0)
                file.write(f"{text} {job}\n")
                file.truncate()

    def holder() -> str:
        return f"{describe_process()} {time.time():.3f}"

    with _acquired(path, f"{holder()} {job}\n", job):
        try:
            with heartbeat(lambda: rewrite(holder())):
                yield
        finally:
            rewrite(RELEASED)


@contextmanager
def _acquired(path: Path, content: str, job: str) -> Iterator[None]:
    replacement = path.with_name(f".{path.name}-{job}")
    with path.open("a+") as old:
        holder = _holder(path.read_text())
        if (locked := _lock(old, fcntl.LOCK_EX)) is False:
            time.sleep(0.2)  # Try again: another process may have taken the lock only for a moment, in `is_held`.
            locked = _lock(old, fcntl.LOCK_EX)
        live = _file_has_heartbeat(path) if _needs_heartbeat_check(holder, locked) else locked is False
        if live or not os.path.samestat(os.fstat(old.fileno()), path.stat()):
            raise UserError(
                f"run.dir: {path.parent} is in use by a live job ({' '.join(_holder(path.read_text())[:3])}). "
                f"Use another run.dir, or stop that job with `llmtrain stop {shlex.quote(str(path.parent))}`."
            )
        with replacement.open("w") as new:
            _lock(new, fcntl.LOCK_EX)
            print(content, end="", file=new, flush=True)
            replacement.replace(path)
            old.close()
            yield


def check(path: Path, job: str) -> None:
    """Raise `LeaseLost` unless `job` holds the lease. Call this before each write."""
    if (words := path.read_text().split())[-1:] != [job]:
        holder = f" ({' '.join(words[:3])})" if _holder(" ".join(words)) else ""
        raise LeaseLost(f"run.dir: another job{holder} has taken over {path.parent}, so this one exits without saving.")


def is_held(path: Path) -> bool:
    """Whether a live job holds the lease. If the last heartbeat is slightly overdue, this waits for the next one."""
    if not path.exists():
        return False
    with path.open() as file:
        holder, locked = _holder(file.read()), _lock(file, fcntl.LOCK_SH)
    if not _needs_heartbeat_check(holder, locked):
        return locked is False
    age = abs(time.time() - path.stat().st_mtime)
    return age < MISSED_HEARTBEATS * HEARTBEAT_SECONDS or (age < CLOCK_SKEW_SECONDS and _file_has_heartbeat(path))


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
    """Poll `read`, and return whether its value changes. `read` must return None once the lease is released.

    Watching for a change avoids comparing the clocks of two hosts.
    """
    initial = read()
    for _ in range(5 * MISSED_HEARTBEATS):
        time.sleep(HEARTBEAT_SECONDS / 5)
        if (latest := read()) != initial or latest is None:
            return latest is not None
    return False


def _file_has_heartbeat(path: Path) -> bool:
    return has_heartbeat(lambda: _holder(path.read_text()) or None)


def _holder(content: str) -> list[str]:
    """The words of the lease file, starting with the holder's host and process. Empty if the lease is released."""
    return [] if content.startswith(RELEASED) else content.split()


def _lock(file: IO[str], kind: int) -> bool | None:
    """Whether the lock was acquired. None on a filesystem with no locks."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


def _needs_heartbeat_check(holder: list[str], locked: bool | None) -> bool:
    """Whether `flock` cannot be trusted: the filesystem has no locks, or the holder is on another host.

    Another host's lock may be invisible here, and on NFS it may remain after that host has died.
    """
    return bool(holder) and (locked is None or holder[0] != socket.gethostname())
