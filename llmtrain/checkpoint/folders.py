"""How checkpoint folders are named, created, renamed and pruned. Names and pruning are the same on the remote."""

import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmtrain.runs.folder import checkpoint_name, checkpoint_steps, set_aside_checkpoints
from llmtrain.runs.lineage import CheckpointId, Lineage

PARTIAL = ".partial-"


@dataclass(frozen=True)
class Retention:
    """Which checkpoints to keep."""

    newest: int  # The last step that the run has saved. Later checkpoints are left alone.
    keep: int
    protected: frozenset[int]  # Kept however old they are.

    def to_delete(self, steps: Iterable[int]) -> list[int]:
        older = sorted(step for step in steps if step <= self.newest)[: -self.keep]
        return [step for step in older if step not in self.protected]


def new_partial(parent: Path) -> Path:
    """Create a hidden folder to write a checkpoint into, and remove any that a killed job left."""
    remove_partials(parent)
    parent.mkdir(exist_ok=True)
    (folder := _partial_name(parent)).mkdir()
    return folder


def remove_partials(parent: Path) -> None:
    for leftover in parent.glob(f"{PARTIAL}*"):
        shutil.rmtree(leftover, ignore_errors=True)


def delete(checkpoint: Path) -> None:
    """Rename it first, so that a kill cannot leave a half-deleted checkpoint under its real name."""
    shutil.rmtree(checkpoint.rename(_partial_name(checkpoint.parent)), ignore_errors=True)


def _partial_name(parent: Path) -> Path:
    """Always a new name: on NFS, another node may still resolve an old one to a folder that has been renamed."""
    return parent / (PARTIAL + uuid.uuid4().hex)


def name_of(checkpoint: CheckpointId, lineage: Lineage) -> str:
    current = lineage.owner(checkpoint.step).id == checkpoint.history
    return checkpoint_name(checkpoint.step, None if current else checkpoint.history)


def damaged_name(name: str) -> str:
    return f"{name.partition('.')[0]}.damaged-{uuid.uuid4().hex[:6]}"


def identify(
    names: list[str], lineage: Lineage, read_state: Callable[[str], dict[str, Any] | None]
) -> dict[str, CheckpointId]:
    """Map each folder name to the checkpoint that it holds. Folders that llmtrain did not name are left out.

    After a kill, or on a remote that is behind, `step-N` may belong to any history, so its manifest decides.
    `read_state` returns None for a damaged manifest. A manifest with no known history belongs to the root.
    """
    found = {}
    first_fork = min((each.fork_step for each in lineage.histories.values() if each is not lineage.root), default=None)
    for step in checkpoint_steps(names):
        state = {} if first_fork is None or step <= first_fork else read_state(checkpoint_name(step))
        history = (
            lineage.owner(step) if state is None else lineage.histories.get(state.get("history", ""), lineage.root)
        )
        found[checkpoint_name(step)] = CheckpointId(step, history.id)
    return found | {
        name: each for name, each in set_aside_checkpoints(names).items() if each.history in lineage.histories
    }


def renames(found: dict[str, CheckpointId], lineage: Lineage) -> Iterator[tuple[str, str]]:
    """The renames that give the current history's checkpoints their plain names, and set the others aside.

    The newest checkpoint is set aside first and brought back last. So a kill leaves a valid run at an earlier step.
    """
    wrong = sorted((each, name) for name, each in found.items() if name != name_of(each, lineage))
    leaving = [(each, name) for each, name in reversed(wrong) if name == checkpoint_name(each.step)]
    taken = set(found)
    for checkpoint, name in (*leaving, *(each for each in wrong if each not in leaving)):
        if (target := name_of(checkpoint, lineage)) in taken:
            yield target, damaged_name(target)
        yield name, target
        taken = taken - {name} | {target}
