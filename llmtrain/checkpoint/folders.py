"""Name, create, rename and prune checkpoint folders. The remote uses the same names and pruning rules.

A checkpoint of the current history is named `step-N`, and any other is named `step-N.superseded-ID`. `runs/lineage.py`
explains histories.
"""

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
    keep: int  # The number of recent checkpoints to keep.
    protected: frozenset[int]  # Steps whose checkpoints are kept regardless of age.

    def to_delete(self, steps: Iterable[int]) -> list[int]:
        older = sorted(step for step in steps if step <= self.newest)[: -self.keep]
        return [step for step in older if step not in self.protected]


def new_partial(parent: Path) -> Path:
    """Create a hidden folder to write a checkpoint into. Remove any such folders left by a killed job."""
    remove_partials(parent)
    parent.mkdir(exist_ok=True)
    (folder := _partial_name(parent)).mkdir()
    return folder


def remove_partials(parent: Path) -> None:
    for leftover in parent.glob(f"{PARTIAL}*"):
        shutil.rmtree(leftover, ignore_errors=True)


def delete(checkpoint: Path) -> None:
    """Delete a checkpoint. It is renamed first, so that a kill cannot leave half of it under its real name."""
    shutil.rmtree(checkpoint.rename(_partial_name(checkpoint.parent)), ignore_errors=True)


def _partial_name(parent: Path) -> Path:
    """A unique name for a hidden folder. On NFS, a reused name may still resolve to a renamed folder."""
    return parent / (PARTIAL + uuid.uuid4().hex)


def name_of(checkpoint: CheckpointId, lineage: Lineage) -> str:
    """The folder name that a checkpoint should have."""
    is_current = lineage.owner(checkpoint.step).id == checkpoint.history
    return checkpoint_name(checkpoint.step, None if is_current else checkpoint.history)


def damaged_name(name: str) -> str:
    return f"{name.partition('.')[0]}.damaged-{uuid.uuid4().hex[:6]}"


def identify(
    names: list[str], lineage: Lineage, read_state: Callable[[str], dict[str, Any] | None]
) -> dict[str, CheckpointId]:
    """Map each folder name to the checkpoint that it holds. Folders that llmtrain did not name are left out.

    After a kill, or on a remote that is behind, `step-N` may belong to any history, so the history is read from the
    manifest. `read_state` returns the manifest's `state`, or None if the manifest is damaged. A checkpoint whose
    manifest names no known history is assigned to the root history.
    """
    checkpoints = {}
    first_fork = min((fork.fork_step for fork in lineage.histories.values() if fork is not lineage.root), default=None)
    for step in checkpoint_steps(names):
        state = {} if first_fork is None or step <= first_fork else read_state(checkpoint_name(step))
        history = (
            lineage.owner(step) if state is None else lineage.histories.get(state.get("history", ""), lineage.root)
        )
        checkpoints[checkpoint_name(step)] = CheckpointId(step, history.id)
    return checkpoints | {
        name: checkpoint
        for name, checkpoint in set_aside_checkpoints(names).items()
        if checkpoint.history in lineage.histories
    }


def renames(checkpoints: dict[str, CheckpointId], lineage: Lineage) -> Iterator[tuple[str, str]]:
    """Yield the (old name, new name) pairs that give every checkpoint the name that `name_of` returns.

    Checkpoints are set aside newest first, and brought back oldest first. A kill at any point therefore leaves a valid
    run at an earlier step.
    """
    misnamed = sorted(
        (checkpoint, name) for name, checkpoint in checkpoints.items() if name != name_of(checkpoint, lineage)
    )
    to_set_aside = [
        (checkpoint, name) for checkpoint, name in reversed(misnamed) if name == checkpoint_name(checkpoint.step)
    ]
    used_names = set(checkpoints)
    for checkpoint, name in (*to_set_aside, *(pair for pair in misnamed if pair not in to_set_aside)):
        if (target := name_of(checkpoint, lineage)) in used_names:
            yield target, damaged_name(target)
        yield name, target
        used_names = used_names - {name} | {target}
