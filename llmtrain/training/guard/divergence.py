"""Decide whether a high loss comes from damaged weights or from harder data, and roll back damaged weights."""

import logging
import math
import random
from pathlib import Path
from typing import NamedTuple

from llmtrain.config.parallel import layout_of
from llmtrain.data import Row, ValidationSet
from llmtrain.errors import UserError
from llmtrain.monitor.recorder import Diverged
from llmtrain.runtime.phase import slow_phase
from llmtrain.step.build import weights
from llmtrain.training.evaluate import evaluate
from llmtrain.training.guard.rollback import last_good_checkpoint, load_weights, roll_back
from llmtrain.training.guard.spikes import REVIEW_EVERY, Guard, Symptom
from llmtrain.training.job import Job

SAMPLE_ROWS = 256
# Weights count as damaged if their loss exceeds the checkpoint's by this multiple of `guard.loss_rise`.
MARGIN = 1 / 2
# The margin after a change of settings, since a higher learning rate or a smaller batch is expected to raise the loss.
NEW_STAGE_MARGIN = 4


class Losses(NamedTuple):
    """The loss on one sample of text, with the current weights and with those of the last good checkpoint."""

    current: float
    saved: float


def roll_back_if_diverged(job: Job, rows: list[Row]) -> bool:
    """Check for divergence after a step on `rows`. Return whether it was rolled back."""
    job.log_skipped_steps()
    if (symptom := job.guard.review(job.steps)) is None:
        return False
    with slow_phase("rolling back"):
        job.saver.wait()
        step, checkpoint = last_good_checkpoint(job)
        if step is None and symptom is not Symptom.HIGH_LOSS:
            raise Diverged(f"{_diagnosis(job, symptom)} No good checkpoint is left to roll back to.")
        if step is not None and (symptom is Symptom.STUCK or _is_damaged(job, step, checkpoint, rows)):
            roll_back(job, step, checkpoint, symptom.value, _reason_to_give_up(job, symptom))
            return True
    if job.guard.accept_higher_loss():
        message = f"The loss rose at step {job.state.step}. The data is probably harder, so there is no rollback."
        job.recorder.message(logging.INFO, message)
        job.recorder.event("shift", step=job.state.step)
    return False


def _is_damaged(job: Job, step: int, checkpoint: Path | None, rows: list[Row]) -> bool:
    """Compare the current weights with the checkpoint's, on batches that were trained on after the checkpoint.

    Healthy training lowers the loss on those batches, however hard they are. Validation text is not enough: a model
    that moves on to a new topic can get worse at every other topic.
    """
    [latest] = _compare_with_checkpoint(job, checkpoint, [_sample_rows(job, [rows])])
    if latest.saved >= job.guard.plus_rise(latest.current, MARGIN):  # Most healthy runs stop here, and reread no data.
        return False
    samples = _reread_batches(job)
    if len(samples) == 1:  # The run or its current settings are too new to have earlier batches. Use validation text.
        samples.insert(0, [row for source in job.validation.values() for row in source.rows[:SAMPLE_ROWS]])
    stage_start = job.state.guard.stage_start or 0
    new_stage = step <= stage_start and (stage_start > 0 or job.config.train.init_from)
    margin = NEW_STAGE_MARGIN if new_stage else MARGIN
    return weights_are_to_blame(_compare_with_checkpoint(job, checkpoint, samples), job.guard, margin)


def weights_are_to_blame(samples: list[Losses], guard: Guard, margin: float = MARGIN) -> bool:
    """Whether the current weights are worse on every sample, and explain more of the rise than the data does."""
    oldest, latest = samples[0], samples[-1]
    rise_from_weights, rise_from_data = latest.current - latest.saved, latest.saved - oldest.saved
    return (
        all(sample.current > sample.saved for sample in samples)
        and oldest.current > guard.plus_rise(oldest.saved, margin)
        and rise_from_weights > rise_from_data
    )


def _compare_with_checkpoint(job: Job, checkpoint: Path | None, samples: list[list[Row]]) -> list[Losses]:
    """Evaluate each sample with both sets of weights, and then restore the current weights."""

    def losses() -> list[float]:
        values = (evaluate(job.stepper, {"": ValidationSet(rows, 0)})["val/loss"] for rows in samples)
        return [math.inf if math.isnan(loss) else loss for loss in values]

    model = weights(job.stepper.model)
    current, backup = losses(), {name: shard.local.to("cpu", copy=True) for name, shard in model.items()}
    load_weights(job, checkpoint)
    saved = losses()
    for name, shard in model.items():
        shard.local.copy_(backup[name])
    return [Losses(*pair) for pair in zip(current, saved, strict=True)]


def _reread_batches(job: Job) -> list[list[Row]]:
    """Return a sample of the batches after each recorded data position. The first is from before the loss rose."""
    samples = []
    try:
        for start, position in job.state.guard.positions:
            batches, next_review = [], (start // REVIEW_EVERY + 1) * REVIEW_EVERY
            for step in range(start, min(job.state.step, next_review)):
                if (jump := job.state.guard.data_jump(step)) or step == start:
                    job.stream = job.stream_at(jump or position)
                batches.append(job.world.on_all_ranks(lambda: job.stream.take(job.rows_per_step)))
            if batches:
                samples.append(_sample_rows(job, batches))
    except UserError:  # The data cannot be read. Save first, so that no step is lost.
        job.save()
        raise
    job.stream = job.stream_at(job.state.position)
    return samples


def _sample_rows(job: Job, batches: list[list[Row]]) -> list[Row]:
    """Sample from the global batches, given this rank's part of each. The result is independent of the layout."""
    layout, total = layout_of(job.config.parallel, job.world.size), len(batches) * job.rows_per_step
    rank, sampled_indices = (
        layout.data_rank(job.world.rank),
        set(random.Random(0).sample(range(total), min(total, SAMPLE_ROWS))),
    )
    by_global_index = {
        batch_index * job.rows_per_step + row_index * layout.data_ranks + rank: row
        for batch_index, rows in enumerate(batches)
        for row_index, row in enumerate(rows)
    }
    per_rank = job.world.gather({index: row for index, row in by_global_index.items() if index in sampled_indices})
    sampled_rows = {index: row for rows in per_rank for index, row in rows.items()}
    return [sampled_rows[index] for index in sorted(sampled_rows)]


def _diagnosis(job: Job, symptom: Symptom) -> str:
    last_good, baseline = job.state.guard.last_good_step, job.state.guard.baseline_loss
    skipped = sum(step > last_good for step in job.state.skipped)
    rise = f", from {baseline:.3g} to {job.guard.median_loss():.3g}" if symptom is Symptom.HIGH_LOSS else ""
    return (
        f"The run has diverged: {symptom.value}{rise}. "
        f"Of steps {last_good + 1} to {job.state.step}, {skipped} were skipped."
    )


def _reason_to_give_up(job: Job, symptom: Symptom) -> str | None:
    if (rollbacks := job.guard.recent_rollbacks()) < job.config.guard.rollbacks:
        return None
    tried = f"{rollbacks} rollback{'s' if rollbacks > 1 else ''} did not help. " if rollbacks else ""
    return f"{_diagnosis(job, symptom)} {tried}Lower optim.lr, raise optim.warmup_steps, or check the data."
