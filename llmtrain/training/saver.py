"""Save checkpoints in the background, one at a time."""

import copy
import logging
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace

import msgspec
import torch.distributed as dist
from rich.filesize import decimal

from llmtrain import __version__
from llmtrain.checkpoint.folders import remove_partials
from llmtrain.checkpoint.manager import CheckpointManager
from llmtrain.checkpoint.save import Snapshot
from llmtrain.config.resume import to_saved
from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.model.size import state_bytes
from llmtrain.monitor.recorder import Diverged
from llmtrain.runs.folder import RunFolder
from llmtrain.runs.lineage import CheckpointId
from llmtrain.runs.superseded import list_superseded
from llmtrain.runtime.background import in_background
from llmtrain.runtime.phase import slow_phase
from llmtrain.runtime.world import World
from llmtrain.step.stepper import Stepper
from llmtrain.training.save_schedule import SaveSchedule
from llmtrain.training.state import Saved, TrainState

log = logging.getLogger(__name__)

# A rank's status in `is_due`. The maximum over all ranks applies.
TIME_TO_SAVE, REMOTE_LOST, FAILED = 1, 2, 3


class Saver:
    """Saves checkpoints. All ranks call each method together. `background` is a separate process group for saves."""

    def __init__(
        self,
        stepper: Stepper,
        files: Mapping[str, bytes],
        manager: CheckpointManager,
        schedule: SaveSchedule,
        background: World,
    ) -> None:
        self.stepper, self.files, self.background = stepper, files, background
        self.manager, self.schedule = manager, schedule
        self.run_id = stepper.world.on_rank_zero(manager.run.identity).id
        self.saved_step = max(manager.steps(), default=0)
        self.saved_at = time.monotonic()
        self.parent: CheckpointId | None = None  # The parent of the next checkpoint.
        self.remote_lost = False
        self.snapshot: Snapshot | None = None
        self.writing: Future[None] | None = None

    def begin(self, state: TrainState, parent: Saved | None) -> None:
        """Prepare for training. A new branch saves its first checkpoint. A resume finishes pruning and uploading."""
        schedule = self.schedule
        if state.step < (schedule.decay_start or schedule.steps):
            state.decay_start = None  # The learning rate is at its peak, perhaps again after lengthening.
        elif state.decay_start is None and schedule.decay_start and state.step < schedule.steps:
            state.decay_start = state.step  # The run was shortened, so the decay starts here.
            if state.step not in state.milestones:
                state.milestones.append(state.step)
        if not schedule.rollback_targets(state.guard.last_good_step, self.manager.steps()):
            state.guard.last_good_step = state.step  # There is no earlier checkpoint to roll back to.
        self.set_parent(parent)
        if state.step > self.saved_step:
            self.save(state)
        elif state.step and self.background.is_rank_zero:
            self.prune(state)

    def set_parent(self, parent: Saved | None) -> None:
        """Make this checkpoint the parent of the next one."""
        self.parent = CheckpointId(parent.train.step, parent.history) if parent else None

    def is_due(self, step: int) -> bool:
        """Whether to save after this step. This also raises the error of a background save that has failed."""
        minutes, writing = self.schedule.config.minutes, self.writing
        overdue = minutes is not None and time.monotonic() - self.saved_at >= 60 * minutes
        failed = writing is not None and writing.done() and writing.exception() is not None
        local_status = max(FAILED * failed, REMOTE_LOST * bool(self.manager.conflict), TIME_TO_SAVE * overdue)
        status = self.stepper.world.max(local_status)
        if status == FAILED:
            self.wait()
        self.remote_lost = status == REMOTE_LOST
        return status in (TIME_TO_SAVE, REMOTE_LOST) or self.schedule.is_due(step)

    def check_remote(self) -> None:
        """Raise if this job may no longer write to its remote. `is_due` first triggers a local save."""
        if self.remote_lost and (conflict := self.stepper.world.on_rank_zero(lambda: self.manager.conflict)):
            raise conflict

    @slow_phase("saving")
    def save(self, state: TrainState) -> None:
        """Start a background save, and return as soon as the state has been copied to CPU memory."""
        if state.step == self.saved_step:
            return
        start_time, stepper = time.monotonic(), self.stepper
        self.wait()
        if self.schedule.is_milestone(state.step) and state.step not in state.milestones:
            state.milestones.append(state.step)
        if state.step == self.schedule.decay_start:
            state.decay_start = state.step
        custom_state, tensors = stepper.custom_state(), stepper.tensors()
        if self.snapshot and not self.snapshot.matches(tensors):  # A custom optimizer may add state at any step.
            self.snapshot = None
        self.snapshot = snapshot = self.snapshot or Snapshot(tensors, self.background)
        snapshot.take(tensors)
        settings, auto_settings = to_saved(stepper.config), stepper.runtime.to_save()
        saved = Saved(
            copy.deepcopy(state),
            settings,
            stepper.model.fused_parts(),
            auto_settings,
            self.run_id,
            __version__,
            self.schedule.steps,
            self.manager.started_lineage.current.id,
            self.parent,
        )
        self.set_parent(saved)
        self.saved_step, self.saved_at = state.step, time.monotonic()
        paused_s = self.saved_at - start_time
        self.writing = in_background(lambda: self._write(snapshot, saved, custom_state, paused_s), "save")

    def _write(self, snapshot: Snapshot, saved: Saved, custom_state: dict[str, str | None], paused_s: float) -> None:
        run, step = self.manager.run, saved.train.step
        if not snapshot.is_finite():  # Saving it would prune a healthy checkpoint.
            message = f"Step {step} was not saved: the weights or the optimizer's state are not finite."
            if step == saved.steps or not self.stepper.config.guard.enabled:
                raise Diverged(f"The run has diverged. {message} Lower optim.lr, with guard.enabled=true.")
            if self.background.is_rank_zero:
                log.warning(message)
            return
        snapshot.save(run, run.checkpoint(step), self.files, msgspec.to_builtins(saved) | custom_state)
        if self.background.is_rank_zero:
            run.mark_saved(saved.history)
            run.record("save", step=step, history=saved.history, held_up_s=round(paused_s, 4))
            self.prune(saved.train)

    def prune(self, state: TrainState) -> None:
        """Delete the checkpoints that are no longer needed. Called only on rank 0."""
        manager = self.manager
        manager.prune(self.schedule.retention(state, manager.known_steps(), manager.started_lineage.shared_steps()))

    @slow_phase("saving")
    def wait(self) -> None:
        writing, self.writing = self.writing, None
        if writing is not None:
            writing.result()


