"""What the guard keeps in a checkpoint."""

import math
from typing import Any

import msgspec

Position = dict[str, Any]  # Of the data stream.


class Rollback(msgspec.Struct, frozen=True):
    step: int  # Where the damage was found.
    to: int  # The checkpoint that the run rolled back to, or 0.
    sound: int  # It trains on the same batches again up to this step,
    position: Position  # and then reads on from here, after the suspect batches.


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


class GuardState(msgspec.Struct):
    """What the guard knows."""

    recent: list[tuple[float, float] | None] = []  # Each step's loss and gradient norm, if both were finite.
    limits: tuple[float, float] | None = None  # A gradient spike has a loss below the first, a norm above the second.
    level: float | None = None  # The loss that the run has settled at.
    sound: int = 0  # The weights were good up to this step.
    rollbacks: list[Rollback] = []
    peak_grad_norm: float = 0.0  # Of the steps taken. It decays slowly.
    positions: list[tuple[int, Position | None]] = []  # After a few past steps, to read the next batches again.
    stage_start: int | None = None  # The step after which the current settings apply. The guard fills it in.
    unlogged: LossSummary = msgspec.field(default_factory=LossSummary)  # The steps since the last logged one.

    def __post_init__(self) -> None:
        if self.limits and not self.peak_grad_norm:  # Saved by 0.3.1 or earlier, whose limits skipped hard batches.
            self.limits, self.peak_grad_norm = None, max((each[1] for each in self.recent if each), default=0.0)
            self.stage_start = 0

    def settings_changed(self, *, data: bool) -> None:
        """With another batch size, learning rate or data, the recent steps say little about the next."""
        self.recent, self.limits, self.positions, self.stage_start = [], None, [], None
        if data:
            self.level = None

    def include(self, rollbacks: list[Rollback]) -> None:
        """Add the rollbacks that were made after this was saved."""
        if len(rollbacks) > len(self.rollbacks):
            self.rollbacks, self.sound = list(rollbacks), rollbacks[-1].sound

    def detour(self, step: int) -> Position | None:
        """Where the data continues after `step`, if a rollback skips the batches that would come next."""
        return {rollback.sound: rollback.position for rollback in self.rollbacks}.get(step)
