"""The training loop."""

from dataclasses import dataclass
from pathlib import Path

import torch

from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.runtime.world import World
from llmtrain.training.job import Job, start
from llmtrain.training.sample import sample
from llmtrain.training.stopping import stop_requests


@dataclass(frozen=True)
class Outcome:
    folder: Path
    step: int
    steps: int
    interrupted: bool
    metrics: dict[str, float]  # The last that were logged.
    sample: str  # Empty unless the run is finished.


def train(config: Config, world: World) -> Outcome:
    try:
        with start(config, world) as job:
            interrupted = loop(job)
            text = sample(job.stepper, job.tokenizer) if job.state.step >= job.steps else ""
            metrics = world.on_first(lambda: job.run.metrics()[-1:])
            return Outcome(job.run.path, job.state.step, job.steps, interrupted, metrics[0] if metrics else {}, text)
    except torch.OutOfMemoryError:
        raise UserError(
            "The GPU ran out of memory. Lower train.micro_batch_size, set parallel.activation_checkpointing=full, "
            "or shard over more GPUs."
        ) from None


def loop(job: Job) -> bool:
    """Train to the last step, or until asked to stop. Return whether it was asked."""
    state, stopping = job.state, False
    with stop_requests(say_so=job.world.is_first) as requested:
        while state.step < job.last_step and not stopping:
            rows = job.fetch()
            report = job.step(rows)
            job.guard.note(report["taken"])

            stopping = job.world.any(requested.is_set())
            last = state.step == job.last_step
            evaluating = last or state.step % job.eval_every == 0
            logging = evaluating or stopping or state.step == 1 or state.step % job.config.log.every == 0
            if logging or job.guard.overdue:
                job.review()
            if logging:
                metrics = job.measure(report)
                if evaluating:
                    metrics |= job.evaluate()
                job.recorder.log(metrics)
            if last or stopping or (job.save_is_due() and report["taken"]):  # A sick run must not prune its past.
                job.save()
    job.recorder.event("finish" if state.step >= job.steps else "stop", step=state.step)
    return stopping
