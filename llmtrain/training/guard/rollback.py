"""Roll a run with damaged weights back to its last good checkpoint."""

import logging
from pathlib import Path

from llmtrain.checkpoint.restore import restore
from llmtrain.config.resume import to_saved, with_saved_values
from llmtrain.monitor.recorder import Diverged
from llmtrain.runs.lineage import Reason
from llmtrain.step.build import weights
from llmtrain.step.initialise import initialise
from llmtrain.training.guard.state import Rollback
from llmtrain.training.job import Job
from llmtrain.training.resume.history import fork
from llmtrain.training.resume.pretrained import open_init_model
from llmtrain.training.resume.start_point import apply_changes
from llmtrain.training.state import TrainState, read_saved


def last_good_checkpoint(job: Job) -> tuple[int | None, Path | None]:
    """Return the last good checkpoint's step and path. Step 0 has no path: the initial weights can be recreated."""
    manager = job.saver.manager
    for step in job.saver.schedule.rollback_targets(job.state.guard.last_good_step, manager.steps()):
        if (checkpoint := manager.get(step) if step else None) or step == 0:
            manager.set_aside_damaged()
            return step, checkpoint
    return None, None


def load_weights(job: Job, checkpoint: Path | None) -> None:
    """Load the checkpoint's weights, or without one, recreate the weights that the run started from."""
    shards = weights(job.stepper.model)
    if checkpoint:
        job.world.on_all_ranks(lambda: restore(checkpoint, {f"model.{name}": shard for name, shard in shards.items()}))
    elif origin := open_init_model(job.config, job.world):
        job.world.on_all_ranks(lambda: origin.fill(shards))
    else:
        initialise(job.stepper.model, shards, job.config.run.seed)


def roll_back(job: Job, step: int, checkpoint: Path | None, reason: str, fatal_error: str | None) -> None:
    """Roll back even if there is a `fatal_error` to raise, so that no later start resumes from the damaged weights."""
    damaged_state, saver, run, last_good = job.state, job.saver, job.run, job.state.guard.last_good_step
    saved = job.world.on_rank_zero(lambda: read_saved(checkpoint) if checkpoint else None)
    state, saved_settings = (saved.train, saved.settings) if saved else (TrainState(), to_saved(job.config))
    state.guard.add_rollbacks(
        [*damaged_state.guard.rollbacks, Rollback(damaged_state.step, step, last_good, job.stream.position)]
    )
    apply_changes(state, saved_settings, job.inputs)

    skipped, old_history = [last_good + 1, damaged_state.step], saver.manager.started_lineage.current.id
    job.recorder.event(
        "rollback", step=damaged_state.step, to=step, passed_over=skipped, reason=reason, set_aside=old_history
    )
    with job.recorder.paused():
        saver.manager.switch(fork(saver.manager, state, job.inputs), Reason.ROLLED_BACK)
        job.world.on_rank_zero(lambda: run.rewind_logs(step))
        job.world.on_rank_zero(lambda: run.write_config(job.config, with_saved_values(job.config, saved_settings)))
    saver.saved_step = step
    saver.set_parent(saved)
    if fatal_error:
        raise Diverged(f"{fatal_error} With run.dir={run.path} the run resumes from step {step}.")
    job.recorder.message(
        logging.WARNING,
        f"At step {damaged_state.step}, {reason}. Rolling back to step {step}, "
        f"and skipping the batches of steps {last_good + 1} to {damaged_state.step}.",
    )
    if checkpoint:
        job.world.on_all_ranks(lambda: job.stepper.restore(checkpoint))
    else:
        job.stepper.reset_training_state()
        load_weights(job, None)
    job.load_state(state)
