"""Skip steps with a bad gradient, and detect a loss that stays high.

A high loss alone never causes a skip, because the model has the most to learn from a hard batch.

Each skip is decided on the device from two thresholds, so a step needs no host sync. Every `REVIEW_EVERY` steps there
is a review, in which the host updates the thresholds and checks for divergence. Reviews happen at fixed steps and use
values that all ranks share, so no decision depends on the rank, on timing or on a resume.
"""

import math
import statistics
import sys
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from llmtrain.config.schema import GuardConfig
from llmtrain.step.stepper import Report
from llmtrain.training.guard.state import LossSummary
from llmtrain.training.state import TrainState

REVIEW_EVERY = 10
RECENT_STEPS = 100
MIN_STEPS = 8  # There are no thresholds until this many steps were finite.
SETTLING_STEPS = 20  # Gradients can grow fast at first, so their threshold is higher for this many steps.
STUCK_STEPS, STUCK_OUT_OF = 16, 20  # The run is stuck if 16 of the last 20 steps were not finite.
BASELINE_DRIFT = 1.001  # The baseline loss's maximum growth per review, for text that slowly gets harder.
PEAK_DECAY = 0.99  # The decay of the peak gradient norm per review: a half-life of about 700 steps.


class Skip(NamedTuple):
    step: int
    reason: str
    loss: float
    grad_norm: float


class Symptom(Enum):
    STUCK = "the loss or its gradient stays non-finite"
    NOT_FINITE = "the loss or its gradient is mostly non-finite"
    HIGH_LOSS = "the loss has risen and stays high"


