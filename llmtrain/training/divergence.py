"""Tell damaged weights from harder data, and decide whether to roll back."""

import math
from pathlib import Path

from llmtrain.data import Row, ValidationSet
from llmtrain.monitor.recorder import Diverged
from llmtrain.runtime.pace import slowly
from llmtrain.training.evaluate import evaluate
from llmtrain.training.job import Job
from llmtrain.training.rollback import last_good, load_weights, roll_back
from llmtrain.training.spike_guard import Trouble


def rolled_back(job: Job, rows: list[Row]) -> bool:
    """Review the run, after a step on `rows`."""
    job.read_skips()
    if (trouble := job.guard.review(job.steps)) is None:
        return False
    with slowly("rolling back"):
        job.saver.wait()
        step, checkpoint = last_good(job)
        if step is None and trouble is not Trouble.RISE:
            raise Diverged(f"{_diagnosis(job, trouble)} No good checkpoint is left to go back to.")
        if step is not None and (trouble is Trouble.STUCK or _was_better(job, checkpoint, rows)):
            give_up = job.guard.tries() >= job.config.guard.rollbacks
            roll_back(job, step, checkpoint, trouble.value, _giving_up(job, trouble) if give_up else None)
            return True
    if job.guard.accept():
        job.recorder.shifted(job.state.step)
    return False


def _was_better(job: Job, checkpoint: Path | None, rows: list[Row]) -> bool:
    """Whether the earlier weights clearly beat today's, both on today's batch and on validation text.

    On text unlike any before, a model that has learned less may do better. On the validation text, a model that has
    turned to such text may do worse. Only damage makes it worse at both.
    """
    batch = [row for share in job.world.gather(rows) for row in share]
    validation = {name: ValidationSet(held.rows[: job.rows_per_step], 0) for name, held in job.validation.items()}

    def losses() -> list[float]:
        return [evaluate(job.stepper, sets)["val/loss"] for sets in ({"": ValidationSet(batch, 0)}, validation)]

    model = {name: shard for name, shard in job.stepper.tensors().items() if name.startswith("model.")}
    now, kept = losses(), {name: shard.local.to("cpu", copy=True) for name, shard in model.items()}
    load_weights(job, checkpoint, model)
    then = losses()
    for name, shard in model.items():
        shard.local.copy_(kept[name])
    return all(
        math.isfinite(old) and not new <= job.guard.above(old, 1 / 2) for new, old in zip(now, then, strict=True)
    )


def _diagnosis(job: Job, trouble: Trouble) -> str:
    history, step = job.state.history, job.state.step
    skipped = sum(each > history.sound for each in job.state.skipped)
    rise = f", from {history.level:.3g} to {job.guard.loss():.3g}" if trouble is Trouble.RISE else ""
    return (
        f"The run has diverged: {trouble.value}{rise}. Of steps {history.sound + 1} to {step}, {skipped} were skipped."
    )


def _giving_up(job: Job, trouble: Trouble) -> str:
    tried = f"{job.guard.tries()} rollbacks did not help. " if job.guard.tries() else ""
    return f"{_diagnosis(job, trouble)} {tried}Lower optim.lr, raise optim.warmup_steps, or look at the data."
