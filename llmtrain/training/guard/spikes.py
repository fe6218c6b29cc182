"""Skip steps with a broken gradient, and notice a loss that stays high.

A high loss alone never skips a step: a hard batch is what the model has most to learn from.

The device decides each skip from two limits. The host sets them, and judges the run, only at reviews. Those fall on
fixed steps and use figures that all ranks share, so no verdict depends on the rank, the clock or a resume.
"""

import math
import statistics
import sys
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from llmtrain.config.guard import GuardConfig
from llmtrain.step.stepper import Report
from llmtrain.training.guard.state import LossSummary, Position
from llmtrain.training.state import TrainState

REVIEW_EVERY = 10
RECENT_STEPS = 100
MIN_HISTORY = 8
SETTLING_STEPS = 20  # Gradients can grow fast at first, so their limit is wider until then.
STUCK = (16, 20)  # 16 of the last 20 steps are not finite.
LEVEL_DRIFT = 1.001  # Per review, to follow text that slowly gets harder.
PEAK_DECAY = 0.99  # Per review: a half-life of about 700 steps.


class Skip(NamedTuple):
    step: int
    reason: str
    loss: float
    grad_norm: float


class Trouble(Enum):
    STUCK = "the loss or its gradient stays non-finite"
    NOT_FINITE = "the loss or its gradient is mostly non-finite"
    RISE = "the loss has risen and stays high"


