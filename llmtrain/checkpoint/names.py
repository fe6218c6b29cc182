"""The names of checkpoint folders. The same rules hold in the run folder and at the remote."""

import uuid
from collections.abc import Callable, Iterator
from typing import Any

from llmtrain.runs.folder import checkpoint_name, set_aside_among, steps_among
from llmtrain.runs.lineage import CheckpointId, Lineage


def name_of(checkpoint: CheckpointId, lineage: Lineage) -> str:
    current = lineage.owner(checkpoint.step).id == checkpoint.history
    return checkpoint_name(checkpoint.step, None if current else checkpoint.history)


def damaged_name(name: str) -> str:
    return f"{name.partition('.')[0]}.damaged-{uuid.uuid4().hex[:6]}"


def identify(
    names: list[str], lineage: Lineage, read_state: Callable[[str], dict[str, Any] | None]
) -> dict[str, CheckpointId]:
    """Which checkpoint each folder holds. Folders that are not llmtrain's own are left out.

    After a kill, or at a remote that is behind, a folder named `step-N` may be of any history, so its manifest is
    asked. `read_state` gives None for a damaged one. One of format 1 names no history, and belongs to the first.
    """
    found = {}
    first_fork = min((each.fork_step for each in lineage.histories.values() if each is not lineage.root), default=None)
    for step in steps_among(names):
        state = {} if first_fork is None or step <= first_fork else read_state(checkpoint_name(step))
        history = (
            lineage.owner(step) if state is None else lineage.histories.get(state.get("history", ""), lineage.root)
        )
        found[checkpoint_name(step)] = CheckpointId(step, history.id)
    return found | {name: each for name, each in set_aside_among(names).items() if each.history in lineage.histories}


def renames(found: dict[str, CheckpointId], lineage: Lineage) -> Iterator[tuple[str, str]]:
    """What gives the current history's checkpoints their plain names, and sets the others aside.

    The newest is set aside first and brought back last, so a kill leaves a run that is only not as far along.
    """
    wrong = sorted((each, name) for name, each in found.items() if name != name_of(each, lineage))
    leaving = [(each, name) for each, name in reversed(wrong) if name == checkpoint_name(each.step)]
    taken = set(found)
    for checkpoint, name in (*leaving, *(each for each in wrong if each not in leaving)):
        if (target := name_of(checkpoint, lineage)) in taken:
            yield target, damaged_name(target)
        yield name, target
        taken = taken - {name} | {target}
