"""Find, verify, set aside and prune a run's checkpoints, both in its folder and on its remote.

To set a checkpoint aside is to rename it, so that it is kept but a plain resume ignores it. `runs/lineage.py` explains
histories and the lineage, and `runs/lease.py` explains leases.
"""

import errno
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from llmtrain.checkpoint.connect import Command, Connection
from llmtrain.checkpoint.folders import Retention, damaged_name, delete, identify, name_of, new_partial, renames
from llmtrain.checkpoint.manifest import Damaged, read_manifest
from llmtrain.checkpoint.remote import Remote
from llmtrain.checkpoint.remote_lease import RemoteConflict
from llmtrain.checkpoint.restore import find_damage, unreadable
from llmtrain.checkpoint.upload import Uploader
from llmtrain.errors import UserError
from llmtrain.runs import format1, superseded
from llmtrain.runs.folder import RunFolder, checkpoint_name, set_aside_checkpoints
from llmtrain.runs.identity import Location
from llmtrain.runs.lineage import CheckpointId, History, Lineage, Progress, Reason, SetAside
from llmtrain.runtime.world import World
from llmtrain.storage.atomic import sync
from llmtrain.storage.remote_files import UnreachableError, without_advice
from llmtrain.storage.retry import retry_disk

log = logging.getLogger(__name__)