class Guard:
    def __init__(self, config: GuardConfig, state: TrainState, device: torch.device) -> None:
        self.config = config
        # Changed in place, since a CUDA graph holds its address. In fp64, so that the host's copy is exactly equal.
        self.limits = torch.empty(2, dtype=torch.float64, device=device)
        self.follow(state)

    def follow(self, state: TrainState) -> None:
        self.state, self.history = state, state.guard
        self.unread: dict[int, Tensor] = {}
        self.history.positions = self.history.positions or [(state.step, state.position)]
        if self.history.stage_start is None:
            self.history.stage_start = state.step
        self._send_limits()

    def judge(self, loss: Tensor, grad_norm: Tensor) -> Tensor:
        """1 if the step is to be taken, else 0. On the device, where each step taken can raise the norm's limit."""
        if not self.config.enabled:
            return torch.ones_like(grad_norm)
        hard_loss, max_grad_norm = self.limits
        taken: Tensor = (loss + grad_norm).isfinite() & ((loss > hard_loss) | (grad_norm < max_grad_norm))
        max_grad_norm.clamp_(min=torch.where(taken, self.config.grad_norm_factor * grad_norm.double(), 0))
        return taken.float()

    def note(self, report: Report) -> None:
        self.unread[self.state.step] = torch.stack([report["loss"], report["grad_norm"], report["taken"]])
        if not self.config.enabled:  # A guard that is turned on later starts afresh, and trusts these steps.
            self.history.sound = self.state.step
            self.history.settings_changed(data=True)

    def read(self) -> Iterator[Skip]:
        """Wait for the steps noted so far, and yield those that were skipped. It decides nothing."""
        history, unread, self.unread = self.history, self.unread, {}
        rows = torch.stack(list(unread.values())).tolist() if unread else []
        for step, (loss, grad_norm, taken) in zip(unread, rows, strict=True):
            history.unlogged.add(loss)
            if not self.config.enabled:
                continue
            finite = math.isfinite(loss) and math.isfinite(grad_norm)
            history.recent = [*history.recent, (loss, grad_norm) if finite else None][-RECENT_STEPS:]
            if finite and history.level is None:  # The first step's, since even the second may have blown up.
                history.level = loss
            if taken:
                self._raise_peak(grad_norm)
            else:
                self.state.skipped.append(step)
                not_finite = "non-finite gradient" if math.isfinite(loss) else "non-finite loss"
                yield Skip(step, "gradient spike" if finite else not_finite, loss, grad_norm)

    def summarise_losses(self) -> dict[str, float]:
        """The mean and the maximum loss of the steps read since the last call."""
        summary, self.history.unlogged = self.history.unlogged, LossSummary()
        return summary.metrics()

    def is_due(self, steps: int) -> bool:
        return self.config.enabled and (self.state.step % REVIEW_EVERY == 0 or self.state.step == steps)

    def review(self, steps: int) -> Trouble | None:
        """Set the limits for the steps to come, and judge those just read."""
        history, step, loss = self.history, self.state.step, self.loss()
        self._set_limits()
        self._keep_position()
        if history.recent[-STUCK[1] :].count(None) >= STUCK[0]:
            return Trouble.STUCK
        if (level := history.level) is None or math.isinf(loss):
            return Trouble.NOT_FINITE
        # No later review will see damage from the run's last few steps, which a median hides.
        ends_badly = step == steps and self._losses()[-1] > self.above(level)
        if loss > self.above(level) or ends_badly:
            return Trouble.RISE
        if loss <= self.above(level, 1 / 4) and self._skips() < REVIEW_EVERY / 2:
            history.sound = max(history.sound, _review_before(step))
        history.level = min(loss, level * LEVEL_DRIFT)
        return None

    def loss(self) -> float:
        """The median of the last review's steps."""
        return statistics.median(self._losses())

    def accept(self) -> bool:
        """The weights are not damaged, so the data is harder. Return whether the loss is at a new level."""
        loss, level = self.loss(), self.history.level
        if shifted := level is not None and self.above(level) < loss < math.inf:
            self.history.level = loss
        return shifted

    def above(self, loss: float, fraction: float = 1.0) -> float:
        """A loss higher by a fraction of `guard.loss_rise`. Near zero, a ratio would mean nothing."""
        return loss + fraction * self.config.loss_rise * max(1.0, loss)

    def detour(self) -> Position | None:
        return self.history.detour(self.state.step)

    def tries(self) -> int:
        """The rollbacks that the run has not yet left well behind."""
        return sum(rollback.step + RECENT_STEPS > self.history.sound for rollback in self.history.rollbacks)

    def _raise_peak(self, grad_norm: float) -> None:
        """As `judge` did on the device, so that a resume starts with the same limits."""
        history = self.history
        history.peak_grad_norm = max(history.peak_grad_norm, grad_norm)
        if history.limits:
            history.limits = history.limits[0], max(history.limits[1], self.config.grad_norm_factor * grad_norm)

    def _losses(self) -> list[float]:
        return [each[0] if each else math.inf for each in self.history.recent[-REVIEW_EVERY:]]

    def _skips(self) -> int:
        return sum(step > self.state.step - REVIEW_EVERY for step in self.state.skipped[-REVIEW_EVERY:])

    def _keep_position(self) -> None:
        """Keep those of the last three reviews, and the first since the weights were known to be good."""
        step = self.state.step
        positions = [*self.history.positions, (step, self.state.position)]
        first = min((start for start, _ in positions if start >= self.history.sound), default=step)
        oldest = _review_before(step) - REVIEW_EVERY
        self.history.positions = [(start, at) for start, at in positions if start == first or start >= oldest]

    def _set_limits(self) -> None:
        """Spikes raise the peak, so whatever lasts or keeps coming is soon trained on."""
        history = self.history
        latest = [each[1] for each in history.recent[-REVIEW_EVERY:] if each]
        spikes = self._skips() - history.recent[-REVIEW_EVERY:].count(None)
        history.peak_grad_norm *= 2 if spikes > 0 else PEAK_DECAY
        if spikes == REVIEW_EVERY:
            history.peak_grad_norm = max(history.peak_grad_norm, statistics.median(latest))
        losses = [each[0] for each in history.recent if each]
        if len(losses) >= MIN_HISTORY:
            hard_loss = min(max(losses), self.above(statistics.median(losses)))
            factor = self.config.grad_norm_factor * max(1, SETTLING_STEPS / len(losses)) ** 2
            history.limits = hard_loss, max(factor * history.peak_grad_norm, sys.float_info.epsilon)
            self._send_limits()

    def _send_limits(self) -> None:
        self.limits.copy_(torch.tensor(self.history.limits or (math.inf, math.inf), dtype=torch.float64))


def _review_before(step: int) -> int:
    return (step - 1) // REVIEW_EVERY * REVIEW_EVERY
