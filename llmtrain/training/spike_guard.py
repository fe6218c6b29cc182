"""Notice bad steps, and a run that stays bad.

The device skips a step by two limits. The host reads what happened, and sets the limits, only at reviews. Those fall
on fixed steps and use figures that all ranks share, so no verdict depends on the rank, the clock or a resume.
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
from llmtrain.training.guard_state import LossSummary, Position
from llmtrain.training.state import TrainState
from llmtrain.training.step import Report

REVIEW_EVERY = 10
WINDOW = 100
LEAST_HISTORY = 8
SETTLING_STEPS = 20  # Gradients can grow fast at first, so their limit is wider until then.
STUCK = (16, 20)  # So many of the last so many steps are not finite.
LEVEL_DRIFT = 1.001  # A review. Text that slowly gets harder is followed.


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
        self.limits = torch.empty(2, device=device)  # Changed in place, since a CUDA graph holds its address.
        self.follow(state)

    def follow(self, state: TrainState) -> None:
        self.state, self.history = state, state.history
        self.unread: dict[int, Tensor] = {}
        self._send_limits()

    def judge(self, loss: Tensor, grad_norm: Tensor) -> Tensor:
        """1 if the step is to be taken, else 0. On the device."""
        if not self.config.enabled:
            return torch.ones_like(grad_norm)
        return (torch.stack([loss, grad_norm]).abs() < self.limits).all().float()  # Nothing non-finite is below.

    def note(self, report: Report) -> None:
        self.unread[self.state.step] = torch.stack([report["loss"], report["grad_norm"], report["taken"]])
        if not self.config.enabled:  # So that a guard that is turned on later does not doubt all this time.
            self.history.sound = self.state.step

    def read(self) -> Iterator[Skip]:
        """Wait for the steps noted so far, and yield those that were skipped. It decides nothing."""
        unread, self.unread = self.unread, {}
        rows = torch.stack(list(unread.values())).tolist() if unread else []
        for step, (loss, grad_norm, taken) in zip(unread, rows, strict=True):
            self.history.unlogged.add(loss)
            if not self.config.enabled:
                continue
            finite = math.isfinite(loss) and math.isfinite(grad_norm)
            self.history.recent = [*self.history.recent, (loss, grad_norm) if finite else None][-WINDOW:]
            if finite and self.history.level is None:  # The first step's, since even the second may have blown up.
                self.history.level = loss
            if not taken:
                self.state.skipped.append(step)
                yield Skip(step, self._reason(loss, grad_norm), loss, grad_norm)

    def summarise_losses(self) -> dict[str, float]:
        """The mean and the maximum loss of the steps read since the last call."""
        summary, self.history.unlogged = self.history.unlogged, LossSummary()
        return summary.metrics()

    def _reason(self, loss: float, grad_norm: float) -> str:
        if not math.isfinite(loss) or not math.isfinite(grad_norm) or self.history.limits is None:
            return "non-finite gradient" if math.isfinite(loss) else "non-finite loss"
        return "loss spike" if loss >= self.history.limits[0] else "gradient spike"

    def is_due(self, steps: int) -> bool:
        return self.config.enabled and (self.state.step % REVIEW_EVERY == 0 or self.state.step == steps)

    def review(self, steps: int) -> Trouble | None:
        """Set the limits for the steps to come, and judge those just read."""
        history, step, loss = self.history, self.state.step, self.loss()
        self._set_limits()
        if history.recent[-STUCK[1] :].count(None) >= STUCK[0]:
            return Trouble.STUCK
        ends_badly = step == steps and self.state.skipped[-1:] == [step]
        if (level := history.level) is None or math.isinf(loss):
            return Trouble.NOT_FINITE
        if loss > self.above(level) or ends_badly:
            return Trouble.RISE
        skips = sum(skipped > step - REVIEW_EVERY for skipped in self.state.skipped[-REVIEW_EVERY:])
        if loss <= self.above(level, 1 / 4) and skips < REVIEW_EVERY / 2:
            history.sound = max(history.sound, (step - 1) // REVIEW_EVERY * REVIEW_EVERY)
        history.level = min(loss, level * LEVEL_DRIFT)
        return None

    def loss(self) -> float:
        """The median since the last review."""
        return statistics.median(each[0] if each else math.inf for each in self.history.recent[-REVIEW_EVERY:])

    def accept(self) -> bool:
        """The weights are not to blame, so the loss is the data's. Return whether that is a new level."""
        loss, level = self.loss(), self.history.level
        if shifted := level is not None and self.above(level) < loss < math.inf:
            self.history.level = loss
        return shifted

    def above(self, loss: float, share: float = 1.0) -> float:
        """A loss higher by a share of `guard.loss_rise`. Near zero, a ratio would mean nothing."""
        return loss + share * self.config.loss_rise * max(1.0, loss)

    def detour(self) -> Position | None:
        """Where the data goes on after this step, if a rollback passes over what would come."""
        return {rollback.sound: rollback.position for rollback in self.history.rollbacks}.get(self.state.step)

    def tries(self) -> int:
        """The rollbacks that the run has not yet left well behind."""
        return sum(rollback.step + WINDOW > self.history.sound for rollback in self.history.rollbacks)

    def _set_limits(self) -> None:
        """From the ninth decile, skipped steps included: what lasts or recurs raises the limits, and is learned."""
        finite = list(filter(None, self.history.recent))
        if len(finite) >= LEAST_HISTORY:
            loss, grad_norm = (sorted(values)[-1 - len(finite) // 10] for values in zip(*finite, strict=True))
            factor = self.config.grad_norm_factor * max(1, SETTLING_STEPS / len(finite)) ** 2
            self.history.limits = self.above(loss), max(factor * grad_norm, sys.float_info.epsilon)
            self._send_limits()

    def _send_limits(self) -> None:
        for limit, value in zip(self.limits, self.history.limits or (math.inf, math.inf), strict=True):
            limit.fill_(value)
