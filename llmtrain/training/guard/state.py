"""The guard's state, which is saved in each checkpoint. `name=` gives a field's name in the stored JSON."""

import math
from typing import Any

import msgspec

DataPosition = dict[str, Any]  # A position in the data stream.


class Rollback(msgspec.Struct, frozen=True):
    """After a rollback, the run repeats its batches up to `last_good_step`, and then jumps to `position`."""

    step: int  # The step at which the damage was found.
    to: int  # The step of the checkpoint that was loaded, or 0 for the initial weights.
    last_good_step: int = msgspec.field(name="sound")
    position: DataPosition  # The data position after the suspect batches.


class LossSummary(msgspec.Struct):
    """The mean and maximum of the finite losses over several steps, including skipped steps."""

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
    # The loss and gradient norm of each recent step, or None if either was not finite.
    recent: list[tuple[float, float] | None] = []
    # A step is a gradient spike if its loss is below the first threshold and its gradient norm is above the second.
    thresholds: tuple[float, float] | None = msgspec.field(default=None, name="limits")
    baseline_loss: float | None = msgspec.field(default=None, name="level")  # The reference for `guard.loss_rise`.
    last_good_step: int = msgspec.field(default=0, name="sound")  # The weights are known to be good up to this step.
    rollbacks: list[Rollback] = []
    peak_grad_norm: float = 0.0  # The largest gradient norm of an applied step. It decays slowly.
    # The data position after each of a few past steps, so that their batches can be read again.
    positions: list[tuple[int, DataPosition | None]] = []
    stage_start: int | None = None  # The step after which the current settings apply. `Guard` fills it in.
    unlogged: LossSummary = msgspec.field(default_factory=LossSummary)  # The losses since the last logged step.

    def __post_init__(self) -> None:
        # This state was saved in run format 1, whose thresholds would skip hard batches. Drop them.
        if self.thresholds and not self.peak_grad_norm:
            self.thresholds, self.stage_start = None, 0
            self.peak_grad_norm = max((each[1] for each in self.recent if each), default=0.0)

    def settings_changed(self, *, data: bool) -> None:
        """Forget the recent steps, which say little about a run with a new batch size, learning rate or data."""
        self.recent, self.thresholds, self.positions, self.stage_start = [], None, [], None
        if data:
            self.baseline_loss = None

    def add_rollbacks(self, rollbacks: list[Rollback]) -> None:
        """Add the rollbacks that happened after this state was saved."""
        if len(rollbacks) > len(self.rollbacks):
            self.rollbacks, self.last_good_step = list(rollbacks), rollbacks[-1].last_good_step

    def data_jump(self, step: int) -> DataPosition | None:
        """The position to read from after `step`, if a rollback skips the batches that would come next."""
        return {rollback.last_good_step: rollback.position for rollback in self.rollbacks}.get(step)
