"""The lineage (`lineage.json`): the tree of a run's histories, with one marked as current.

A history is a sequence of steps trained with one set of settings. Like a git branch, it forks from its parent at some
step. A plain resume stays in the same history. A new history starts when the user changes a setting, extends the run or
goes back to an earlier step, and when the divergence guard rolls back. A history that the run abandons is "set aside":
its checkpoints and logs are kept under other names (see `superseded.py`).

A checkpoint is identified by its history and its step, which is enough to find its ancestors.
"""

import uuid
from collections.abc import Iterator
from enum import StrEnum
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

ID_LENGTH = 8


class CheckpointId(NamedTuple):
    step: int
    history: str  # The id of the history that trained this step.


class Reason(StrEnum):
    """Why the run left a history."""

    LENGTHENED = "lengthened"
    WENT_BACK = "went back"
    RETURNED = "returned to another history"
    ROLLED_BACK = "rolled back"
    CHANGED = "settings changed"


# The reasons that come from a user's command. That command may have been a mistake, so rerunning the earlier command
# returns to the history that was set aside.
USER_REASONS = (Reason.LENGTHENED, Reason.WENT_BACK, Reason.RETURNED)


class SetAside(Struct, frozen=True):
    reason: Reason
    saved_steps: tuple[int, ...]  # The sorted steps of the history's checkpoints when it was set aside.

    @property
    def last_step(self) -> int:
        return max(self.saved_steps, default=0)


class History(Struct, frozen=True, kw_only=True):
    id: str
    parent: str | None = None
    fork_step: int = 0  # The steps up to and including this one belong to the parent.
    settings: dict[str, Any]  # In the same form as in a checkpoint.
    steps: int | None = None  # The length of the run under these settings.
    commands: tuple[str, ...] = ()  # The `naming.automatic_name` of each command that has trained this history.
    # The divergence guard's rollbacks, including those that happened after the checkpoint at `fork_step` was saved.
    rollbacks: tuple[Any, ...] = ()
    amendments: int = 0  # The number of changes to the data files before this history.
    set_aside: SetAside | None = None


class Switch(Struct, frozen=True):
    to: str  # The history that became the current one.
    left_at: int = 0  # The step of the newest checkpoint just before the switch.


class Request(Struct, frozen=True):
    """The last values of `checkpoint.from_step` and `checkpoint.history`.

    These settings must take effect only once. They are recorded because a requeued job passes them again.
    """

    from_step: int | None = None
    history: str | None = None


class Lineage(Struct, frozen=True):
    histories: dict[str, History]
    switches: tuple[Switch, ...]  # Append-only.
    last_request: Request = Request()

    @classmethod
    def starting_with(cls, root: History) -> "Lineage":
        return cls({root.id: root}, (Switch(root.id),))

    @property
    def root(self) -> History:
        return self.histories[self.switches[0].to]

    @property
    def current(self) -> History:
        return self.histories[self.switches[-1].to]

    def ancestry(self, history: History) -> Iterator[History]:
        yield history
        while history.parent:
            yield (history := self.histories[history.parent])

    def owner(self, step: int, history: History | None = None) -> History:
        """The history that trained `step`: `history` (by default the current one) or one of its ancestors."""
        return next(
            ancestor
            for ancestor in self.ancestry(history or self.current)
            if step > ancestor.fork_step or not ancestor.parent
        )

    def set_aside(self) -> list[History]:
        """The set-aside histories, most recently left first."""
        order = dict.fromkeys(switch.to for switch in reversed(self.switches))
        return [self.histories[name] for name in order if self.histories[name].set_aside]

    def successor(self, history: History) -> History:
        """The history that the run switched to when it last left `history`."""
        names = [switch.to for switch in reversed(self.switches)]
        return self.histories[names[names.index(history.id) - 1]]

    def shared_steps(self) -> set[int]:
        """The checkpoint steps that the current history shares with any history that a user's command set aside.

        These checkpoints are never pruned.
        """
        return {
            step
            for history in self.histories.values()
            if history.set_aside and history.set_aside.reason in USER_REASONS
            for step in history.set_aside.saved_steps
            if self.owner(step, history) is self.owner(step)
        }

    def new_history(self, step: int, settings: dict[str, Any]) -> History:
        """A fork of the current history. Its id starts with a letter, so that YAML cannot read it as a number."""
        name, parent = f"h{uuid.uuid4().hex[: ID_LENGTH - 1]}", self.owner(step).id if step else None
        return History(id=name, parent=parent, fork_step=step, settings=settings)

    def updated(self, history: History) -> "Lineage":
        return replace(self, histories=self.histories | {history.id: history})

    def switched(self, to: History, left_at: int, set_aside: SetAside | None) -> "Lineage":
        """A copy of the lineage with `to` as current. `set_aside` is None if `to` continues the previous history."""
        lineage = self.updated(replace(self.current, set_aside=set_aside)).updated(replace(to, set_aside=None))
        return replace(lineage, switches=(*self.switches, Switch(to.id, left_at)))


class Progress(Struct, frozen=True):
    """How far one copy of a run has trained. The copy is a local folder or a remote."""

    lineage: Lineage
    step: int  # The step of this copy's newest checkpoint in the current history.

    def descends_from(self, other: "Progress") -> bool:
        """Whether this copy is equal to `other` or continues it. If neither continues the other, the run has forked."""
        switches, other_switches = self.lineage.switches, other.lineage.switches
        reached_step = switches[len(other_switches)].left_at if len(switches) > len(other_switches) else self.step
        return switches[: len(other_switches)] == other_switches and reached_step >= other.step


def root_id(run_id: str) -> str:
    return f"h{run_id[: ID_LENGTH - 1]}"
