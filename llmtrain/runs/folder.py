"""The files of a run folder."""

import logging
import re
import shutil
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from llmtrain.config.schema import Config
from llmtrain.config.text import to_yaml
from llmtrain.errors import UserError
from llmtrain.runs.lease import lease
from llmtrain.runs.naming import source_digest
from llmtrain.runtime.files import write_atomically

log = logging.getLogger(__name__)

FORMAT = 1
CHECKPOINT_NAME = re.compile(r"step-(\d{8,})")
OVERWRITTEN = ("config.yaml", "metrics.jsonl", "tokenizer.model", "tokenizer.json", "checkpoints")

_appending = threading.Lock()  # Saves and uploads record their events from threads of their own.


class Identity(msgspec.Struct):
    """`run.json`, which marks a folder as a run's."""

    format: int
    id: str  # Also the wandb run's.
    source: str  # A digest of the code that last ran here.
    remote: str | None = None  # Where the run is copied to, without credentials.
    name: str | None = None  # Of the folder, when it was last copied there.


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity_file = path / "run.json"
        self.config_file = path / "config.yaml"
        self.log_file = path / "train.log"
        self.metrics_file = path / "metrics.jsonl"
        self.events_file = path / "events.jsonl"
        self.samples_file = path / "samples.jsonl"
        self.journal_file = path / "journal.json"
        self.checkpoints_folder = path / "checkpoints"

    @classmethod
    def around(cls, path: Path) -> "RunFolder":
        """The run that `path` names: by its folder, its folder of checkpoints, or one of them."""
        path = path.expanduser().resolve()
        return cls(next((each for each in (path, *path.parents[:2]) if cls(each).identity_file.exists()), path))

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Make the folder if it is new, and keep other jobs out of it. A run that never began leaves nothing."""
        new = not self.path.exists()
        if not self.identity_file.exists() and (theirs := [n for n in OVERWRITTEN if (self.path / n).exists()]):
            raise UserError(f"run.dir: {self.path} is not a run folder, and a run would overwrite its {theirs[0]}.")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / "lease").touch()
        except OSError as error:
            raise UserError(f"run.dir: cannot write to {self.path}: {error.strerror}. Choose another.") from None
        with lease(self.path / "lease"):
            self._sign()
            try:
                yield
            except UserError:
                if new and not self.config_file.exists():
                    shutil.rmtree(self.path, ignore_errors=True)
                raise

    def identity(self) -> Identity:
        try:
            return msgspec.json.decode(self.identity_file.read_bytes(), type=Identity)
        except msgspec.DecodeError:
            raise UserError(f"run.dir: {self.identity_file} is not llmtrain's. Choose another folder.") from None

    def _sign(self) -> None:
        source = source_digest()
        known = self.identity() if self.identity_file.exists() else Identity(FORMAT, uuid.uuid4().hex[:12], source)
        if known.format > FORMAT:
            raise UserError(f"run.dir: {self.path} was written by a newer llmtrain. Upgrade to go on with it.")
        if known.source != source:
            log.info("llmtrain's source code has changed since this run last started.")
        write_atomically(self.identity_file, msgspec.json.encode(structs.replace(known, format=FORMAT, source=source)))

    def remember_remote(self, url: str | None) -> None:
        known = self.identity()
        if (now := structs.replace(known, remote=url, name=url and self.path.resolve().name)) != known:
            write_atomically(self.identity_file, msgspec.json.encode(now))

    def write_config(self, config: Config) -> None:
        """Without what belongs to one start or one run, so that `--config` can take the file for another run."""
        config = replace(config, run=replace(config.run, dir=None), train=replace(config.train, stop_at=None))
        config = replace(config, checkpoint=replace(config.checkpoint, from_step=None, remote=None))
        write_atomically(self.config_file, to_yaml(config).encode())

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints_folder / checkpoint_name(step)

    def checkpoints(self) -> list[Path]:
        """The published checkpoints, oldest first."""
        return [self.checkpoint(step) for step in self.saved_steps()]

    def saved_steps(self) -> list[int]:
        return steps_among(path.name for path in self.checkpoints_folder.glob("step-*"))

    def has_begun(self) -> bool:
        """Whether a checkpoint was published, even one since damaged or taken away, and no rollback undid them all."""
        moves = [event.get("to") for event in self.events() if event.get("event") in ("save", "rollback")]
        return any(self.checkpoints_folder.glob("step-*")) or moves[-1:] not in ([], [0])

    def events(self) -> list[dict[str, Any]]:
        return list(_rows(self.events_file))

    def record(self, event: str, **details: Any) -> None:
        _append(self.events_file, {"time": datetime.now(UTC).isoformat(timespec="seconds"), "event": event, **details})

    def append_metrics(self, metrics: dict[str, float]) -> None:
        _append(self.metrics_file, metrics)

    def metrics(self) -> list[dict[str, Any]]:
        return list(self.metric_rows())

    def metric_rows(self, *, newest_first: bool = False) -> Iterator[dict[str, Any]]:
        return _rows(self.metrics_file, newest_first)

    def append_sample(self, step: int, text: str) -> None:
        _append(self.samples_file, {"step": step, "text": text})

    def samples(self) -> list[dict[str, Any]]:
        return list(_rows(self.samples_file))

    def rewind_metrics(self, step: int) -> None:
        """Forget the steps after `step`, which are about to be taken again."""
        kept = (row for row in self.metric_rows() if row["step"] <= step)
        write_atomically(self.metrics_file, msgspec.json.Encoder().encode_lines(kept))


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def steps_among(names: Iterable[str]) -> list[int]:
    """The steps of those that name a checkpoint, in order."""
    found = ((name, int(match[1])) for name in names if (match := CHECKPOINT_NAME.fullmatch(name)))
    return sorted(step for name, step in found if name == checkpoint_name(step))


def _append(path: Path, row: dict[str, Any]) -> None:
    with _appending, path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        after_a_cut_line = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * after_a_cut_line + msgspec.json.encode(row) + b"\n")


def _rows(path: Path, newest_first: bool = False) -> Iterator[dict[str, Any]]:
    """These logs are not synced, so a crash can leave a line cut short or full of zeros. Such a line is passed over."""
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in reversed(lines.readlines()) if newest_first else lines:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                yield msgspec.json.decode(line, type=dict[str, Any])
