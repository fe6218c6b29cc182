"""The steps at which a run saves besides its time-based saves, and the checkpoints that it keeps."""

import math

from llmtrain.checkpoint.retention import Retention
from llmtrain.config.resume import Settings, to_saved
from llmtrain.config.schema import Config
from llmtrain.training.guard.spikes import REVIEW_EVERY
from llmtrain.training.state import TrainState

ANCHORS_PER_RUN = 10
ANCHOR_SPACING = (50, 1000)


class SaveSchedule:
    """An anchor is a checkpoint that the guard may roll back to."""

    def __init__(self, config: Config, steps: int) -> None:
        self.config, self.steps = config.checkpoint, steps
        self.needs_no_checkpoint = [] if config.train.branch_from else [0]
        self.decay_start = decay_start(to_saved(config), steps)
        self.anchor_every = _anchor_every(config.checkpoint.every, steps) if config.guard.enabled else None

    def is_due(self, step: int) -> bool:
        periods = filter(None, (self.config.every, self.anchor_every))
        return self.is_milestone(step) or any(step % every == 0 for every in periods)

    def is_milestone(self, step: int) -> bool:
        every = self.config.milestone_every
        return step == self.decay_start or (every is not None and step % every == 0)

    def milestones_after(self, step: int, last: int) -> int:
        every, decay = self.config.milestone_every or last + 1, self.decay_start or 0
        return last // every - step // every + (step < decay <= last and decay % every != 0)

    def anchors(self, sound: int, saved: list[int]) -> list[int]:
        """Where to go back to, best first. A time-based checkpoint is used only if the step-based one is missing."""
        planned = self._anchor_before(sound)
        others = sorted((step for step in saved if step <= sound and step != planned), reverse=True)
        return [planned, *others] if planned in (*self.needs_no_checkpoint, *saved) else others

    def retention(self, state: TrainState, saved: list[int], shared: set[int]) -> Retention:
        spared = {*state.milestones, *shared}
        if self.anchor_every and state.step < self.steps:
            sound = state.guard.sound
            # The guard vouches for a step two reviews later at most, so these two may yet be needed.
            coming = {self._anchor_before(state.step - back) for back in (0, 2 * REVIEW_EVERY)}
            spared |= {*self.anchors(sound, saved)[:1], *(step for step in coming if step > sound)}
        return Retention(state.step, self.config.keep, frozenset(spared))

    def _anchor_before(self, step: int) -> int:
        return step - step % (self.anchor_every or 1)


def decay_start(settings: Settings, steps: int) -> int | None:
    """The last step at the peak learning rate. A cosine has none worth going back to."""
    last = math.floor(steps + 1 - settings["optim.decay_fraction"] * steps)
    decays = settings["optim.schedule"] == "wsd" and settings["optim.final_lr_fraction"] < 1
    return last if decays and last < steps else None


def _anchor_every(every: int | None, steps: int) -> int:
    """The user's own saves, if they are near enough to each other."""
    least, most = ANCHOR_SPACING
    if every is not None and every <= most:
        return every * math.ceil(2 * REVIEW_EVERY / every)
    return min(most, max(least, steps // ANCHORS_PER_RUN // least * least))
