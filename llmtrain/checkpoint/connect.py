"""Compare a run folder with its remote, take the remote's lease, and restore from it if it is ahead. On rank 0."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from llmtrain.checkpoint.names import name_of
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
from llmtrain.config.resume import Settings, changes_between
from llmtrain.config.saving import NO_REMOTE
from llmtrain.config.schema import Config
from llmtrain.data.validation.holdout import HELD_OUT_FILE
from llmtrain.errors import UserError
from llmtrain.runs import format1, superseded
from llmtrain.runs.folder import INPUT_FILES, RunFolder, steps_among
from llmtrain.runs.identity import Identity, Place
from llmtrain.runs.jsonl import append_lines
from llmtrain.runs.lineage import CheckpointId, Lineage, Progress
from llmtrain.storage.atomic import write_atomically
from llmtrain.storage.redaction import redacted


@dataclass(frozen=True)
class Command:
    asked: Config
    resolved: Callable[[Settings], Settings]  # From a run's settings to those that this command would resume it with.


class Connection:
    """A stale disk, an empty one or a copied folder may only resume the remote's run as it is.

    Otherwise any old or copied command could rewrite a run that lives on elsewhere.
    """

    def __init__(self, url: str, run: RunFolder, place: Place, command: Command) -> None:
        if Path(url).resolve() == run.path.resolve():
            raise UserError("checkpoint.remote is the run's own folder. Give a place on another disk, or a URL.")
        assert run.job
        self.run, self.place, self.command = run, place, command
        self.lease = RemoteLease(url, run.job, place.id)
        self.remote = Remote(url, self._fence)
        self.is_guest = False  # The remote's run was last trained in another folder.
        self.is_open = False
        self.checkpoints: dict[str, CheckpointId] = {}  # Those at the remote, by their names there.

    def _fence(self) -> None:
        self.run.check_lease()
        self.lease.check()

    def open(self, here: Progress | None, *, may_restore: bool) -> Lineage | None:
        """Return the remote's lineage if the folder was restored from it. `here` is None before a run has begun."""
        remote, known = self.remote, self.remote.identity()
        was_last = self.lease.wait_until_free()
        there = self._progress(known, here) if known else None
        behind = there is not None and self._is_behind(here, there)
        if behind and not may_restore:
            raise RemoteConflict(
                f"checkpoint.remote: {remote.shown} is further along than {self.run.path}, so this job stops. "
                "The same command resumes from the remote."
            )
        if known and there and (behind or not known.place or known.place.id != self.place.id):
            self.is_guest = True
            self._refuse_changes(there.lineage, known, None if behind else here)
        self.lease.acquire()
        if there and not was_last:
            self._merge_logs()
        if known and there and behind:
            self._restore(known, there.lineage)
        self.is_open = True
        return there.lineage if there and behind else None

    def _progress(self, known: Identity, here: Progress | None) -> Progress | None:
        """None if the remote has nothing to lose."""
        lineage = self.remote.lineage(known)
        self.checkpoints = self.remote.checkpoints(lineage)
        if self.checkpoints:
            steps = steps_among(name_of(each, lineage) for each in self.checkpoints.values())
            return Progress(lineage, max(steps, default=0))
        if here is None and self.remote.has_saved():
            raise UserError(
                f"checkpoint.remote: {self.remote.shown} has held checkpoints of a run, and they are gone. "
                "Restore one, or give another place to start again."
            )
        return None

    def _is_behind(self, here: Progress | None, there: Progress) -> bool:
        run, shown = self.run, self.remote.shown
        if here is None:
            return True
        if here.lineage.root.id != there.lineage.root.id:
            raise RemoteConflict(f"checkpoint.remote: {shown} holds another run than {run.path}. Choose another.")
        if here.descends_from(there):
            return False
        if there.descends_from(here):
            return True
        raise RemoteConflict(
            f"checkpoint.remote: the run has forked. {run.path} is at step {here.step} of history "
            f"{here.lineage.current.id}, {shown} is at step {there.step} of history {there.lineage.current.id}, and "
            f"neither continues the other. To keep training this folder, give another checkpoint.remote, or "
            f"{NO_REMOTE}. To resume the remote's run instead, rename this folder and run `llmtrain train "
            f"{shlex.join([f'run.dir={run.path}', f'checkpoint.remote={shown}'])}`."
        )

    def _refuse_changes(self, lineage: Lineage, known: Identity, ahead: Progress | None) -> None:
        """`ahead` is the folder, unless it is about to be restored."""
        asked, current, last = self.command.asked.checkpoint, lineage.current, lineage.last_request
        holds = f"checkpoint.remote: {self.remote.shown} holds a run"
        elsewhere = f"give another checkpoint.remote, or {NO_REMOTE}"
        try:
            settings = self.command.resolved(current.settings) if current.settings else {}
        except UserError:
            raise RemoteConflict(f"{holds} with other fixed settings. For a new run, {elsewhere}.") from None
        if asked.history == current.id or (asked.history in lineage.histories and asked.history != last.history):
            return
        changes = changes_between(current.settings, settings)
        changes = changes or changes_between(current.settings, ahead.lineage.current.settings if ahead else {})
        data = SettingChange("data.train", redacted(current.settings.get("data.train")), settings.get("data.train"))
        if known.name not in (None, self.run.path.resolve().name) and data.old != data.new:
            changes = changes or [data]  # Under the same name, the corpus has more likely been moved.
        if asked.from_step not in (None, last.from_step):
            changes.append(SettingChange("checkpoint.from_step", None, asked.from_step))
        if changes:
            raise RemoteConflict(
                f"{holds}, and this command would change it ({'; '.join(map(str, changes))}). Only the folder that "
                f"last trained a run may do that unasked. To resume it, leave those settings out. For an experiment, "
                f"{elsewhere}. To change the run itself, add checkpoint.history={current.id}."
            )

    def _merge_logs(self) -> None:
        """Add what other machines have logged."""
        for name in LOGS:
            path, own = self.run.path / name, set(self.run.read_if_present(name).splitlines())
            if new := [line for line in self.remote.store.read(name).splitlines() if line not in own]:
                self.run.write(partial(append_lines, path, b"".join(line + b"\n" for line in new)))

    def _restore(self, known: Identity, lineage: Lineage) -> None:
        """The current history's files arrive as if set aside, so the lineage makes them the run's in one step."""
        run, store, current = self.run, self.remote.store, lineage.current.id
        # All is read first, so that an outage leaves the folder as it was.
        files = {name: store.read(name) for name in filter(INPUT_FILES.fullmatch, store.names())}
        for history in {current, *store.names(SUPERSEDED)} & lineage.histories.keys():
            for name in superseded.FILES:
                # The remote may have been cut off while it was bringing this history back.
                sources = [f"{SUPERSEDED}/{history}/{name}", *[name] * (history == current)]
                files[sources[0]] = without_credentials(name, next(filter(None, map(store.read, sources)), b""))
        has_saved = store.read(HAS_SAVED).strip() or lineage.root.id.encode()
        if pending := store.read(PENDING_CONFIG):
            files[PENDING_CONFIG] = without_credentials(PENDING_CONFIG, pending)
        held_out = store.read(HELD_OUT_FILE)  # Only format 1 has it there.

        run.write_identity(replace(format1.migrate_identity(known, run.path), place=run.identity().place))
        run.write(partial(run.pending_config_file.unlink, missing_ok=True))
        for name, content in files.items():
            run.write(partial((run.path / name).parent.mkdir, parents=True, exist_ok=True))
            run.replace_file(run.path / name, content)
        if held_out:
            run.write(partial(write_atomically, run.path / HELD_OUT_FILE, held_out, private=True))
        run.write_lineage(lineage)
        run.replace_file(run.has_saved_file, has_saved)
