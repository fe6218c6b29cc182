"""One live job a run folder."""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llmtrain.errors import UserError

HEARTBEAT_SECONDS = 5.0
MISSED_HEARTBEATS = 4


@contextmanager
def lease(path: Path) -> Iterator[None]:
    """`flock` settles it on one host. It does not reach other hosts on many clusters, so the holder also beats."""
    host = socket.gethostname()
    with path.open("a+") as file:
        holder = path.read_text().split()
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = bool(holder) and holder[0] != host and _beats(path)
        except BlockingIOError:
            taken = True
        except OSError:  # This filesystem has no locks.
            taken = bool(holder) and _beats(path)
        if taken:
            raise UserError(
                f"run.dir: {path.parent} is in use by a live job ({' '.join(holder[:3])}). Stop it, or use another."
            )

        released = threading.Event()

        def beat() -> None:
            with suppress(OSError):
                path.write_text(f"{host} process {os.getpid()} {time.time()}\n")

        def keep_beating() -> None:
            while not released.wait(HEARTBEAT_SECONDS):
                beat()

        beat()
        heart = threading.Thread(target=keep_beating, name="lease", daemon=True)
        heart.start()
        try:
            yield
        finally:
            released.set()
            heart.join()
            file.truncate(0)


def _beats(path: Path) -> bool:
    """Watch for a heartbeat, rather than compare two hosts' clocks."""
    seen = path.read_text()
    for _ in range(5 * MISSED_HEARTBEATS):
        time.sleep(HEARTBEAT_SECONDS / 5)
        if path.read_text() not in (seen, ""):
            return True
    return False
