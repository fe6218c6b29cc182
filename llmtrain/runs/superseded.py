"""The files of histories that the run has set aside (see `lineage.py`).

Each such history keeps its settings, metrics and samples in `superseded/ID/`. Its checkpoints stay in `checkpoints/`,
which may be on another disk, and are named `step-N.superseded-ID`.
"""

import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llmtrain.runs.folder import RunFolder, set_aside_checkpoints
from llmtrain.runs.lineage import History, Lineage
from llmtrain.storage.atomic import write_atomically

FILES = ("config.yaml", "metrics.jsonl", "samples.jsonl")


@dataclass(frozen=True)
class Superseded:
    """A summary of a set-aside history, for `llmtrain status`."""

    id: str
    reason: str | None  # None for checkpoints whose history is not in the lineage.
    steps: int | None  # The run's total length in that history.
    checkpoints: list[str]
    bytes: int


def files_of(run: RunFolder, history: str) -> RunFolder:
    """A set-aside history's files, which can be read like a run folder with no checkpoints."""
    return RunFolder(run.superseded_folder / history)


def archive_files(run: RunFolder, history: str) -> None:
    """Copy the current history's files into `superseded/`, before the run switches to another."""

    def copy() -> None:
        (folder := run.superseded_folder / history).mkdir(parents=True, exist_ok=True)
        for name, source in zip(FILES, (run.latest_config_file(), run.metrics_file, run.samples_file), strict=True):
            write_atomically(folder / name, source.read_bytes() if source.exists() else b"")

    run.write(copy)


def restore_files(run: RunFolder, history: str) -> None:
    """Move a history's files back into the run folder. If this is interrupted, the next job finishes it."""

    def move() -> None:
        for name in FILES:
            if (folder / name).exists():
                (folder / name).replace(run.path / name)
        shutil.rmtree(folder)
        with suppress(OSError):
            run.superseded_folder.rmdir()

    if (folder := run.superseded_folder / history).exists():
        run.write(move)


def logs_of(checkpoint: Path) -> RunFolder:
    """The folder with the settings and metrics that belong to a checkpoint."""
    run = RunFolder.containing(checkpoint)
    if not (parsed := set_aside_checkpoints([checkpoint.name])):
        return run
    (step, owner), lineage = parsed[checkpoint.name], run.lineage()
    set_aside = lineage.set_aside() if lineage else []
    history_ids = (history.id for history in set_aside if lineage and lineage.owner(step, history).id == owner)
    files = files_of(run, next(history_ids, owner))
    return files if files.path.exists() or (lineage and owner in lineage.histories) else run


def list_superseded(run: RunFolder) -> list[Superseded]:
    """The set-aside histories that still have files on disk, most recently left first."""
    lineage, unclaimed = run.lineage(), defaultdict[str, list[tuple[int, Path]]](list)
    for name, (step, owner) in set_aside_checkpoints(run.checkpoint_names()).items():
        unclaimed[owner].append((step, run.checkpoints_folder / name))

    def claim(lineage: Lineage, history: History) -> list[Path]:
        """Take this history's checkpoints out of `unclaimed`, so that a shared checkpoint is listed only once."""
        claimed = []
        for owner in lineage.ancestry(history):
            claimed += [entry for entry in unclaimed[owner.id] if lineage.owner(entry[0], history) is owner]
            unclaimed[owner.id] = [entry for entry in unclaimed[owner.id] if entry not in claimed]
        return [path for _, path in sorted(claimed)]

    def describe(history: str, reason: str | None, steps: int | None, checkpoints: list[Path]) -> Superseded:
        folders = [*checkpoints, *([run.superseded_folder / history] if reason else [])]
        size = sum(file.stat().st_size for folder in folders for file in folder.glob("*"))
        return Superseded(history, reason, steps, list(map(str, checkpoints)), size)

    summaries = []
    for history in lineage.set_aside() if lineage else []:
        assert lineage and history.set_aside
        if (checkpoints := claim(lineage, history)) or files_of(run, history.id).path.exists():
            summaries.append(describe(history.id, history.set_aside.reason, history.steps, checkpoints))
    return summaries + [
        describe(name, None, None, [path for _, path in remaining])
        for name, remaining in unclaimed.items()
        if remaining
    ]
