"""Histories that are set aside. Each keeps its settings, metrics and samples in `superseded/ID/`.

Its checkpoints stay in `checkpoints/`, which may be on another disk, as `step-N.superseded-ID`.
"""

import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llmtrain.runs.folder import RunFolder, set_aside_among
from llmtrain.runs.lineage import History, Lineage
from llmtrain.storage.atomic import write_atomically

FILES = ("config.yaml", "metrics.jsonl", "samples.jsonl")


@dataclass(frozen=True)
class Superseded:
    id: str
    reason: str | None  # None for checkpoints that the lineage does not know, as those set aside by version 0.3.1.
    steps: int | None  # The length that the run had.
    checkpoints: list[str]
    bytes: int


def files_of(run: RunFolder, history: str) -> RunFolder:
    """It reads like a run folder with no checkpoints."""
    return RunFolder(run.superseded_folder / history)


def archive_files(run: RunFolder, history: str) -> None:
    """Copy the current history's files, before the run leaves it."""

    def copy() -> None:
        (folder := run.superseded_folder / history).mkdir(parents=True, exist_ok=True)
        for name, source in zip(FILES, (run.latest_config_file(), run.metrics_file, run.samples_file), strict=True):
            write_atomically(folder / name, source.read_bytes() if source.exists() else b"")

    run.write(copy)


def bring_back_files(run: RunFolder, history: str) -> None:
    """Make a history's files the run's own. A kill in the middle is harmless, since every start calls this."""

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
    """Where the settings and the metrics are that belong to a checkpoint."""
    run = RunFolder.around(checkpoint)
    if not (found := set_aside_among([checkpoint.name])):
        return run
    (step, owner), lineage = found[checkpoint.name], run.lineage()
    holders = (
        (each.id for each in lineage.set_aside() if lineage.owner(step, each).id == owner) if lineage else iter(())
    )
    files = files_of(run, next(holders, owner))
    return files if files.path.exists() or (lineage and owner in lineage.histories) else run


def list_superseded(run: RunFolder) -> list[Superseded]:
    """What is still on the disk of each, the one that was left last first."""
    lineage, unclaimed = run.lineage(), defaultdict[str, list[tuple[int, Path]]](list)
    for name, (step, owner) in set_aside_among(run.checkpoint_names()).items():
        unclaimed[owner].append((step, run.checkpoints_folder / name))

    def claim(lineage: Lineage, history: History) -> list[Path]:
        """A checkpoint that several histories share is counted once."""
        taken = []
        for owner in lineage.ancestry(history):
            taken += [each for each in unclaimed[owner.id] if lineage.owner(each[0], history) is owner]
            unclaimed[owner.id] = [each for each in unclaimed[owner.id] if each not in taken]
        return [path for _, path in sorted(taken)]

    found = []
    for history in lineage.set_aside() if lineage else []:
        assert lineage and history.set_aside
        checkpoints, folder = claim(lineage, history), run.superseded_folder / history.id
        if checkpoints or folder.exists():
            size = _bytes([*checkpoints, folder])
            found.append(Superseded(history.id, history.set_aside.reason, history.steps, _texts(checkpoints), size))
    for name, left in unclaimed.items():
        if checkpoints := [path for _, path in left]:
            found.append(Superseded(name, None, None, _texts(checkpoints), _bytes(checkpoints)))
    return found


def _texts(paths: list[Path]) -> list[str]:
    return list(map(str, paths))


def _bytes(folders: list[Path]) -> int:
    return sum(file.stat().st_size for folder in folders for file in folder.glob("*"))
