"""`lineage.json`: the tree of a run's histories, and which of them is the current one.

A history is a stretch of steps trained with one set of settings. It continues its parent from the step where it forks.
A plain resume stays in the same history. Changing a setting, lengthening, going back and rolling back each start a new
one. So a checkpoint is identified by its history and its step, and that is enough to tell what it descends from.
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
    history: str  # The one that trained that step.


class Reason(StrEnum):
    """Why the run left a history."""

    LENGTHENED = "lengthened"
    WENT_BACK = "went back"
    RETURNED = "returned to another history"
    ROLLED_BACK = "rolled back"
    CHANGED = "settings changed"


# The user left these, perhaps by mistake, so their command returns to them.
LEFT_BY_COMMAND = (Reason.LENGTHENED, Reason.WENT_BACK, Reason.RETURNED)


class SetAside(Struct, frozen=True):
    reason: Reason
    saved_steps: tuple[int, ...]  # Of the checkpoints that it had then, in order.

    @property
    def last_step(self) -> int:
        return max(self.saved_steps, default=0)


class History(Struct, frozen=True, kw_only=True):
    id: str
    parent: str | None = None
    fork_step: int = 0  # The steps up to this one are its parent's.
    settings: dict[str, Any]  # As a checkpoint keeps them.
    steps: int | None = None  # The length of the run under these settings.
    commands: tuple[str, ...] = ()  # The commands that have trained it, by their automatic names.
    rollbacks: tuple[Any, ...] = ()  # The guard's, which the checkpoint at `fork_step` may not know of.
    amendments: int = 0  # How many changes to the data files came before it.
    set_aside: SetAside | None = None


class Switch(Struct, frozen=True):
    to: str  # The history that became the current one.
    left_at: int = 0  # The newest checkpoint's step just before.


class Request(Struct, frozen=True):
    """The settings that act only once, so that a requeued job may still carry them."""

    from_step: int | None = None
    history: str | None = None


class Lineage(Struct, frozen=True):
    histories: dict[str, History]
    switches: tuple[Switch, ...]  # Only ever appended to.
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
        """The history that trained this step of `history`: itself or an ancestor. By default, of the current one."""
        return next(each for each in self.ancestry(history or self.current) if step > each.fork_step or not each.parent)

    def set_aside(self) -> list[History]:
        """The one that was left last comes first."""
        order = dict.fromkeys(switch.to for switch in reversed(self.switches))
        return [self.histories[name] for name in order if self.histories[name].set_aside]

    def successor(self, history: History) -> History:
        """The one that the run switched to when it last left `history`."""
        names = [switch.to for switch in reversed(self.switches)]
        return self.histories[names[names.index(history.id) - 1]]

    def shared_steps(self) -> set[int]:
        """The current history's checkpoints that a history which the user left also has. They are never pruned."""
        return {
            step
            for each in self.histories.values()
            if each.set_aside and each.set_aside.reason in LEFT_BY_COMMAND
            for step in each.set_aside.saved_steps
            if self.owner(step, each) is self.owner(step)
        }

    def new_history(self, step: int, settings: dict[str, Any]) -> History:
        """It forks from the current one. Its id begins with a letter, or YAML might read it as a number."""
        name, parent = f"h{uuid.uuid4().hex[: ID_LENGTH - 1]}", self.owner(step).id if step else None
        return History(id=name, parent=parent, fork_step=step, settings=settings)

    def updated(self, history: History) -> "Lineage":
        return replace(self, histories=self.histories | {history.id: history})

    def switched(self, to: History, left_at: int, set_aside: SetAside | None) -> "Lineage":
        """With `to` as the current history. Without `set_aside`, it simply continues today's."""
        lineage = self.updated(replace(self.current, set_aside=set_aside)).updated(replace(to, set_aside=None))
        return replace(lineage, switches=(*self.switches, Switch(to.id, left_at)))


class Progress(Struct, frozen=True):
    """How far one copy of a run has come: a folder, or a remote."""

    lineage: Lineage
    step: int  # Of its newest checkpoint in the current history.

    def descends_from(self, other: "Progress") -> bool:
        """Whether this copy has been where `other` is. If neither descends from the other, the run has forked."""
        mine, theirs = self.lineage.switches, other.lineage.switches
        reached = mine[len(theirs)].left_at if len(mine) > len(theirs) else self.step
        return mine[: len(theirs)] == theirs and reached >= other.step


def root_id(run_id: str) -> str:
    return f"h{run_id[: ID_LENGTH - 1]}"
