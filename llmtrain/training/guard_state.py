"""What the guard keeps in a checkpoint."""

import math
from typing import Any

import msgspec

Position = dict[str, Any]  # Of the data stream.


class Rollback(msgspec.Struct, frozen=True):
    step: int  # Where the run was found to be bad.
    to: int  # The checkpoint that it went back to, or 0.
    sound: int  # It reads the same batches again up to this step,
    position: Position  # and then goes on from here, which is past the offending ones.


class LossSummary(msgspec.Struct):
    """The finite losses of some steps, skipped ones included."""

    count: int = 0
    total: float = 0.0
    highest: float = 0.0

    def add(self, loss: float) -> None:
        if math.isfinite(loss):
            self.count, self.total, self.highest = self.count + 1, self.total + loss, max(self.highest, loss)

    def metrics(self) -> dict[str, float]:
        mean, highest = (self.total / self.count, self.highest) if self.count else (math.nan, math.nan)
        return {"train/loss_mean": mean, "train/loss_max": highest}


class History(msgspec.Struct):
    """What the guard knows."""

    recent: list[tuple[float, float] | None] = []  # Each step's loss and gradient norm, if both were finite.
    limits: tuple[float, float] | None = None  # Above either, a step is a spike.
    level: float | None = None  # The loss that the run has settled at.
    sound: int = 0  # The weights were good up to this step.
    rollbacks: list[Rollback] = []
    unlogged: LossSummary = msgspec.field(default_factory=LossSummary)  # The steps since the last logged one.

    def settings_changed(self, *, data: bool) -> None:
        """With another batch, learning rate or data mixture, the recent steps say little about the next."""
        self.recent, self.limits = [], None
        if data:
            self.level = None

    def include(self, rollbacks: list[Rollback]) -> None:
        """Learn of the rollbacks that were made after this was saved."""
        if len(rollbacks) > len(self.rollbacks):
            self.rollbacks, self.sound = list(rollbacks), rollbacks[-1].sound
