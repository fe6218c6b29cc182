"""The steps at which a run saves, apart from its time-based saves, and which checkpoints it keeps."""

import math

from llmtrain.checkpoint.folders import Retention
from llmtrain.config.resume import Settings, to_saved
from llmtrain.config.schema import Config
from llmtrain.training.guard.spikes import REVIEW_EVERY
from llmtrain.training.state import TrainState

ROLLBACK_POINTS_PER_RUN = 10
ROLLBACK_SPACING = (50, 1000)  # The smallest and largest automatic interval, in steps.


class SaveSchedule:
    """With the guard on, a run also saves at regular rollback points."""

    def __init__(self, config: Config, steps: int) -> None:
        self.config, self.steps = config.checkpoint, steps
        self.needs_no_checkpoint = [] if config.train.branch_from else [0]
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
        planned = self._rollback_point_before(last_good)
        others = sorted((step for step in saved if step <= last_good and step != planned), reverse=True)
        return [planned, *others] if planned in (*self.needs_no_checkpoint, *saved) else others

    def retention(self, state: TrainState, saved: list[int], shared: set[int]) -> Retention:
        protected = {*state.milestones, *shared}
        if self.rollback_every and state.step < self.steps:
            last_good = state.guard.last_good_step
            # The guard takes up to two reviews to confirm that a step is good, so these may still be needed.
            upcoming = {self._rollback_point_before(state.step - back) for back in (0, 2 * REVIEW_EVERY)}
            protected |= {
                *self.rollback_targets(last_good, saved)[:1],
                *(step for step in upcoming if step > last_good),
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
    """Reuse the saves from `checkpoint.every` if they are frequent enough."""
    least, most = ROLLBACK_SPACING
    if every is not None and every <= most:
        return every * math.ceil(2 * REVIEW_EVERY / every)
    return min(most, max(least, steps // ROLLBACK_POINTS_PER_RUN // least * least))
