"""The fencing lease of a remote.

Object stores have no lock, so each job writes a file of its own, `leases/NUMBER-JOB`, numbered one above the last.
The highest holds the lease. A job that was replaced can only ever rewrite its own file, which no longer counts.
"""

import socket
import time
from contextlib import ExitStack, suppress

import msgspec

from llmtrain.errors import UserError
from llmtrain.runs import lease
from llmtrain.storage.store import Store

FOLDER = "leases"


class RemoteConflict(UserError):
    """The remote is not this job's to write to."""


class Holder(msgspec.Struct, frozen=True):
    process: str = "another job"
    place: str = ""  # The id of its run folder.
    time: float = 0.0
    released: bool = True


class RemoteLease:
    def __init__(self, url: str, job: str, place: str) -> None:
        self.store, self.job, self.place = Store(url), job, place
        self.name: str | None = None  # Of this job's file, once it has one.
        self.lost: RemoteConflict | None = None
        self._last: str | None = None
        self._beating = ExitStack()

    def wait_until_free(self) -> bool:
        """Refuse a lease that is in use, and write nothing. Return whether this run folder was its last holder."""

        def live_holder() -> Holder | None:
            self._last, holder = self._newest()
            return None if holder.released else holder

        self._last, holder = self._newest()
        own = holder.place == self.place
        # This job has the folder's lease, so that one is gone. On another host, the folder may be a cloned disk.
        gone = holder.released or (own and holder.process.partition(" ")[0] == socket.gethostname())
        recent = time.time() - holder.time < lease.CLOCK_SKEW_SECONDS
        if not gone and recent and lease.has_heartbeat(live_holder):
            raise RemoteConflict(
                f"checkpoint.remote: {self.store.shown} is in use by a live job ({holder.process}). "
                "Stop that job first, or give another checkpoint.remote."
            )
        return own

    def acquire(self) -> None:
        """After `wait_until_free`. It fails if another job has come in between."""
        number = int(self._last.partition("-")[0]) + 1 if self._last else 1
        self.name = f"{number:08d}-{self.job}"
        if self._newest()[0] in (self._last, self.name):
            self._write(released=False)
        self.check()
        for name in self.store.names(FOLDER):
            if name < self.name:
                self.store.remove(f"{FOLDER}/{name}")
        self._beating.enter_context(lease.heartbeat(self._beat))

    def check(self) -> None:
        """Call this before each write."""
        assert self.name
        if not self.lost and max(self.store.names(FOLDER), default=self.name) != self.name:
            self.lost = RemoteConflict(
                f"checkpoint.remote: another job ({self._newest()[1].process}) has taken over {self.store.shown}, "
                "so this one stops. Once that job has ended, the same command resumes from where it got to."
            )
        if self.lost:
            raise self.lost

    def release(self) -> None:
        self._beating.close()
        if self.name:
            self._beat(released=True)

    def _beat(self, *, released: bool = False) -> None:
        with suppress(UserError):
            self.check()
            self._write(released)

    def _write(self, released: bool) -> None:
        holder = Holder(lease.describe_process(), self.place, time.time(), released)
        self.store.write(f"{FOLDER}/{self.name}", msgspec.json.encode(holder))

    def _newest(self) -> tuple[str | None, Holder]:
        if (name := max(self.store.names(FOLDER), default=None)) is not None:
            with suppress(msgspec.DecodeError):
                return name, msgspec.json.decode(self.store.read(f"{FOLDER}/{name}"), type=Holder)
        return name, Holder()
