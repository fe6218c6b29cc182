"""`Job` holds the model, data and state of a run in progress. The training loop calls its methods."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass

import torch

from llmtrain.data import Row, Stream, ValidationSet
from llmtrain.errors import UserError
from llmtrain.monitor.layer_norms import layer_metrics
from llmtrain.monitor.meter import Meter
from llmtrain.monitor.profiler import Profiler
from llmtrain.monitor.recorder import Recorder
from llmtrain.runs.folder import RunFolder
from llmtrain.runtime.phase import slow_phase
from llmtrain.runtime.world import World
from llmtrain.step.stepper import Report, Stepper
from llmtrain.tokenizer import Tokenizer
from llmtrain.training.callbacks import Callback, CallbackRunner
from llmtrain.training.evaluate import evaluate
from llmtrain.training.guard.spikes import Guard
from llmtrain.training.guard.state import DataPosition
from llmtrain.training.inputs import Inputs
from llmtrain.training.saver import Saver
from llmtrain.training.state import TrainState
from llmtrain.training.stopping import StopController

# These set the default for `eval.every`.
MAX_EVALUATIONS = 10
MAX_EVAL_TIME_FRACTION = 0.02


@dataclass
class Job:
    inputs: Inputs
    world: World
    run: RunFolder
    tokenizer: Tokenizer
    stream: Stream
    stream_at: Callable[[DataPosition | None], Stream]  # Closes the current stream, and opens one at a position.
    validation: dict[str, ValidationSet]
    stepper: Stepper
    state: TrainState
    saver: Saver
    stop: StopController
    recorder: Recorder
    user_callbacks: InitVar[Sequence[Callback]] = ()

    def __post_init__(self, user_callbacks: Sequence[Callback]) -> None:
        self.config, self.steps = self.inputs.config, self.inputs.steps
        self.guard = Guard(self.config.guard, self.state, self.world.device)
        self.stepper.should_apply = self.guard.should_apply
        self.meter = Meter(self.stepper.runtime.dtype, self.state.tokens, self.world)
        self.last_step = min(self.steps, self.config.train.stop_at or self.steps)
        remaining_steps = range(self.state.step + 1, self.last_step + 1)
        self.profiler = Profiler(self.config.profile, self.run.path, remaining_steps, self.world)
        # The cost of one evaluation, in training steps. A forward pass costs a third of a training step.
        eval_cost = sum(len(source.rows) for source in self.validation.values()) / self.rows_per_step / 3
        default_eval_every = math.ceil(max(self.steps / MAX_EVALUATIONS, eval_cost / MAX_EVAL_TIME_FRACTION))
        self.eval_every = self.config.eval.every or default_eval_every
        self.callbacks = CallbackRunner(user_callbacks, self)

    @property
    def rows_per_step(self) -> int:
        return self.config.train.batch_tokens // self.config.data.seq_len

    @slow_phase("waiting for data")
    def fetch(self) -> list[Row] | None:
        """Return this rank's part of the next batch, or None if the job was asked to stop while it waited."""
        if position := self.state.guard.data_jump(self.state.step):
            self.stream = self.stream_at(position)
        try:
            with self.meter.waiting_for_data(), torch.profiler.record_function("data"):
                return self.world.on_all_ranks(
                    lambda: self.stream.take(self.rows_per_step, give_up=self.stop.should_stop_locally)
                )
        except UserError:
            self.save()
            if self.stop.should_stop():
                return None
            raise

    def step(self, rows: list[Row]) -> Report:
        report = self.stepper.step(rows, self.state.step + 1, self.steps)
        self.state.step += 1
        self.state.tokens += self.config.train.batch_tokens
        self.state.position = self.stream.position
        self.guard.record_step(report)
        return report

    def log_skipped_steps(self) -> None:
        for step, reason, loss, grad_norm in self.guard.sync():
            level = logging.DEBUG if step - 1 in self.state.skipped[-2:] else logging.WARNING  # One warning per streak.
            message = f"Step {step} was skipped: {reason} (loss {loss:.3g}, gradient norm {grad_norm:.3g})."
            self.recorder.message(level, message)
            self.recorder.event("skip", step=step, reason=reason, loss=loss, grad_norm=grad_norm)

    def measure(self, report: Report) -> dict[str, float]:
        """Return the metrics of the step that was just taken. This waits for the GPU."""
        self.log_skipped_steps()
        values = {name: value.item() for name, value in report.items() if name != "applied"}
        speed = self.meter.read(self.state.tokens, values.pop("flops_per_token"))
        if self.world.is_rank_zero and self.meter.num_readings == 2:  # The first reading includes compilation.
            self.stream.warn_if_slower_than(speed["perf/tokens_per_s"])
        progress = {"step": self.state.step, "tokens": self.state.tokens}
        train = {f"train/{name}": value for name, value in values.items()} | self.guard.summarise_losses()
        layers = layer_metrics(self.state.step, self.config.log.every, self.stepper.layer_norms)
        return progress | train | speed | self.stream.progress() | layers

    @slow_phase("evaluating")
    def evaluate(self) -> dict[str, float]:
        metrics = evaluate(self.stepper, self.validation)
        self.callbacks.on_evaluate(metrics)
        return metrics

    def save(self) -> None:
        self.log_skipped_steps()
        self.state.position = self.stream.for_checkpoint(self.state.position)
        if self.state.step != self.saver.saved_step:
            self.callbacks.store_states()
            self.saver.save(self.state)
            self.callbacks.on_save(self.run.checkpoint(self.state.step))

    def load_state(self, state: TrainState) -> None:
        """Complete a rollback, after the checkpoint's tensors have been loaded."""
        self.meter.tokens -= self.state.tokens - state.tokens
        self.state, self.stream = state, self.stream_at(state.position)
        self.guard.load_state(state)
        self.callbacks.load_states()
