"""A lease (a lock kept alive by a heartbeat) that lets one job at a time write to a remote.

Object stores have no locks, so each job writes a separate file, `leases/NUMBER-JOB`, numbered one higher than the
previous file. The job with the highest number holds the lease. A job that has lost the lease can rewrite only its own
file, which no longer has the highest number.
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
    """This job must not write to the remote."""


class Holder(msgspec.Struct, frozen=True):
    """The content of a lease file."""

    process: str = "another job"
    place: str = ""  # The `Location.id` of the job's run folder.
    time: float = 0.0
    released: bool = True


class RemoteLease:
    def __init__(self, url: str, job: str, location_id: str) -> None:
        self.store, self.job, self.location_id = Store(url), job, location_id
        self.name: str | None = None  # The name of this job's lease file, once it has one.
        self.lost: RemoteConflict | None = None
        self._previous: str | None = None
        self._heartbeat = ExitStack()

    def wait_until_free(self) -> bool:
        """Raise if a live job holds the lease. Return whether this run folder held it last. This writes nothing."""

        def live_holder() -> Holder | None:
            self._previous, holder = self._newest()
            return None if holder.released else holder

        self._previous, holder = self._newest()
        same_folder = holder.place == self.location_id
        # A holder that used this folder on this host must be dead, since this job now has the folder's lease. A holder
        # on another host may still be running, on a clone of the disk.
        holder_has_ended = holder.released or (same_folder and holder.process.partition(" ")[0] == socket.gethostname())
        recent = time.time() - holder.time < lease.CLOCK_SKEW_SECONDS
        if not holder_has_ended and recent and lease.has_heartbeat(live_holder):
            raise RemoteConflict(
                f"checkpoint.remote: {self.store.display_url} is in use by a live job ({holder.process}). "
                "Stop that job first, or give another checkpoint.remote."
            )
        return same_folder

    def acquire(self) -> None:
        """Take the lease, after `wait_until_free`. Raise if another job has taken it in the meantime."""
        number = int(self._previous.partition("-")[0]) + 1 if self._previous else 1
        self.name = f"{number:08d}-{self.job}"
        if self._newest()[0] in (self._previous, self.name):
            self._write(released=False)
        self.check()
        for name in self.store.names(FOLDER):
            if name < self.name:
                self.store.remove(f"{FOLDER}/{name}")
        self._heartbeat.enter_context(lease.heartbeat(self._beat))

    def check(self) -> None:
        """Raise `RemoteConflict` if another job has taken over. Call this before each write."""
        assert self.name
        if not self.lost and max(self.store.names(FOLDER), default=self.name) != self.name:
            self.lost = RemoteConflict(
                f"checkpoint.remote: another job ({self._newest()[1].process}) has taken over "
                f"{self.store.display_url}, so this one stops. When that job has ended, "
                "rerun the command to resume from its last checkpoint."
            )
        if self.lost:
            raise self.lost

    def release(self) -> None:
        self._heartbeat.close()
        if self.name:
            self._beat(released=True)

    def _beat(self, *, released: bool = False) -> None:
        with suppress(UserError):
            self.check()
            self._write(released)

    def _write(self, released: bool) -> None:
        holder = Holder(lease.describe_process(), self.location_id, time.time(), released)
        self.store.write(f"{FOLDER}/{self.name}", msgspec.json.encode(holder))

    def _newest(self) -> tuple[str | None, Holder]:
        if (name := max(self.store.names(FOLDER), default=None)) is not None:
            with suppress(msgspec.DecodeError):
                return name, msgspec.json.decode(self.store.read(f"{FOLDER}/{name}"), type=Holder)
        return name, Holder()
