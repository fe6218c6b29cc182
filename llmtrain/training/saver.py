"""Saves in the background, one at a time."""

import copy
import logging
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace

import msgspec
import torch.distributed as dist
from rich.filesize import decimal

from llmtrain import __version__
from llmtrain.checkpoint.manager import CheckpointManager
from llmtrain.checkpoint.save import Snapshot, clear_leftovers
from llmtrain.config.resume import to_saved
from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.model.size import state_bytes
from llmtrain.monitor.recorder import Diverged
from llmtrain.runs.folder import RunFolder
from llmtrain.runs.lineage import CheckpointId, root_id
from llmtrain.runs.superseded import list_superseded
from llmtrain.runtime.phase import slow_phase
from llmtrain.runtime.world import World
from llmtrain.step.stepper import Stepper
from llmtrain.training.save_schedule import SaveSchedule
from llmtrain.training.state import Saved, TrainState

log = logging.getLogger(__name__)

LATE, REMOTE_LOST, FAILED = 1, 2, 3


class Saver:
    """All ranks call each method together. `background` is the same ranks, with a group that only the saves use."""

    def __init__(
        self,
        stepper: Stepper,
        files: Mapping[str, bytes],
        manager: CheckpointManager,
        schedule: SaveSchedule,
        background: World,
    ) -> None:
        self.stepper, self.files, self.manager, self.schedule, self.background = (
            stepper,
            files,
            manager,
            schedule,
            background,
        )
        self.run_id = stepper.world.on_rank_zero(manager.run.identity).id
        self.saved_step = max(manager.steps(), default=0)
        self.saved_at = time.monotonic()
        self.parent: CheckpointId | None = None  # Of the next checkpoint.
        self.remote_lost = False
        self.snapshot: Snapshot | None = None
        self.writing: Future[None] | None = None

    def begin(self, state: TrainState, parent: Saved | None) -> None:
        """A branch saves what it began with. Any other start does the pruning and the upload that a kill cut short."""
        schedule = self.schedule
        if state.step < (schedule.decay_start or schedule.steps):  # Lengthened: it is at its peak again.
            state.decay_start = None
        elif state.decay_start is None and schedule.decay_start and state.step < schedule.steps:
            state.decay_start = state.step  # Shortened: the learning rate leaves its peak here.
            state.milestones += [state.step] * (state.step not in state.milestones)
        if not schedule.anchors(state.guard.sound, self.manager.steps()):  # There is nothing earlier to trust.
            state.guard.sound = state.step
        self.follow(parent)
        if state.step > self.saved_step:
            self.save(state)
        elif state.step and self.background.is_rank_zero:
            self.prune(state)

    def follow(self, parent: Saved | None) -> None:
        """Training continues from this checkpoint."""
        self.parent = CheckpointId(parent.train.step, parent.history or root_id(parent.run_id)) if parent else None

    def is_due(self, step: int) -> bool:
        """It raises here if the save in the background has failed."""
        minutes, writing = self.schedule.config.minutes, self.writing
        late = minutes is not None and time.monotonic() - self.saved_at >= 60 * minutes
        failed = writing is not None and writing.done() and writing.exception() is not None
        agreed = self.stepper.world.max(max(FAILED * failed, REMOTE_LOST * bool(self.manager.conflict), LATE * late))
        if agreed == FAILED:
            self.wait()
        self.remote_lost = agreed == REMOTE_LOST
        return agreed in (LATE, REMOTE_LOST) or self.schedule.is_due(step)

    def check_remote(self) -> None:
        """End a job that may no longer write to its remote, after the save that `is_due` asked for."""
        if self.remote_lost and (conflict := self.stepper.world.on_rank_zero(lambda: self.manager.conflict)):
            raise conflict

    @slow_phase("saving")
    def save(self, state: TrainState) -> None:
        """Return once the state is copied."""
        if state.step == self.saved_step:
            return
        began, stepper = time.monotonic(), self.stepper
        self.wait()
        if self.schedule.is_milestone(state.step) and state.step not in state.milestones:
            state.milestones.append(state.step)
        if state.step == self.schedule.decay_start:
            state.decay_start = state.step
        custom_state, tensors = stepper.custom_state(), stepper.tensors()
        if self.snapshot and not self.snapshot.fits(tensors):  # A custom optimizer may add state at any step.
            self.snapshot = None
        self.snapshot = snapshot = self.snapshot or Snapshot(tensors, self.background)
        snapshot.take(tensors)
        settings, fitted = to_saved(stepper.config), stepper.runtime.to_save()
        saved = Saved(
            copy.deepcopy(state),
            settings,
            stepper.model.fused_parts(),
            fitted,
            self.run_id,
            __version__,
            self.schedule.steps,
            self.manager.started_lineage.current.id,
            self.parent,
        )
        self.follow(saved)
        self.saved_step, self.saved_at = state.step, time.monotonic()
        held_up = self.saved_at - began
        self.writing = writing = Future[None]()

        def work() -> None:
            try:
                self._write(snapshot, saved, custom_state, held_up)
                writing.set_result(None)
            except BaseException as error:
                writing.set_exception(error)

        threading.Thread(target=work, name="save", daemon=True).start()

    def _write(self, snapshot: Snapshot, saved: Saved, custom_state: dict[str, str | None], held_up: float) -> None:
        run, step = self.manager.run, saved.train.step
        if not snapshot.is_finite():  # It must not push out the healthy ones.
            message = f"Step {step} was not saved: the weights or the optimizer's state are not finite."
            if step == saved.steps or not self.stepper.config.guard.enabled:
                raise Diverged(f"The run has diverged. {message} Lower optim.lr, with guard.enabled=true.")
            if self.background.is_rank_zero:
                log.warning(message)
            return
        snapshot.save(run, run.checkpoint(step), self.files, msgspec.to_builtins(saved) | custom_state)
        if self.background.is_rank_zero:
            run.note_save(saved.history)
            run.record("save", step=step, history=saved.history, held_up_s=round(held_up, 4))
            self.prune(saved.train)

    def prune(self, state: TrainState) -> None:
        """On rank 0 only."""
        self.manager.prune(
            self.schedule.retention(state, self.manager.known_steps(), self.manager.started_lineage.shared_steps())
        )

    @slow_phase("saving")
    def wait(self) -> None:
        writing, self.writing = self.writing, None
        if writing is not None:
            writing.result()


