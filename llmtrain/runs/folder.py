"""The files in a run folder. A job may write to them only while it holds the folder's lease (see `lease.py`)."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from llmtrain.config.dump import to_yaml
from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.runs import format1, lease
from llmtrain.runs.identity import FORMAT, IDENTITY_FILE, Identity, new_id
from llmtrain.runs.jsonl import Row, append_row, read_rows
from llmtrain.runs.lineage import CheckpointId, Lineage
from llmtrain.storage.atomic import write_atomically
from llmtrain.storage.redaction import scrub
from llmtrain.storage.retry import retry_disk

CHECKPOINT_NAME = re.compile(r"step-(\d{8,})")
SET_ASIDE_NAME = re.compile(r"step-(\d{8,})\.superseded-(\w+)")
LISTING_FILE = "data-listing.json"
# The files that describe a run's data and tokenizer. They are uploaded to the remote, unlike the held-out text.
INPUT_FILES = re.compile(
    r"data-(listing|tokens|origins|checksums|held-out-locations|failure-\w+)\.json"
    r"|tokenizer(\.model|\.json|\.origin|_config\.json)"
)
# A new run would overwrite these, so it refuses a folder that already has one.
RESERVED_NAMES = ("config.yaml", "metrics.jsonl", "tokenizer.model", "tokenizer.json", "checkpoints")
MISSING_FOLDER_WAIT_S = 60.0  # How long a job waits for its folder to reappear, for example when a mount drops.

T = TypeVar("T")


class RunFolder:
    def __init__(self, path: Path, job: str | None = None) -> None:
        """`job` is a job's id. If it is given, every write first checks that this job still holds the lease."""
        self.path, self.job = path, job
        self.identity_file = path / IDENTITY_FILE
        self.lease_file = path / "lease"
        self.lineage_file = path / "lineage.json"
        self.has_saved_file = path / "has-saved"  # Holds the id of the history that saved last.
        self.config_file = path / "config.yaml"
        # Holds changed settings until the first checkpoint that uses them is saved.
        self.pending_config_file = path / "config.pending.yaml"
        self.log_file = path / "train.log"
        self.metrics_file = path / "metrics.jsonl"
        self.events_file = path / "events.jsonl"
        self.samples_file = path / "samples.jsonl"
        self.checkpoints_folder = path / "checkpoints"
        self.superseded_folder = path / "superseded"
        self._is_gone = False

    @classmethod
    def containing(cls, path: Path) -> "RunFolder":
        """The run that contains `path`, which is a run folder, its `checkpoints/` folder or one checkpoint.

        The path is tried as written before links are resolved, because `checkpoints/` may be a link to another disk.
        """
        path_forms = Path(os.path.abspath(path.expanduser())), path.expanduser().resolve()  # noqa: PTH100
        candidates = (folder for form in path_forms for folder in (form, *form.parents[:2]))
        return cls(next((folder for folder in candidates if cls(folder).identity_file.exists()), path_forms[1]))

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Create the folder if needed, and hold its lease.

        A newly created folder is removed again if a `UserError` occurs before the config is written.
        """
        self.job = self.job or new_id()
        is_new = not self.path.exists()
        self._check_can_be_used()
        with lease.hold(self.lease_file, self.job):
            if not self.identity_file.exists():
                self.write_identity(Identity.new(self.path))
            try:
                yield
            except UserError:
                if is_new and not self.config_file.exists() and self.has_lease():
                    shutil.rmtree(self.path, ignore_errors=True)
                raise

    def _check_can_be_used(self) -> None:
        try:
            if self.identity_file.exists():
                RunFolder(self.path).identity()
            elif existing := [name for name in RESERVED_NAMES if (self.path / name).exists()]:
                raise UserError(
                    f"run.dir: {self.path} is not a run folder, and already holds {existing[0]}. "
                    "Choose a new or empty folder."
                )
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"run.dir: cannot use {self.path}: {error.strerror}. Choose another folder.") from None
        if self.checkpoints_folder.is_symlink() and not self.checkpoints_folder.exists():
            target = self.checkpoints_folder.readlink()
            raise UserError(f"run.dir: {self.checkpoints_folder} is a link to {target}, which is missing. Mount it.")
        logs = self.lease_file, self.log_file, self.events_file, self.metrics_file, self.samples_file
        for path in (self.path, self.checkpoints_folder, self.superseded_folder, *logs):
            if path.exists() and not os.access(path, os.R_OK | os.W_OK):
                raise UserError(
                    f"run.dir: cannot write to {path}: Permission denied. Choose another run.dir; "
                    f"to continue this run there, add train.branch_from={self.path}."
                )

    def has_lease(self) -> bool:
        """Whether this job still holds the lease. Unlike `check_lease`, this never waits, and ignores I/O errors."""
        try:
            with suppress(OSError):
                self._check_holder()
        except lease.LeaseLost:
            return False
        return True

    def check_lease(self) -> None:
        self.retry(self._check_holder)

    def _check_holder(self) -> None:
        if self.job:
            lease.check(self.lease_file, self.job)

    def write(self, action: Callable[[], T]) -> T:
        """Run `action` with retries, checking the lease before each attempt. Call this only on rank 0."""

        def checked() -> T:
            self._check_holder()
            return action()

        return self.retry(checked)

    def retry(self, action: Callable[[], T]) -> T:
        """Retry transient errors, and wait for the folder if it has disappeared."""

        def once_present() -> T:
            self.wait_until_present()
            return action()

        return retry_disk(once_present, fatal=(PermissionError,))

    def wait_until_present(self) -> None:
        deadline = time.monotonic() + MISSING_FOLDER_WAIT_S
        while self.job and not os.path.exists(self.lease_file):  # noqa: PTH110  # `Path.exists` can raise.
            self._is_gone |= time.monotonic() > deadline
            if self._is_gone:
                raise UserError(
                    f"run.dir: {self.path} has been gone for {MISSING_FOLDER_WAIT_S:.0f} s. To resume from the newest "
                    "checkpoint, mount it again or give its new path as run.dir."
                )
            time.sleep(0.1)

    def read_if_present(self, name: str) -> bytes:
        return (self.path / name).read_bytes() if (self.path / name).exists() else b""

    def replace_file(self, path: Path, content: bytes) -> None:
        self.write(partial(write_atomically, path, content))

    def identity(self) -> Identity:
        content = self.retry(self.identity_file.read_bytes) if self.job else self.identity_file.read_bytes()
        try:
            identity = msgspec.json.decode(content, type=Identity)
        except msgspec.DecodeError:
            raise UserError(
                f"run.dir: {self.identity_file} was not written by llmtrain. Choose another folder."
            ) from None
        if identity.format > FORMAT:
            raise UserError(f"run.dir: {self.path} was written by a newer llmtrain. Upgrade to resume it.")
        return format1.migrate_identity(identity, self.path)

    def made_by_this_user(self) -> bool:
        """Whether the current user created or trained the run in this very folder. A copied run is not trusted."""
        with suppress(OSError, UserError):
            place, status = self.identity().place, self.path.stat()
            return status.st_uid == os.getuid() and place is not None and place.inode == status.st_ino
        return False

    def write_identity(self, identity: Identity) -> None:
        self.replace_file(self.identity_file, msgspec.json.encode(identity))

    def lineage(self) -> Lineage | None:
        """The run's lineage (see `lineage.py`), or None if `lineage.json` is missing or damaged."""
        with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.json.decode(self.lineage_file.read_bytes(), type=Lineage)
        return None

    def write_lineage(self, lineage: Lineage) -> None:
        if lineage != self.lineage():
            self.replace_file(self.lineage_file, msgspec.json.encode(lineage))

    def latest_config_file(self) -> Path:
        return self.pending_config_file if self.pending_config_file.exists() else self.config_file

    def write_config(self, config: Config, trained_with: Config | None = None) -> None:
        """Write the settings. `config.yaml` always describes the newest checkpoint.

        `trained_with` has that checkpoint's settings. If `config` differs, `config` goes to `config.pending.yaml`.
        """
        if trained_with and trained_with != config:
            self.replace_file(self.pending_config_file, _config_text(config))
            self.replace_file(self.config_file, _config_text(trained_with))
        else:
            self.replace_file(self.config_file, _config_text(config))
            self.write(partial(self.pending_config_file.unlink, missing_ok=True))

    def mark_saved(self, history: str) -> None:
        """Record that `history` has saved a checkpoint. Any pending settings become the run's `config.yaml`."""
        if self.last_saved_history() != history:
            self.replace_file(self.has_saved_file, history.encode())
        self.write(lambda: self.latest_config_file().replace(self.config_file))

    def last_saved_history(self) -> str | None:
        return self.has_saved_file.read_text().strip() if self.has_saved_file.exists() else None

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints_folder / checkpoint_name(step)

    def checkpoints(self) -> list[Path]:
        """The current history's checkpoints, oldest first."""
        return [self.checkpoint(step) for step in self.saved_steps()]

    def saved_steps(self) -> list[int]:
        return checkpoint_steps(self.checkpoint_names())

    def checkpoint_names(self) -> list[str]:
        """The names of all checkpoint folders, including superseded and damaged ones."""
        with suppress(FileNotFoundError, NotADirectoryError):  # `glob` would hide a permission error.
            return sorted(path.name for path in self.checkpoints_folder.iterdir() if CHECKPOINT_NAME.match(path.name))
        return []

    def free_bytes(self) -> int:
        """The free space on the disk that holds the checkpoints."""
        return shutil.disk_usage(self.checkpoints_folder if self.checkpoints_folder.exists() else self.path).free

    def has_begun(self) -> bool:
        """Whether the run has ever saved a checkpoint, even if that was later damaged or deleted."""
        if self.checkpoint_names() or self.has_saved_file.exists():
            return True
        return not self.lineage_file.exists() and format1.has_saved(self.events())

    def events(self) -> list[Row]:
        return [_scrubbed(event) for event in read_rows(self.events_file)]

    def record(self, event: str, **details: Any) -> None:
        row = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "event": event, **details}
        self.write(partial(append_row, self.events_file, _scrubbed(row)))

    def append_metrics(self, metrics: dict[str, float]) -> None:
        self.write(partial(append_row, self.metrics_file, metrics))

    def metrics(self) -> list[Row]:
        return list(self.metric_rows())

    def metric_rows(self, *, newest_first: bool = False) -> Iterator[Row]:
        return read_rows(self.metrics_file, newest_first)

    def append_sample(self, step: int, text: str) -> None:
        self.write(partial(append_row, self.samples_file, {"step": step, "text": text}))

    def samples(self) -> list[Row]:
        return list(read_rows(self.samples_file))

    def rewind_logs(self, step: int) -> None:
        """Drop the metrics and samples after `step`. Those steps have been set aside or will be trained again."""

        def rewind(path: Path) -> None:
            kept = (row for row in read_rows(path) if row["step"] <= step)
            write_atomically(path, msgspec.json.Encoder().encode_lines(kept))

        self.write(partial(rewind, self.metrics_file))
        if self.samples_file.exists():
            self.write(partial(rewind, self.samples_file))


