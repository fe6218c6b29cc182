"""Keep the remote up to date from a thread on rank 0. Training never waits for an upload."""

import logging
import threading
from contextlib import suppress
from pathlib import Path

from llmtrain.checkpoint.connect import Connection
from llmtrain.checkpoint.folders import Retention, renames
from llmtrain.checkpoint.manifest import NAME as MANIFEST
from llmtrain.checkpoint.remote import HAS_SAVED, PENDING_CONFIG, SUPERSEDED, metadata_files, without_credentials
from llmtrain.checkpoint.remote_lease import RemoteConflict
from llmtrain.errors import UserError
from llmtrain.runs import format1
from llmtrain.runs.folder import checkpoint_name, checkpoint_steps, set_aside_checkpoints
from llmtrain.runs.lineage import CheckpointId, Lineage, Progress
from llmtrain.storage.remote_files import without_advice

log = logging.getLogger(__name__)

RETRY_INTERVAL_S = 60.0


class Uploader:
    """Uploads a run's metadata and checkpoints in the background.

    Each sync uploads the newest checkpoint of the current history (see `runs/lineage.py`), and those in
    `Retention.protected`. On a slow connection, intermediate checkpoints are therefore skipped.
    """

    def __init__(self, connection: Connection, lock: threading.Lock) -> None:
        """Any code that deletes or renames local checkpoints, or changes the lineage, must hold `lock`."""
        self.connection, self.remote, self.run, self._lock = connection, connection.remote, connection.run, lock
        self.uploading_steps: list[int] = []  # These checkpoints must not be pruned yet.
        self._conflict: RemoteConflict | None = None
        self._retention: Retention | None = None
        self._sent_files: dict[Path, tuple[int, int, int]] = {}  # Each file's inode, size and modification time.
        self._sent: set[CheckpointId] = set()
        self._synced_lineage: Lineage | None = None  # The lineage when the remote's checkpoints were last renamed.
        self._wake, self._stopping = threading.Event(), False
        # A daemon thread, so that a hung server cannot block the exit after a crash.
        self._thread = threading.Thread(target=self._work, name="upload", daemon=True)
        self._thread.start()

    @property
    def conflict(self) -> RemoteConflict | None:
        return self._conflict or self.connection.lease.lost

    def sync(self, retention: Retention | None) -> None:
        """Start a sync, which prunes the remote if `retention` is given. Call this with the lock held."""
        self._retention = retention
        self._wake.set()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def finish(self) -> None:
        """Stop the thread, and upload whatever the remote still lacks."""
        self.stop()
        self._thread.join()
        if self.conflict:
            raise self.conflict
        try:
            self._sync_once()
        except RemoteConflict:
            raise
        except (UserError, OSError) as error:
            raise UserError(f"{error} The run is saved in {self.run.path}, but not in its remote.") from None

    def _work(self) -> None:
        failed = False
        while True:
            self._wake.wait(RETRY_INTERVAL_S if failed else None)
            self._wake.clear()
            if self._stopping:
                return
            switches = self._switch_count()
            try:
                self._sync_once()
                failed = False
            except RemoteConflict as conflict:
                self._conflict = conflict
                return
            except (UserError, OSError) as error:
                # Do not warn if the history changed: a rollback can rename a checkpoint during its upload.
                if not failed and switches == self._switch_count():
                    log.warning("%s Training continues, and the upload will be retried.", without_advice(error))
                failed = True

    def _switch_count(self) -> int:
        with suppress(OSError):
            return len(lineage.switches) if (lineage := self.run.lineage()) else 0
        return 0

    def _sync_once(self) -> None:
        run, connection = self.run, self.connection
        run.wait_until_present()  # A folder that has disappeared would look empty.
        with self._lock:
            retention, lineage, steps = self._retention, run.lineage(), run.saved_steps()
            steps_to_upload = {retention.newest, *retention.protected} if retention else steps[-1:]
            self.uploading_steps = sorted(set(steps).intersection(steps_to_upload), reverse=True)
            changed = self._changed_files()
        assert lineage
        try:
            if not connection.is_open:
                connection.open(Progress(lineage, max(steps, default=0)), may_restore=False)
                self._wake.set()  # Sync again, to upload the logs that `open` has merged.
            self._send_files(changed, lineage)  # The metadata goes first, so that it is never older than a checkpoint.
            self._rename_checkpoints(lineage)
            for step in self.uploading_steps:
                if self._send_checkpoint(checkpoint_name(step), CheckpointId(step, lineage.owner(step).id), lineage):
                    run.record("upload", step=step)
        finally:
            self.uploading_steps = []
        if retention:
            self._prune(retention)
        for name, checkpoint in set_aside_checkpoints(reversed(run.checkpoint_names())).items():
            is_new = checkpoint.history in lineage.histories and name not in connection.checkpoints
            if is_new and (self._stopping or not self._wake.is_set()):  # A new checkpoint takes priority.
                self._send_checkpoint(name, checkpoint, lineage)

    def _changed_files(self) -> dict[Path, tuple[tuple[int, int, int], bytes]]:
        changed = {}
        for path in metadata_files(self.run):
            with suppress(FileNotFoundError):  # A save may rename the pending config at any moment.
                status = path.stat()
                if (version := (status.st_ino, status.st_size, status.st_mtime_ns)) != self._sent_files.get(path):
                    changed[path] = version, path.read_bytes()
        return changed

    def _send_files(self, changed: dict[Path, tuple[tuple[int, int, int], bytes]], lineage: Lineage) -> None:
        run, store = self.run, self.remote.store
        for path, (version, content) in changed.items():
            store.write(path.relative_to(run.path).as_posix(), without_credentials(path.name, content))
            self._sent_files[path] = version
        names = store.names()
        for name in format1.obsolete_at_remote(names):
            store.remove(name)
        if PENDING_CONFIG in names and not run.pending_config_file.exists():
            store.remove(PENDING_CONFIG)
        if lineage != self._synced_lineage:
            store.remove_folder(f"{SUPERSEDED}/{lineage.current.id}")

    def _rename_checkpoints(self, lineage: Lineage) -> None:
        if lineage != self._synced_lineage:
            for name, target in renames(self.remote.checkpoints(lineage), lineage):
                self.remote.rename(name, target)
            self.connection.checkpoints, self._synced_lineage = self.remote.checkpoints(lineage), lineage

    def _send_checkpoint(self, name: str, checkpoint: CheckpointId, lineage: Lineage) -> bool:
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
        remote_ids = self.connection.checkpoints
        if checkpoint_name(retention.newest) not in remote_ids:
            return
        to_delete = set(map(checkpoint_name, retention.to_delete(checkpoint_steps(remote_ids))))
        self.connection.checkpoints = {
            name: checkpoint for name, checkpoint in remote_ids.items() if name not in to_delete
        }
        for step in checkpoint_steps(self.remote.folders()):  # This includes incomplete uploads.
            if step < retention.newest and checkpoint_name(step) not in self.connection.checkpoints:
                self.remote.delete(checkpoint_name(step))
