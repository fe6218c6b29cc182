"""Connect a run folder to its remote, the copy of the run at `checkpoint.remote`.

Connecting compares the two copies, takes the remote's lease (the right to write to it), and restores the folder if the
remote is ahead. `runs/lineage.py` explains histories and the lineage.
"""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from llmtrain.checkpoint.folders import name_of
from llmtrain.checkpoint.remote import (
    HAS_SAVED,
    LOGS,
    PENDING_CONFIG,
    SUPERSEDED,
    Remote,
    without_credentials,
)
from llmtrain.checkpoint.remote_lease import RemoteConflict, RemoteLease
from llmtrain.config.changes import SettingChange
from llmtrain.config.resume import Settings, changes_between, missing_plugins
from llmtrain.config.saving import NO_REMOTE
from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.runs import format1, superseded
from llmtrain.runs.folder import INPUT_FILES, RunFolder, checkpoint_steps
from llmtrain.runs.identity import Identity, Location
from llmtrain.runs.jsonl import append_lines
from llmtrain.runs.lineage import CheckpointId, Lineage, Progress
from llmtrain.storage.redaction import redacted


@dataclass(frozen=True)
class Command:
    """The settings that the user's command gives."""

    config: Config
    # Maps a run's saved settings to those that this command would resume it with.
    resolve_settings: Callable[[Settings], Settings]