class Guard:
    def __init__(self, config: GuardConfig, train: TrainState, device: torch.device) -> None:
        self.config = config
        # The loss above which a batch counts as hard, and the gradient norm above which any other batch is skipped.
        # Updated in place, because a CUDA graph holds its address. In fp64, so that it equals the host's copy exactly.
        self.thresholds = torch.empty(2, dtype=torch.float64, device=device)
        self.load_state(train)

    def load_state(self, train: TrainState) -> None:
        self.train, self.state = train, train.guard
        self.pending: dict[int, Tensor] = {}  # The steps whose results are still on the device.
        self.state.positions = self.state.positions or [(train.step, train.position)]
        if self.state.stage_start is None:
            self.state.stage_start = train.step
        self._copy_thresholds_to_device()

    def should_apply(self, loss: Tensor, grad_norm: Tensor) -> Tensor:
        """Return 1 to apply the update, or 0 to skip it. An applied update can raise the gradient norm's threshold."""
        if not self.config.enabled:
            return torch.ones_like(grad_norm)
        hard_batch_loss, max_grad_norm = self.thresholds
        applied: Tensor = (loss + grad_norm).isfinite() & ((loss > hard_batch_loss) | (grad_norm < max_grad_norm))
        max_grad_norm.clamp_(min=torch.where(applied, self.config.grad_norm_factor * grad_norm.double(), 0))
        return applied.float()

    def record_step(self, report: Report) -> None:
        self.pending[self.train.step] = torch.stack([report["loss"], report["grad_norm"], report["applied"]])
        if not self.config.enabled:  # If the guard is turned on later, it starts afresh and trusts these steps.
            self.state.last_good_step = self.train.step
            self.state.settings_changed(data=True)

    def sync(self) -> Iterator[Skip]:
        """Copy the pending steps' results to the host, and yield the steps that were skipped."""
        state, pending, self.pending = self.state, self.pending, {}
        results = torch.stack(list(pending.values())).tolist() if pending else []
        for step, (loss, grad_norm, applied) in zip(pending, results, strict=True):
            state.unlogged.add(loss)
            if not self.config.enabled:
                continue
            finite = math.isfinite(loss) and math.isfinite(grad_norm)
            state.recent = [*state.recent, (loss, grad_norm) if finite else None][-RECENT_STEPS:]
            # The first finite loss is the baseline, since the run may have diverged by the second step.
            if finite and state.baseline_loss is None:
                state.baseline_loss = loss
            if applied:
                self._raise_peak(grad_norm)
            else:
                self.train.skipped.append(step)
                not_finite = "non-finite gradient" if math.isfinite(loss) else "non-finite loss"
                yield Skip(step, "gradient spike" if finite else not_finite, loss, grad_norm)

    def summarise_losses(self) -> dict[str, float]:
        """Return the mean and the maximum loss of the steps synced since the last call."""
        summary, self.state.unlogged = self.state.unlogged, LossSummary()
        return summary.metrics()

    def review_is_due(self, total_steps: int) -> bool:
        return self.config.enabled and (self.train.step % REVIEW_EVERY == 0 or self.train.step == total_steps)

    def review(self, total_steps: int) -> Symptom | None:
        """Update the thresholds, and look for divergence in the steps that were just synced."""
        state, step, loss = self.state, self.train.step, self.median_loss()
        self._update_thresholds()
        self._record_data_position()
        if state.recent[-STUCK_OUT_OF:].count(None) >= STUCK_STEPS:
            return Symptom.STUCK
        if (baseline := state.baseline_loss) is None or math.isinf(loss):
            return Symptom.NOT_FINITE
        # The median hides damage in the last few steps, and at the end of the run no later review will catch it.
        ends_high = step == total_steps and self._latest_losses()[-1] > self.plus_rise(baseline)
        if loss > self.plus_rise(baseline) or ends_high:
            return Symptom.HIGH_LOSS
        if loss <= self.plus_rise(baseline, 1 / 4) and self._num_latest_skips() < REVIEW_EVERY / 2:
            state.last_good_step = max(state.last_good_step, _previous_review(step))
        state.baseline_loss = min(loss, baseline * BASELINE_DRIFT)
        return None

    def median_loss(self) -> float:
        return statistics.median(self._latest_losses())

    def accept_higher_loss(self) -> bool:
        """Make the current loss the baseline, if it is much higher. Return whether it was."""
        loss, baseline = self.median_loss(), self.state.baseline_loss
        if shifted := baseline is not None and self.plus_rise(baseline) < loss < math.inf:
            self.state.baseline_loss = loss
        return shifted

    def plus_rise(self, loss: float, multiple: float = 1.0) -> float:
        """Return `loss` plus the fraction `multiple * guard.loss_rise` of itself, or of 1 if `loss` is below 1."""
        return loss + multiple * self.config.loss_rise * max(1.0, loss)

    def recent_rollbacks(self) -> int:
        """Count the rollbacks that have not yet been followed by `RECENT_STEPS` good steps."""
        return sum(rollback.step + RECENT_STEPS > self.state.last_good_step for rollback in self.state.rollbacks)

    def _raise_peak(self, grad_norm: float) -> None:
        """Mirror the device's threshold update on the host, so that a resume starts with the same threshold."""
        self.state.peak_grad_norm = max(self.state.peak_grad_norm, grad_norm)
        if self.state.thresholds:
            hard_batch_loss, max_grad_norm = self.state.thresholds
            self.state.thresholds = hard_batch_loss, max(max_grad_norm, self.config.grad_norm_factor * grad_norm)

    def _latest_losses(self) -> list[float]:
        return [entry[0] if entry else math.inf for entry in self.state.recent[-REVIEW_EVERY:]]

    def _num_latest_skips(self) -> int:
        return sum(step > self.train.step - REVIEW_EVERY for step in self.train.skipped[-REVIEW_EVERY:])

    def _record_data_position(self) -> None:
        """Keep the positions at the last three reviews, and the first position at or after the last good step."""
        step = self.train.step
        positions = [*self.state.positions, (step, self.train.position)]
        first = min((start for start, _ in positions if start >= self.state.last_good_step), default=step)
        oldest = _previous_review(step) - REVIEW_EVERY
        self.state.positions = [(start, at) for start, at in positions if start == first or start >= oldest]

    def _update_thresholds(self) -> None:
        """Recompute the thresholds.

        Skipped spikes raise the peak gradient norm, so large gradients that keep recurring soon stop being skipped.
        """
        state, latest = self.state, self.state.recent[-REVIEW_EVERY:]
        num_spikes = self._num_latest_skips() - latest.count(None)
        state.peak_grad_norm *= 2 if num_spikes > 0 else PEAK_DECAY
        if num_spikes == REVIEW_EVERY:
            state.peak_grad_norm = max(state.peak_grad_norm, statistics.median(entry[1] for entry in latest if entry))
        losses = [entry[0] for entry in state.recent if entry]
        if len(losses) >= MIN_STEPS:
            hard_batch_loss = min(max(losses), self.plus_rise(statistics.median(losses)))
            factor = self.config.grad_norm_factor * max(1, SETTLING_STEPS / len(losses)) ** 2
            state.thresholds = hard_batch_loss, max(factor * state.peak_grad_norm, sys.float_info.epsilon)
            self._copy_thresholds_to_device()

    def _copy_thresholds_to_device(self) -> None:
        self.thresholds.copy_(torch.tensor(self.state.thresholds or (math.inf, math.inf), dtype=torch.float64))


def _previous_review(step: int) -> int:
    return (step - 1) // REVIEW_EVERY * REVIEW_EVERY
