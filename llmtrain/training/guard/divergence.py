"""Tell damaged weights from harder data, and decide whether to roll back."""

import math
import random
from pathlib import Path
from typing import NamedTuple

from llmtrain.config.parallel import layout_of
from llmtrain.data import Row, ValidationSet
from llmtrain.errors import UserError
from llmtrain.monitor.recorder import Diverged
from llmtrain.runtime.phase import slow_phase
from llmtrain.training.evaluate import evaluate
from llmtrain.training.guard.rollback import last_good, load_weights, roll_back
from llmtrain.training.guard.spikes import REVIEW_EVERY, Guard, Trouble
from llmtrain.training.job import Job

SAMPLE_ROWS = 256
# How much worse than the checkpoint's damaged weights are, in multiples of `guard.loss_rise`.
MARGIN = 1 / 2
NEW_STAGE_MARGIN = 4  # A higher learning rate or a smaller batch than the checkpoint had raises the loss by design.


def rolled_back(job: Job, rows: list[Row]) -> bool:
    """Review the run, after a step on `rows`."""
    job.read_skips()
    if (trouble := job.guard.review(job.steps)) is None:
        return False
    with slow_phase("rolling back"):
        job.saver.wait()
        step, checkpoint = last_good(job)
        if step is None and trouble is not Trouble.RISE:
            raise Diverged(f"{_diagnosis(job, trouble)} No good checkpoint is left to roll back to.")
        if step is not None and (trouble is Trouble.STUCK or _is_damaged(job, step, checkpoint, rows)):
            give_up = job.guard.tries() >= job.config.guard.rollbacks
            roll_back(job, step, checkpoint, trouble.value, _giving_up(job, trouble) if give_up else None)
            return True
    if job.guard.accept():
        job.recorder.shifted(job.state.step)
    return False


class Losses(NamedTuple):
    """On one sample of text."""

    current: float  # With the current weights.
    saved: float  # With the last good checkpoint's.


def _is_damaged(job: Job, step: int, checkpoint: Path | None, rows: list[Row]) -> bool:
    """Whether the weights, and not the data, have raised the loss.

    Healthy training lowers the loss of the batches that it trains on, however hard they are. Validation text alone
    cannot tell: a model that turns to a new topic forgets the old one, and may get worse at any third.
    """
    [batch] = _compare(job, checkpoint, [_sample(job, [rows])])
    if batch.saved >= job.guard.above(batch.current, MARGIN):  # This clears most runs, with no data to read again.
        return False
    samples = _past_batches(job)
    if len(samples) == 1:  # The run or its stage has just begun, so validation text stands in for earlier batches.
        samples.insert(0, [row for held in job.validation.values() for row in held.rows[:SAMPLE_ROWS]])
    stage_start = job.state.guard.stage_start or 0
    new_stage = step <= stage_start and (stage_start > 0 or job.config.train.init_from)
    return weights_are_to_blame(
        _compare(job, checkpoint, samples), job.guard, NEW_STAGE_MARGIN if new_stage else MARGIN
    )


def weights_are_to_blame(samples: list[Losses], guard: Guard, margin: float = MARGIN) -> bool:
    """They are worse on all text, clearly so on the oldest, and explain more of the rise than harder text does."""
    oldest, latest = samples[0], samples[-1]
    return (
        all(each.current > each.saved for each in samples)
        and oldest.current > guard.above(oldest.saved, margin)
        and latest.current - latest.saved > latest.saved - oldest.saved
    )


def _compare(job: Job, checkpoint: Path | None, samples: list[list[Row]]) -> list[Losses]:
    """The weights are left as they were. NaN counts as infinite."""

    def losses() -> list[float]:
        found = (evaluate(job.stepper, {"": ValidationSet(rows, 0)})["val/loss"] for rows in samples)
        return [math.inf if math.isnan(loss) else loss for loss in found]

    model = {name: shard for name, shard in job.stepper.tensors().items() if name.startswith("model.")}
    current, kept = losses(), {name: shard.local.to("cpu", copy=True) for name, shard in model.items()}
    load_weights(job, checkpoint, model)
    saved = losses()
    for name, shard in model.items():
        shard.local.copy_(kept[name])
    return [Losses(*pair) for pair in zip(current, saved, strict=True)]


def _past_batches(job: Job) -> list[list[Row]]:
    """One sample of the batches after each kept position: from before the loss rose to the latest."""
    history, samples = job.state.guard, []
    try:
        for start, position in history.positions:
            batches = []
            for step in range(start, min(job.state.step, (start // REVIEW_EVERY + 1) * REVIEW_EVERY)):
                if (detour := history.detour(step)) or step == start:
                    job.stream = job.stream_at(detour or position)
                batches.append(job.world.on_all_ranks(lambda: job.stream.take(job.rows_per_step)))
            if batches:
                samples.append(_sample(job, batches))
    except UserError:  # The data is out of reach. As in `Job.fetch`, the steps so far are not lost.
        job.save()
        raise
    job.stream = job.stream_at(job.state.position)
    return samples


def _sample(job: Job, batches: list[list[Row]]) -> list[Row]:
    """Rows of these steps, given this rank's share of each. They are the same on every rank and in every layout."""
    layout, total = layout_of(job.config.parallel, job.world.size), len(batches) * job.rows_per_step
    rank, wanted = layout.data_rank(job.world.rank), set(random.Random(0).sample(range(total), min(total, SAMPLE_ROWS)))
    numbered = (
        (number * job.rows_per_step + index * layout.data_ranks + rank, row)
        for number, rows in enumerate(batches)
        for index, row in enumerate(rows)
    )
    shares = job.world.gather({place: row for place, row in numbered if place in wanted})
    chosen = {place: row for share in shares for place, row in share.items()}
    return [chosen[place] for place in sorted(chosen)]


def _diagnosis(job: Job, trouble: Trouble) -> str:
    history, step = job.state.guard, job.state.step
    skipped = sum(each > history.sound for each in job.state.skipped)
    rise = f", from {history.level:.3g} to {job.guard.loss():.3g}" if trouble is Trouble.RISE else ""
    return (
        f"The run has diverged: {trouble.value}{rise}. Of steps {history.sound + 1} to {step}, {skipped} were skipped."
    )


def _giving_up(job: Job, trouble: Trouble) -> str:
    tried = f"{job.guard.tries()} rollbacks did not help. " if job.guard.tries() else ""
    return f"{_diagnosis(job, trouble)} {tried}Lower optim.lr, raise optim.warmup_steps, or look at the data."