RUN_FILES = RunFolder(Path())  # Gives the names of a run's files, for code that has no local folder.


def is_run_file(name: str) -> bool:
    """Whether llmtrain itself writes a file or folder of this name in a run folder."""
    names = {path.name for path in vars(RUN_FILES).values() if isinstance(path, Path)}
    return name in (*names, "slurm", "wandb", "data-held-out.json") or INPUT_FILES.fullmatch(name) is not None


def checkpoint_name(step: int, set_aside_from: str | None = None) -> str:
    return f"step-{step:08d}" + (f".superseded-{set_aside_from}" if set_aside_from else "")


def checkpoint_steps(names: Iterable[str]) -> list[int]:
    """The sorted steps of the folders named exactly `step-N`. These are the current history's checkpoints."""
    matches = ((name, int(match[1])) for name in names if (match := CHECKPOINT_NAME.fullmatch(name)))
    return sorted(step for name, step in matches if name == checkpoint_name(step))


def set_aside_checkpoints(names: Iterable[str]) -> dict[str, CheckpointId]:
    """Map each folder name of the form `step-N.superseded-ID` to its step and history."""
    matches = filter(None, map(SET_ASIDE_NAME.fullmatch, names))
    return {match[0]: CheckpointId(int(match[1]), match[2]) for match in matches}


def _scrubbed(event: Row) -> Row:
    return msgspec.json.decode(scrub(msgspec.json.encode(event).decode()), type=Row)


def _config_text(config: Config) -> bytes:
    """The config as YAML, without the settings specific to this run or job, so that `--config` can reuse the file."""
    config = replace(config, run=replace(config.run, dir=None, plugins=None), train=replace(config.train, stop_at=None))
    config = replace(config, checkpoint=replace(config.checkpoint, from_step=None, history=None, remote=None))
    return to_yaml(config).encode()
