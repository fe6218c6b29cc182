"""Keep the remote up to date, on a thread of rank 0. Training never waits for it."""

import logging
import threading
from contextlib import suppress
from pathlib import Path

from llmtrain.checkpoint.connect import Connection
from llmtrain.checkpoint.manifest import NAME as MANIFEST
from llmtrain.checkpoint.names import renames
from llmtrain.checkpoint.remote import HAS_SAVED, PENDING_CONFIG, SUPERSEDED, small_files, without_credentials
from llmtrain.checkpoint.remote_lease import RemoteConflict
from llmtrain.checkpoint.retention import Retention
from llmtrain.data.validation.holdout import HELD_OUT_FILE, LOCATIONS_FILE
from llmtrain.errors import UserError
from llmtrain.runs.folder import checkpoint_name, set_aside_among, steps_among
from llmtrain.runs.lineage import CheckpointId, Lineage, Progress

log = logging.getLogger(__name__)

SECONDS_BETWEEN_TRIES = 60.0


class Uploader:
    """Each round sends the newest checkpoint and the spared ones, so a slow link skips those in between."""

    def __init__(self, connection: Connection, lock: threading.Lock) -> None:
        """Whoever deletes or renames the folder's checkpoints, or changes its lineage, holds `lock`."""
        self.connection, self.remote, self.run, self._lock = connection, connection.remote, connection.run, lock
        self.sending: list[int] = []  # Steps that must not be pruned.
        self._conflict: RemoteConflict | None = None
        self._retention: Retention | None = None
        self._sent_files: dict[Path, tuple[int, int, int]] = {}  # Each one's inode, size and time.
        self._sent: set[CheckpointId] = set()
        self._mirrored: Lineage | None = None  # What the names of the remote's checkpoints follow.
        self._wake, self._ending = threading.Event(), False
        # A daemon, so that a server that does not answer cannot hold up a crash.
        self._thread = threading.Thread(target=self._work, name="upload", daemon=True)
        self._thread.start()

    @property
    def conflict(self) -> RemoteConflict | None:
        return self._conflict or self.connection.lease.lost

    def follow(self, retention: Retention | None) -> None:
        """With the lock held. Without a retention, nothing is pruned."""
        self._retention = retention
        self._wake.set()

    def stop(self) -> None:
        self._ending = True
        self._wake.set()

    def finish(self) -> None:
        """Wait until the remote has everything."""
        self.stop()
        self._thread.join()
        if self.conflict:
            raise self.conflict
        try:
            self._round()
        except RemoteConflict:
            raise
        except (UserError, OSError) as error:
            raise UserError(f"{error} The run is saved in {self.run.path}, but not in its remote.") from None

    def _work(self) -> None:
        failed = False
        while True:
            self._wake.wait(SECONDS_BETWEEN_TRIES if failed else None)
            self._wake.clear()
            if self._ending:
                return
            switches = self._switches()
            try:
                self._round()
                failed = False
            except RemoteConflict as conflict:
                self._conflict = conflict
                return
            except (UserError, OSError) as error:
                if not failed and switches == self._switches():  # A rollback renames what is being sent.
                    reason = str(error).removesuffix(" Run again when it is back.")
                    log.warning("%s Training continues, and the upload will be retried.", reason)
                failed = True

    def _switches(self) -> int:
        with suppress(OSError):
            return len(lineage.switches) if (lineage := self.run.lineage()) else 0
        return 0

    def _round(self) -> None:
        run, connection = self.run, self.connection
        run.wait_until_present()  # A folder that has vanished would look empty.
        with self._lock:
            retention, lineage, steps = self._retention, run.lineage(), run.saved_steps()
            wanted = {retention.newest, *retention.spared} if retention else steps[-1:]
            self.sending = sorted(set(steps).intersection(wanted), reverse=True)
            changed = self._changed_files()
        assert lineage
        try:
            if not connection.is_open:
                connection.open(Progress(lineage, max(steps, default=0)), may_restore=False)
                self._wake.set()  # For the logs that it has merged.
            self._send_files(changed, lineage)  # First, so that they are never behind a checkpoint.
            self._rename(lineage)
            for step in self.sending:
                if self._send(checkpoint_name(step), CheckpointId(step, lineage.owner(step).id), lineage):
                    run.record("upload", step=step)
        finally:
            self.sending = []
        if retention:
            self._prune(retention)
        for name, checkpoint in set_aside_among(reversed(run.checkpoint_names())).items():
            is_new = checkpoint.history in lineage.histories and name not in connection.checkpoints
            if is_new and (self._ending or not self._wake.is_set()):  # A newer checkpoint goes first.
                self._send(name, checkpoint, lineage)

    def _changed_files(self) -> dict[Path, tuple[tuple[int, int, int], bytes]]:
        versions = {path: path.stat() for path in small_files(self.run)}
        return {
            path: (version, path.read_bytes())
            for path, status in versions.items()
            if (version := (status.st_ino, status.st_size, status.st_mtime_ns)) != self._sent_files.get(path)
        }

    def _send_files(self, changed: dict[Path, tuple[tuple[int, int, int], bytes]], lineage: Lineage) -> None:
        run, store = self.run, self.remote.store
        for path, (version, content) in changed.items():
            store.write(path.relative_to(run.path).as_posix(), without_credentials(path.name, content))
            self._sent_files[path] = version
        names = store.names()
        if LOCATIONS_FILE in names and HELD_OUT_FILE in names:  # Format 1 uploaded the text.
            store.remove(HELD_OUT_FILE)
        if PENDING_CONFIG in names and not run.pending_config_file.exists():
            store.remove(PENDING_CONFIG)
        if lineage != self._mirrored:
            store.remove_folder(f"{SUPERSEDED}/{lineage.current.id}")

    def _rename(self, lineage: Lineage) -> None:
        if lineage != self._mirrored:
            for name, target in renames(self.remote.checkpoints(lineage), lineage):
                self.remote.rename(name, target)
            self.connection.checkpoints, self._mirrored = self.remote.checkpoints(lineage), lineage

    def _send(self, name: str, checkpoint: CheckpointId, lineage: Lineage) -> bool:
        path = self.run.checkpoints_folder / name
        with self._lock:
            if checkpoint in self._sent or self.run.lineage() != lineage or not (path / MANIFEST).exists():
                return False
        if (sent := self.remote.upload(path)) and name == checkpoint_name(checkpoint.step):
            self.remote.store.write(HAS_SAVED, checkpoint.history.encode())
        self._sent.add(checkpoint)
        self.connection.checkpoints = self.connection.checkpoints | {name: checkpoint}
        return sent

    def _prune(self, retention: Retention) -> None:
        there = self.connection.checkpoints
        if checkpoint_name(retention.newest) not in there:
            return
        surplus = set(map(checkpoint_name, retention.surplus(steps_among(there))))
        self.connection.checkpoints = {name: each for name, each in there.items() if name not in surplus}
        for step in steps_among(self.remote.folders()):  # With those whose upload was cut short.
            if step < retention.newest and checkpoint_name(step) not in self.connection.checkpoints:
                self.remote.delete(checkpoint_name(step))