class CheckpointManager:
    """Manages the checkpoints of one run.

    All ranks must call each method together, unless its docstring says otherwise. A `history` of None means the current
    history. The manager writes nothing until `recover` is called, so it can also open a live run or another user's run.
    """

    def __init__(self, run: RunFolder, world: World, *, verify_tensors: bool = True) -> None:
        self.run, self.world, self.verify_tensors = run, world, verify_tensors
        self.lineage: Lineage | None = None  # None if the run has not saved yet, or is opened read-only.
        self.remote: Remote | None = None
        self.trained_elsewhere = False  # Whether the remote's run was last trained in another folder.
        self.damaged: dict[Path, str] = {}  # What is wrong with each damaged checkpoint.
        self._damaged_at_remote: list[str] = []
        self._connection: Connection | None = None  # The connection and the uploader exist only on rank 0.
        self._uploader: Uploader | None = None
        self._lock = threading.Lock()

    @property
    def started_lineage(self) -> Lineage:
        """`self.lineage`, for callers that know it is not None."""
        assert self.lineage
        return self.lineage

    def recover(self) -> None:
        """Finish any history switch that a kill interrupted. The caller must hold the folder's lease."""
        self.lineage = self.world.on_rank_zero(self._recover)

    def _recover(self) -> Lineage | None:
        run = self.run
        if (lineage := run.lineage()) is None and run.has_begun():
            states = filter(None, (self._state(checkpoint_name(step)) for step in reversed(run.saved_steps())))
            lineage = format1.rebuild_lineage(run.identity().id, next(states, None), run.read_if_present)
        if lineage is None or not (run.has_begun() or len(lineage.switches) > 1):
            return None
        superseded.restore_files(run, lineage.current.id)
        checkpoints = identify(run.checkpoint_names(), lineage, self._state)
        for name, target in renames(checkpoints, lineage):
            self._rename(run.checkpoints_folder / name, target)
        return lineage

    def _state(self, name: str) -> dict[str, Any] | None:
        """The `state` in a checkpoint's manifest, or None if the manifest is damaged."""
        path = self.run.checkpoints_folder / name
        try:
            return retry_disk(partial(read_manifest, path)).state
        except Damaged:
            return None
        except OSError as error:
            if error.errno == errno.EIO:
                return None
            raise unreadable(path, error) from None

    @contextmanager
    def connected(self, url: str, location: Location, command: Command) -> Iterator[None]:
        """Hold the remote's lease. If the folder is behind the remote, restore its metadata."""

        def connect() -> tuple[Lineage | None, bool]:
            self._connection = connection = Connection(url, self.run, location, command)
            progress = Progress(self.lineage, max(self.run.saved_steps(), default=0)) if self.lineage else None
            try:
                restored = connection.open(progress, may_restore=True)
            except UnreachableError as error:
                if not self.run.checkpoint_names():  # Do not start from scratch: the remote's run may be far ahead.
                    raise
                log.warning("%s Meanwhile, the run resumes from %s.", without_advice(error), self.run.path)
                connection.checkpoints, restored = {}, None
            return self._recover() if restored else self.lineage, connection.trained_elsewhere

        try:
            self.remote = self.world.on_all_ranks(partial(Remote, url))
            self.lineage, self.trained_elsewhere = self.world.on_rank_zero(connect)
            yield
        finally:
            if self._connection:
                self._connection.lease.release()

    def steps(self, history: History | None = None) -> list[int]:
        """The steps of the history's checkpoints, both local and remote. The checkpoints are not verified."""
        return self.world.on_rank_zero(partial(self.known_steps, history))

    def known_steps(self, history: History | None = None) -> list[int]:
        """Like `steps`, but called only on rank 0."""
        run, lineage = self.run, self.lineage
        run.wait_until_present()
        if lineage is None:
            return run.saved_steps()
        checkpoints = [CheckpointId(step, lineage.owner(step).id) for step in run.saved_steps()]
        checkpoints += set_aside_checkpoints(run.checkpoint_names()).values()
        checkpoints += self._connection.checkpoints.values() if self._connection else []
        return sorted({step for step, owner in checkpoints if lineage.owner(step, history).id == owner})

    def newest(self, history: History | None = None) -> Path | None:
        """The newest checkpoint that is complete and undamaged."""
        return next(filter(None, (self.get(step, history) for step in reversed(self.steps(history)))), None)

    def get(self, step: int, history: History | None = None) -> Path | None:
        """The path of a step's checkpoint, verified and, if necessary, downloaded. None if there is no valid copy."""
        world, lineage = self.world, self.lineage
        checkpoint = CheckpointId(step, lineage.owner(step, history).id) if lineage else None
        path = self.run.checkpoints_folder / (
            name_of(checkpoint, lineage) if checkpoint and lineage else checkpoint_name(step)
        )
        if path not in self.damaged and world.on_rank_zero(path.exists):
            if not (damage := find_damage(path, world, tensors=self.verify_tensors)):
                return path
            self.damaged[path] = damage
            if world.is_rank_zero:
                log.warning("%s is damaged: %s.", path, damage)
        name = world.on_rank_zero(lambda: self._name_at_remote(checkpoint))
        return path if self.remote and name and self._download(self.remote, name, path) else None

    def _name_at_remote(self, checkpoint: CheckpointId | None) -> str | None:
        remote_ids = self._connection.checkpoints if self._connection else {}
        return next(
            (name for name in remote_ids if remote_ids[name] == checkpoint and name not in self._damaged_at_remote),
            None,
        )

    def _download(self, remote: Remote, name: str, path: Path) -> bool:
        run, world = self.run, self.world
        if not (files := world.on_rank_zero(lambda: remote.files(name))):
            return False
        log.info("Downloading %s from %s.", name, remote.display_url)
        partial_folder = world.on_rank_zero(lambda: run.write(lambda: new_partial(path.parent)))

        def download_this_ranks_files() -> None:
            for file in files[world.rank :: world.size]:
                remote.download(name, file, partial_folder)
                sync(partial_folder / file)

        world.on_all_ranks(download_this_ranks_files)
        if damage := find_damage(partial_folder, world):
            self._damaged_at_remote.append(name)
            if world.is_rank_zero:
                log.warning("%s at %s is damaged: %s.", name, remote.display_url, damage)
            return False
        world.on_rank_zero(partial(self._set_aside_damaged, path))
        world.on_rank_zero(partial(self._rename, partial_folder, path.name))
        self.damaged.pop(path, None)
        return True

    def set_aside_damaged(self) -> None:
        """Rename the checkpoints that were found to be damaged.

        Call this only after finding a valid checkpoint. If there is none, the user may still be copying the run folder,
        and its checkpoints may only be incomplete.
        """

        def set_aside() -> None:
            for path in self.damaged:
                self._set_aside_damaged(path)
            for name in self._damaged_at_remote:
                assert self._connection
                self._connection.remote.rename(name, damaged_name(name))
                remote_ids = self._connection.checkpoints
                self._connection.checkpoints = {other: remote_ids[other] for other in remote_ids if other != name}

        self.world.on_rank_zero(set_aside)
        self.damaged, self._damaged_at_remote = {}, []

    def _set_aside_damaged(self, path: Path) -> None:
        if path in self.damaged:
            self._rename(path, name := damaged_name(path.name))
            self.run.record("damaged", checkpoint=name, reason=self.damaged[path])
            log.info("The damaged %s is set aside as %s.", path.name, name)

    def _rename(self, path: Path, name: str) -> None:
        self.run.write(lambda: path.rename(path.with_name(name)))

    def switch(self, to: History, reason: Reason) -> SetAside | None:
        """Make `to` the current history. The previous history is set aside, unless `to` simply continues it."""
        old_lineage = self.started_lineage

        def switch() -> tuple[Lineage | None, SetAside | None]:
            run, steps = self.run, self.known_steps()
            last_saved_step = max(steps, default=0)
            last_logged_step = next(run.metric_rows(newest_first=True), {}).get("step", 0)
            continues = reason is Reason.CHANGED and max(last_saved_step, last_logged_step) <= to.fork_step
            set_aside = None if continues else SetAside(reason, tuple(steps))
            with self._lock:
                if set_aside:
                    superseded.archive_files(run, old_lineage.current.id)
                run.write_lineage(old_lineage.switched(to, last_saved_step, set_aside))
                if reason is Reason.RETURNED:
                    run.write(partial(run.pending_config_file.unlink, missing_ok=True))
                if self._uploader:
                    self._uploader.sync(None)
                return self._recover(), set_aside

        self.lineage, set_aside = self.world.on_rank_zero(switch)
        return set_aside

    def write_lineage(self, lineage: Lineage) -> None:
        """Save a lineage that has the same current history. To change the current history, use `switch`."""
        self.world.on_rank_zero(partial(self.run.write_lineage, lineage))
        self.lineage = lineage

    def prune(self, retention: Retention) -> None:
        """Delete old checkpoints and start an upload. Call this only on rank 0, after a save has completed."""
        run, uploader = self.run, self._uploader
        with self._lock:
            for step in retention.to_delete(run.saved_steps()):
                if not (uploader and step in uploader.uploading_steps):
                    run.write(partial(delete, run.checkpoint(step)))
            if uploader:
                uploader.sync(retention)

    @property
    def conflict(self) -> RemoteConflict | None:
        """The error to raise if this job may no longer write to its remote, or else None. Set only on rank 0."""
        return self._uploader.conflict if self._uploader else None

    @contextmanager
    def uploading(self) -> Iterator[None]:
        """Upload in the background.

        Leaving the block waits for the last upload, except after an unexpected exception.
        """
        if self._connection is None:
            yield
            return
        self._uploader = uploader = Uploader(self._connection, self._lock)
        uploader.sync(None)
        try:
            yield
        except UserError as cause:
            try:
                uploader.finish()
            except UserError as error:
                if str(error) != str(cause):
                    log.warning("%s", error)
            raise
        else:
            uploader.finish()
        finally:
            uploader.stop()
