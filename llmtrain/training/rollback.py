"""Take a run with damaged weights back to its last good checkpoint."""

import logging
from pathlib import Path

from llmtrain.checkpoint.restore import restore
from llmtrain.monitor.recorder import Diverged
from llmtrain.runtime.shards import Shard
from llmtrain.training.build import weights
from llmtrain.training.continuing import open_origin
from llmtrain.training.guard_state import Rollback
from llmtrain.training.initialise import initialise
from llmtrain.training.job import Job
from llmtrain.training.state import TrainState, read_saved
from llmtrain.training.timeline import Journal, write_journal

log = logging.getLogger(__name__)


def last_good(job: Job) -> tuple[int | None, Path | None]:
    """Step 0 needs no checkpoint."""
    saver = job.saver
    for step in saver.calendar.anchors(job.state.history.sound, saver.shelf.steps()):
        if step == 0:
            return 0, None
        if checkpoint := saver.shelf.whole(step):
            return step, checkpoint
    return None, None


def load_weights(job: Job, checkpoint: Path | None, tensors: dict[str, Shard]) -> None:
    if checkpoint:
        job.world.together(lambda: restore(checkpoint, tensors))
        return
    for shard in tensors.values():
        shard.local.zero_()
    shards = weights(job.stepper.model)
    if origin := open_origin(job.config, job.world):
        job.world.together(lambda: origin.fill(shards))
    else:
        initialise(job.stepper.model, shards, job.config.run.seed)


def roll_back(job: Job, step: int, checkpoint: Path | None, reason: str, giving_up: str | None) -> None:
    """A run that gives up goes back too, so that no later start takes up its bad weights."""
    bad, saver, sound = job.state, job.saver, job.state.history.sound
    rollbacks = [*bad.history.rollbacks, Rollback(bad.step, step, sound, job.stream.position)]
    job.recorder.event("rollback", step=bad.step, to=step, passed_over=[sound + 1, bad.step], reason=reason)
    job.world.on_first(lambda: write_journal(job.run, Journal(rollbacks, job.config.checkpoint.from_step)))

    state = job.world.on_first(lambda: read_saved(checkpoint).train if checkpoint else TrainState())
    state.history.include(rollbacks)
    saver.shelf.go_back(saver.calendar.retention(state, saver.shelf.steps()))
    saver.saved_step = step
    if giving_up:
        raise Diverged(f"{giving_up} With run.dir={job.run.path} the run goes on from step {step}.")
    job.recorder.rolled_back(bad.step, step, sound, reason)
    load_weights(job, checkpoint, job.stepper.tensors())
    job.return_to(state)
