"""The training loop."""

import errno
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from llmtrain.checkpoint.remote import find_run_folder
from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from llmtrain.runs.identity import new_id
from llmtrain.runtime.world import World
from llmtrain.training.callbacks import Callback
from llmtrain.training.guard.divergence import roll_back_if_diverged
from llmtrain.training.job import Job
from llmtrain.training.sample import sample
from llmtrain.training.setup import start

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    step: int  # The step that the run has reached.
    steps: int  # The total number of steps in the run.
    stop_reason: str | None  # None unless the run was asked to stop.
    trained: bool  # Whether this call took any step.
    metrics: dict[str, float]  # The last logged metrics.
    sample: str  # Empty unless the run is finished.

    @property
    def interrupted(self) -> bool:
        """Whether the run was stopped from outside, as opposed to by one of its own callbacks."""
        return self.stop_reason not in (None, "callback")


def train(
    config: Config, world: World, run: RunFolder | None = None, callbacks: Sequence[Callback] = ()
) -> TrainResult:
    try:
        with start(config, run or folder_for(config, world), world, callbacks) as job:
            first_step = job.state.step
            job.callbacks.on_start()
            with job.stop.during_training():
                loop(job)
            return _finish(job, trained=job.state.step > first_step)
    except (RuntimeError, MemoryError, OSError) as error:
        if message := _out_of_space_message(error):
            raise UserError(message) from None
        raise


def folder_for(config: Config, world: World) -> RunFolder:
    return world.on_rank_zero(lambda: RunFolder(find_run_folder(config), new_id()))


def loop(job: Job) -> None:
    """Train to the last step, or until asked to stop."""
    while job.state.step < job.last_step and not job.stop.reason:
        with job.profiler.profiling(job.state.step + 1):
            if (rows := job.fetch()) is None:
                return
            report = job.step(rows)
        if job.guard.review_is_due(job.steps) and roll_back_if_diverged(job, rows):
            continue

        callback_logged = job.callbacks.on_step(report)
        step, stopping = job.state.step, job.stop.should_stop()
        last = step == job.last_step
        evaluating = last or step % job.eval_every == 0
        if evaluating or stopping or callback_logged or step == 1 or step % job.config.log.every == 0:
            metrics = job.measure(report)
            if evaluating:
                metrics |= job.evaluate()
            job.recorder.log(metrics | job.callbacks.metrics())
        if last or job.stop.reason or job.saver.is_due(step):
            job.save()
            job.saver.check_remote()


def _out_of_space_message(error: Exception) -> str | None:
    """Return advice if the error means that memory or disk space ran out."""
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return f"run.dir: {error.strerror}. Free some space, and run the same command to resume."
    on_gpu = isinstance(error, torch.OutOfMemoryError)
    if on_gpu or isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return (
            f"The {'GPU' if on_gpu else 'machine'} ran out of memory. Lower train.micro_batch_size, set "
            "parallel.activation_checkpointing=full, or shard over more GPUs or nodes."
        )
    return None


def _finish(job: Job, *, trained: bool) -> TrainResult:
    job.saver.wait()
    step, reason = job.state.step, job.stop.reason
    job.callbacks.on_end()
    if finished := step >= job.steps:
        job.recorder.event("finish", step=step)
    else:
        job.recorder.event("stop", step=step, reason=reason or "train.stop_at")
    text = sample(job.stepper, job.tokenizer) if finished else ""
    if text and trained and job.world.is_rank_zero:
        job.run.append_sample(step, text)
    metrics = job.world.on_rank_zero(lambda: next(job.run.metric_rows(newest_first=True), {}))
    return TrainResult(job.run.path, step, job.steps, reason, trained, metrics, text)