class Connection:
    """Rank 0's connection to the remote.

    A job whose folder is out of date, empty or a copy may resume the remote's run only with unchanged settings.
    Otherwise an old or copied command could rewrite a run that is being trained elsewhere.
    """

    def __init__(self, url: str, run: RunFolder, location: Location, command: Command) -> None:
        if Path(url).resolve() == run.path.resolve():
            raise UserError("checkpoint.remote is the run's own folder. Give a folder on another disk, or a URL.")
        assert run.job
        self.run, self.location, self.command = run, location, command
        self.lease = RemoteLease(url, run.job, location.id)
        self.remote = Remote(url, self._check_leases)
        self.trained_elsewhere = False  # Whether the remote's run was last trained in another folder.
        self.is_open = False
        self.checkpoints: dict[str, CheckpointId] = {}  # The remote's checkpoints, by folder name.

    def _check_leases(self) -> None:
        self.run.check_lease()
        self.lease.check()

    def open(self, local: Progress | None, *, may_restore: bool) -> Lineage | None:
        """Take the remote's lease. If the folder is behind the remote, restore it and return the remote's lineage.

        `local` is the folder's progress, or None for a new or empty folder.
        """
        identity = self.remote.identity()
        held_lease_last = self.lease.wait_until_free()
        remote_progress = self._progress(identity, local) if identity else None
        behind = remote_progress is not None and self._is_behind(local, remote_progress)
        if behind and not may_restore:
            raise RemoteConflict(
                f"checkpoint.remote: {self.remote.display_url} is further along than {self.run.path}, "
                "so this job stops. "
                "Rerun the command to resume from the remote."
            )
        if identity and remote_progress and (behind or not identity.place or identity.place.id != self.location.id):
            self.trained_elsewhere = True
            self._refuse_changes(remote_progress.lineage, identity, None if behind else local)
        self.lease.acquire()
        if remote_progress and not held_lease_last:
            self._merge_logs()
        if identity and remote_progress and behind:
            self._restore(identity, remote_progress.lineage)
        self.is_open = True
        return remote_progress.lineage if remote_progress and behind else None

    def _progress(self, identity: Identity, local: Progress | None) -> Progress | None:
        """The remote's progress, or None if it has no checkpoints."""
        lineage = self.remote.lineage(identity)
        self.checkpoints = self.remote.checkpoints(lineage)
        if self.checkpoints:
            steps = checkpoint_steps(name_of(checkpoint, lineage) for checkpoint in self.checkpoints.values())
            return Progress(lineage, max(steps, default=0))
        if local is None and self.remote.has_saved():
            raise UserError(
                f"checkpoint.remote: {self.remote.display_url} once held a run's checkpoints, but they are gone. "
                "Restore one, or give another checkpoint.remote to start again."
            )
        return None

    def _is_behind(self, local: Progress | None, remote: Progress) -> bool:
        """Whether the folder is behind the remote. Raise if they hold different runs, or if the run has forked."""
        run, url = self.run, self.remote.display_url
        if local is None:
            return True
        if local.lineage.root.id != remote.lineage.root.id:
            raise RemoteConflict(f"checkpoint.remote: {url} holds another run than {run.path}. Choose another remote.")
        if local.descends_from(remote):
            return False
        if remote.descends_from(local):
            return True
        raise RemoteConflict(
            f"checkpoint.remote: the run has forked. {run.path} is at step {local.step} of history "
            f"{local.lineage.current.id}, {url} is at step {remote.step} of history {remote.lineage.current.id}, and "
            f"neither continues the other. To keep training this folder, give another checkpoint.remote, or "
            f"{NO_REMOTE}. To resume the remote's run instead, rename this folder and run `llmtrain train "
            f"{shlex.join([f'run.dir={run.path}', f'checkpoint.remote={url}'])}`."
        )

    def _refuse_changes(self, lineage: Lineage, identity: Identity, local: Progress | None) -> None:
        """Raise if the command would change the remote's run without naming a history in `checkpoint.history`.

        `local` is the folder's progress, or None if the folder is about to be restored from the remote.
        """
        requested, current, last_request = self.command.config.checkpoint, lineage.current, lineage.last_request
        prefix = f"checkpoint.remote: {self.remote.display_url} holds a run"
        advice = f"give another checkpoint.remote, or {NO_REMOTE}"
        if problems := missing_plugins(self.command.config, current.settings):
            raise RemoteConflict(" ".join(problems))
        try:
            settings = self.command.resolve_settings(current.settings) if current.settings else {}
        except UserError:
            raise RemoteConflict(f"{prefix} with other fixed settings. For a new run, {advice}.") from None
        if requested.history == current.id or (
            requested.history in lineage.histories and requested.history != last_request.history
        ):
            return
        changes = changes_between(current.settings, settings)
        changes = changes or changes_between(current.settings, local.lineage.current.settings if local else {})
        data_change = SettingChange(
            "data.train", redacted(current.settings.get("data.train")), settings.get("data.train")
        )
        # A new data path counts as a change only if this folder's name differs from that of the folder that last
        # uploaded the run. With the same name, the corpus has probably just moved.
        if identity.name not in (None, self.run.path.resolve().name) and data_change.old != data_change.new:
            changes = changes or [data_change]
        if requested.from_step not in (None, last_request.from_step):
            changes.append(SettingChange("checkpoint.from_step", None, requested.from_step))
        if changes:
            raise RemoteConflict(
                f"{prefix}, and this command would change it ({'; '.join(map(str, changes))}). Only the folder that "
                f"last trained a run can change it. To resume it, leave those settings out. For an experiment, "
                f"{advice}. To change the run itself, add checkpoint.history={current.id}."
            )

    def _merge_logs(self) -> None:
        """Append the lines that other machines have logged."""
        for name in LOGS:
            path, local_lines = self.run.path / name, set(self.run.read_if_present(name).splitlines())
            if new_lines := [line for line in self.remote.store.read(name).splitlines() if line not in local_lines]:
                self.run.write(partial(append_lines, path, b"".join(line + b"\n" for line in new_lines)))

    def _restore(self, identity: Identity, lineage: Lineage) -> None:
        """Download the run's metadata, which is everything except the checkpoints and the logs.

        The files of every history, including the current one, are first written to `superseded/`. Writing the lineage
        then switches the folder to the current history atomically.
        """
        run, store, current = self.run, self.remote.store, lineage.current.id
        # Read everything before writing, so that an outage leaves the folder unchanged.
        files = {name: store.read(name) for name in filter(INPUT_FILES.fullmatch, store.names())}
        for history in {current, *store.names(SUPERSEDED)} & lineage.histories.keys():
            for name in superseded.FILES:
                # The current history's files are normally at the top level. They are still in `superseded/` if an
                # upload was interrupted while the run was returning to this history, so look there first.
                sources = [f"{SUPERSEDED}/{history}/{name}", *[name] * (history == current)]
                files[sources[0]] = without_credentials(name, next(filter(None, map(store.read, sources)), b""))
        has_saved = store.read(HAS_SAVED).strip() or lineage.root.id.encode()
        if pending := store.read(PENDING_CONFIG):
            files[PENDING_CONFIG] = without_credentials(PENDING_CONFIG, pending)
        held_out = store.read(format1.HELD_OUT_TEXT)

        run.write_identity(replace(format1.migrate_identity(identity, run.path), place=run.identity().place))
        run.write(partial(run.pending_config_file.unlink, missing_ok=True))
        for name, content in files.items():
            run.write(partial((run.path / name).parent.mkdir, parents=True, exist_ok=True))
            run.replace_file(run.path / name, content)
        run.write(partial(format1.restore_held_out_text, held_out, run.path))
        run.write_lineage(lineage)
        run.replace_file(run.has_saved_file, has_saved)
