"""The schedule of step-based checkpoints, and the rules for which checkpoints to keep."""

import math

from llmtrain.checkpoint.folders import Retention
from llmtrain.config.resume import Settings, to_saved
from llmtrain.config.schema import Config
from llmtrain.training.guard.spikes import REVIEW_EVERY
from llmtrain.training.state import TrainState

ROLLBACK_POINTS_PER_RUN = 10
ROLLBACK_SPACING = (50, 1000)  # The smallest and largest automatic interval, in steps.


class SaveSchedule:
    """The steps to save at. With `guard.enabled`, these include regular checkpoints to roll back to."""

    def __init__(self, config: Config, steps: int) -> None:
        self.config, self.steps = config.checkpoint, steps
        # A rollback to step 0 recreates the initial weights, so it needs no checkpoint.
        self.recreatable_steps = [] if config.train.branch_from else [0]
        self.decay_start = decay_start(to_saved(config), steps)
        self.rollback_every = _rollback_interval(config.checkpoint.every, steps) if config.guard.enabled else None

    def is_due(self, step: int) -> bool:
        periods = filter(None, (self.config.every, self.rollback_every))
        return self.is_milestone(step) or any(step % every == 0 for every in periods)

    def is_milestone(self, step: int) -> bool:
        every = self.config.milestone_every
        return step == self.decay_start or (every is not None and step % every == 0)

    def milestones_after(self, step: int, last: int) -> int:
        every, decay = self.config.milestone_every or last + 1, self.decay_start or 0
        return last // every - step // every + (step < decay <= last and decay % every != 0)

    def rollback_targets(self, last_good: int, saved: list[int]) -> list[int]:
        """The steps to roll back to, best first.

        A time-based checkpoint is used only if the step-based one is missing.
        """
        scheduled_step = self._rollback_point_before(last_good)
        other_steps = sorted((step for step in saved if step <= last_good and step != scheduled_step), reverse=True)
        return [scheduled_step, *other_steps] if scheduled_step in (*self.recreatable_steps, *saved) else other_steps

    def retention(self, state: TrainState, saved: list[int], shared: set[int]) -> Retention:
        protected = {*state.milestones, *shared}
        if self.rollback_every and state.step < self.steps:
            last_good = state.guard.last_good_step
            # The guard confirms a step as good up to two reviews later, so recent rollback points may still be needed.
            recent_points = {self._rollback_point_before(state.step - back) for back in (0, 2 * REVIEW_EVERY)}
            protected |= {
                *self.rollback_targets(last_good, saved)[:1],
                *(step for step in recent_points if step > last_good),
            }
        return Retention(state.step, self.config.keep, frozenset(protected))

    def _rollback_point_before(self, step: int) -> int:
        return step - step % (self.rollback_every or 1)


def decay_start(settings: Settings, steps: int) -> int | None:
    """The last step at the peak learning rate. None if the schedule has no stable phase followed by a decay."""
    last = math.floor(steps + 1 - settings["optim.decay_fraction"] * steps)
    decays = settings["optim.schedule"] == "wsd" and settings["optim.final_lr_fraction"] < 1
    return last if decays and last < steps else None


def _rollback_interval(every: int | None, steps: int) -> int:
    """The number of steps between rollback points. It is a multiple of `checkpoint.every` if that is small enough."""
    min_interval, max_interval = ROLLBACK_SPACING
    if every is not None and every <= max_interval:
        return every * math.ceil(2 * REVIEW_EVERY / every)
    return min(max_interval, max(min_interval, steps // ROLLBACK_POINTS_PER_RUN // min_interval * min_interval))