@contextmanager
def saving(
    stepper: Stepper, files: Mapping[str, bytes], manager: CheckpointManager, schedule: SaveSchedule
) -> Iterator[Saver]:
    """The block ends only once the last save is on disk."""
    world = stepper.world
    background = replace(world, control=dist.new_group(backend="gloo")) if world.control else world
    saver = Saver(stepper, files, manager, schedule, background)
    try:
        yield saver
    except BaseException:
        with suppress(Exception):  # The first error is the cause.
            saver.wait()
        raise
    saver.wait()


def check_space(config: Config, schedule: SaveSchedule, state: TrainState, run: RunFolder) -> None:
    """Refuse a disk that cannot hold the most checkpoints that will be there at once."""
    run.write(lambda: clear_leftovers(run.checkpoints_folder))
    step, last = state.step, min(schedule.steps, config.train.stop_at or schedule.steps)
    kept = config.checkpoint.keep + (schedule.anchor_every is not None and schedule.anchor_every < last)
    rotating = 1 + max(0, kept - len(set(run.saved_steps()) - set(state.milestones)))  # One is written before one goes.
    if config.checkpoint.minutes is None:
        periods = filter(None, (config.checkpoint.every, schedule.anchor_every))
        rotating = min(rotating, 1 + sum((last - 1) // every - step // every for every in periods))
    count = min(last - step, rotating + schedule.milestones_after(step, last))
    size, free = state_bytes(config), run.free_bytes()
    if count * size > free:
        set_aside = " `llmtrain status` lists set-aside checkpoints that you may no longer need."
        raise UserError(
            f"run.dir: checkpoints will need {decimal(count * size)} more ({count} of {decimal(size)}), and "
            f"{run.path} has {decimal(free)} free. Make room, choose another run.dir, lower checkpoint.keep, "
            "or raise checkpoint.milestone_every." + set_aside * bool(list_superseded(run))
        )