@contextmanager
def saving(
    stepper: Stepper, files: Mapping[str, bytes], manager: CheckpointManager, schedule: SaveSchedule
) -> Iterator[Saver]:
    """Yield a `Saver`. Leaving the block waits until the last save is on disk."""
    world = stepper.world
    background = replace(world, control=dist.new_group(backend="gloo")) if world.control else world
    saver = Saver(stepper, files, manager, schedule, background)
    try:
        yield saver
    except BaseException:
        with suppress(Exception):  # Report the original error.
            saver.wait()
        raise
    saver.wait()


def check_space(config: Config, schedule: SaveSchedule, state: TrainState, run: RunFolder) -> None:
    """Refuse to start if the disk cannot hold the peak number of checkpoints."""
    run.write(lambda: remove_partials(run.checkpoints_folder))
    step, last = state.step, min(schedule.steps, config.train.stop_at or schedule.steps)
    num_kept = config.checkpoint.keep + (schedule.rollback_every is not None and schedule.rollback_every < last)
    # A new checkpoint is written before an old one is pruned.
    num_prunable = 1 + max(0, num_kept - len(set(run.saved_steps()) - set(state.milestones)))
    if config.checkpoint.minutes is None:
        periods = filter(None, (config.checkpoint.every, schedule.rollback_every))
        num_prunable = min(num_prunable, 1 + sum((last - 1) // every - step // every for every in periods))
    count = min(last - step, num_prunable + schedule.milestones_after(step, last))
    size, free = state_bytes(config), run.free_bytes()
    if count * size > free:
        set_aside = " `llmtrain status` lists set-aside checkpoints that you may no longer need."
        raise UserError(
            f"run.dir: checkpoints will need {decimal(count * size)} more ({count} of {decimal(size)}), and "
            f"{run.path} has {decimal(free)} free. Free some space, choose another run.dir, lower checkpoint.keep, "
            "or raise checkpoint.milestone_every." + set_aside * bool(list_superseded(run))
        )
