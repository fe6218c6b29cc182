"""The training loop."""

import errno
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from llmtrain.checkpoint.remote import locate
from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from llmtrain.runs.identity import new_id
from llmtrain.runtime.world import World
from llmtrain.training.callbacks import Callback
from llmtrain.training.guard.divergence import rolled_back
from llmtrain.training.job import Job
from llmtrain.training.sample import sample
from llmtrain.training.setup import start

FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Outcome:
    folder: Path
    step: int
    steps: int
    stop_reason: str | None  # Why it was asked to stop, if it was.
    trained: bool  # Whether this start took any step.
    metrics: dict[str, float]  # The last that were logged.
    sample: str  # Empty unless the run is finished.

    @property
    def interrupted(self) -> bool:
        """Whether it was stopped from outside. A callback's stop is the run's own decision."""
        return self.stop_reason not in (None, "callback")


def train(config: Config, world: World, run: RunFolder | None = None, callbacks: Sequence[Callback] = ()) -> Outcome:
    try:
        with start(config, run or folder_for(config, world), world, callbacks) as job:
            first_step = job.state.step
            job.callbacks.start()
            with job.stop.stepping():
                loop(job)
            return _end(job, trained=job.state.step > first_step)
    except (RuntimeError, MemoryError, OSError) as error:
        if shortage := _shortage(error):
            raise UserError(shortage) from None
        raise


def folder_for(config: Config, world: World) -> RunFolder:
    return world.on_rank_zero(lambda: RunFolder(locate(config), new_id()))


def loop(job: Job) -> None:
    """Train to the last step, or until asked to stop."""
    while job.state.step < job.last_step and not job.stop.reason:
        with job.profiler.watching(job.state.step + 1):
            if (rows := job.fetch()) is None:
                return
            report = job.step(rows)
        if job.guard.is_due(job.steps) and rolled_back(job, rows):
            continue

        has_metrics = job.callbacks.step(report)
        step, stopping = job.state.step, job.stop.agreed()
        last = step == job.last_step
        evaluating = last or step % job.eval_every == 0
        if evaluating or stopping or has_metrics or step == 1 or step % job.config.log.every == 0:
            metrics = job.measure(report)
            if evaluating:
                metrics |= job.evaluate()
            job.recorder.log(metrics | job.callbacks.metrics())
        if last or job.stop.reason or job.saver.is_due(step):
            job.save()
            job.saver.check_remote()


def _shortage(error: Exception) -> str | None:
    """What to do, if the error says that memory or the disk ran out."""
    if isinstance(error, OSError) and error.errno in FULL:
        return f"run.dir: {error.strerror}. Make room, and the same command resumes."
    on_a_gpu = isinstance(error, torch.OutOfMemoryError)
    if on_a_gpu or isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return (
            f"The {'GPU' if on_a_gpu else 'machine'} ran out of memory. Lower train.micro_batch_size, set "
            "parallel.activation_checkpointing=full, or shard over more GPUs or nodes."
        )
    return None


def _end(job: Job, *, trained: bool) -> Outcome:
    job.saver.wait()
    step, reason = job.state.step, job.stop.reason
    job.callbacks.finish()
    if finished := step >= job.steps:
        job.recorder.event("finish", step=step)
    else:
        job.recorder.event("stop", step=step, reason=reason or "train.stop_at")
    text = sample(job.stepper, job.tokenizer) if finished else ""
    if text and trained and job.world.is_rank_zero:
        job.run.append_sample(step, text)
    metrics = job.world.on_rank_zero(lambda: next(job.run.metric_rows(newest_first=True), {}))
    return Outcome(job.run.path, step, job.steps, reason, trained, metrics, text)
