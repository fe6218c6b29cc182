"""Users' code that observes training. Saving, the guard and stopping stay in the loop."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat

from llmtrain.config.fields import as_list
from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.registry import look_up
from llmtrain.runtime.phase import slow_phase
from llmtrain.runtime.world import World

if TYPE_CHECKING:
    from llmtrain.step.stepper import Report
    from llmtrain.training.job import Job

STOP, FAILED = 1, 2
OWN_METRICS = re.compile(
    r"step|tokens|(perf|data|layers)/.*|val/(.*/)?(loss|bits_per_byte)"
    r"|train/(loss(_mean|_max)?|grad_norm|lr|log_z|expert_load_(max|min))"
)


class Trainer:
    """What a callback sees of the run."""

    def __init__(self, job: "Job") -> None:
        self._job = job
        self.config, self.steps, self.folder = job.config, job.steps, job.run.path
        self.model, self.tokenizer = job.stepper.model, job.tokenizer
        self.rank, self.world_size, self.device = job.world.rank, job.world.size, job.world.device
        self._report: Report = {}
        self._metrics: dict[str, float] | None = None  # None where there is no step to log them with.
        self._stop_requested = False

    @property
    def step(self) -> int:
        return self._job.state.step

    @property
    def tokens(self) -> int:
        return self._job.state.tokens

    @property
    def loss(self) -> float | None:
        """Of the last step, or None before this start's first. Reading it waits for the GPU."""
        return self._read("loss")

    @property
    def grad_norm(self) -> float | None:
        return self._read("grad_norm")

    @property
    def learning_rate(self) -> float | None:
        return self._read("lr")

    def _read(self, name: str) -> float | None:
        return self._report[name].item() if self._report else None

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Add rank 0's values to this step's metrics. The step is then logged, whatever `log.every` is."""
        if self._metrics is None:
            raise UserError("trainer.log: metrics belong to a step. Call it from on_step or on_evaluate.")
        if taken := list(filter(OWN_METRICS.fullmatch, metrics)):
            raise UserError(f"trainer.log: llmtrain logs {taken[0]} itself. Choose another name.")
        self._metrics |= {name: float(value) for name, value in metrics.items()}

    def request_stop(self) -> None:
        """Save and stop at the end of the step. One rank's request stops all."""
        self._stop_requested = True


class Callback:
    """Override the methods that you need. Every rank calls them."""

    def on_start(self, trainer: Trainer) -> None:
        """Before the first step of each start, once the checkpoint is loaded."""

    def on_step(self, trainer: Trainer) -> None:
        """After each step."""

    def on_evaluate(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        """After each evaluation, with its metrics."""

    def on_save(self, trainer: Trainer, checkpoint: Path) -> None:
        """Once a checkpoint is complete. If this is overridden, training waits for each save."""

    def on_end(self, trainer: Trainer) -> None:
        """When the run has finished or stopped, and is saved. It is not called after an error."""

    def state_dict(self) -> dict[str, Any]:
        """JSON values for the checkpoint. Rank 0's are kept."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called on a resume, and on a rollback."""


class Callbacks:
    """A job's callbacks. If one raises, the run saves and stops, and `finish` raises that error."""

    def __init__(self, callbacks: Sequence[Callback], job: "Job") -> None:
        self.job, self.trainer, seen = job, Trainer(job), Counter[str]()
        self.named: dict[str, Callback] = {}
        for callback in callbacks:
            seen[name := type(callback).__name__] += 1
            self.named[name if seen[name] == 1 else f"{name}-{seen[name]}"] = callback
        self._error: Exception | None = None
        self._initial = {name: _state_of(name, callback) for name, callback in self.named.items()}

    def store_states(self) -> None:
        """Into the job's state, for a checkpoint. After an error, those of the checkpoint before remain."""
        states = self.job.state.callbacks
        self._for_each(lambda name, callback: states.update({name: _state_of(name, callback)}))

    def load_states(self) -> None:
        """From the job's state. A callback that it does not know is as it was when the job began."""
        for name, callback in self.named.items():
            if state := json.loads(self.job.state.callbacks.get(name, self._initial[name])):
                callback.load_state_dict(state)

    def start(self) -> None:
        self.load_states()
        self._for_each(lambda _, callback: callback.on_start(self.trainer))

    def step(self, report: "Report") -> bool:
        """Return whether any has logged a metric."""
        self.trainer._report, self.trainer._metrics = report, {}
        self._for_each(lambda _, callback: callback.on_step(self.trainer))
        return bool(self.named) and self.job.world.any(bool(self.trainer._metrics))

    def evaluated(self, metrics: dict[str, float]) -> None:
        self._for_each(lambda _, callback: callback.on_evaluate(self.trainer, dict(metrics)))

    def metrics(self) -> dict[str, float]:
        return self.trainer._metrics or {}

    def saved(self, checkpoint: Path) -> None:
        if any(map(_waits_for_saves, self.named.values())):
            self.job.saver.wait()
            if self.job.world.on_rank_zero(checkpoint.exists):  # Non-finite weights are not saved.
                self.trainer._metrics = None
                self._for_each(lambda _, callback: callback.on_save(self.trainer, checkpoint))

    def finish(self) -> None:
        """Once the last save is complete."""
        self.trainer._metrics = None
        self._for_each(lambda _, callback: callback.on_end(self.trainer))
        if self._error:
            raise self._error

    def _for_each(self, call: Callable[[str, Callback], None]) -> None:
        if not self.named or self._error:
            return
        with slow_phase("running callbacks"):
            try:
                for name, callback in self.named.items():
                    call(name, callback)
            except Exception as error:
                self._error = error
            self.trainer.model.train()  # A callback's `eval()` must not turn dropout off for the run.
            verdict = self.job.world.max(FAILED if self._error else STOP * self.trainer._stop_requested)
        if verdict == FAILED:
            self._error = self._error or UserError("A callback raised an error on another rank. The run is saved.")
        if verdict:
            self.job.stop.request()


def _state_of(name: str, callback: Callback) -> str:
    """As JSON text, which unlike the manifest can hold an infinite float."""
    state = callback.state_dict()
    try:
        return json.dumps(state)
    except TypeError as error:
        raise UserError(f"{name}.state_dict: {error}. Use Python's numbers, text, lists and dicts.") from None


def _waits_for_saves(callback: Callback) -> bool:
    return type(callback).on_save is not Callback.on_save


def check_same_on_all_ranks(callbacks: Sequence[Callback], world: World) -> None:
    """The ranks agree after each call, so one with other callbacks would fall out of step."""
    mine = [type(callback).__name__ for callback in callbacks]
    if world.any(mine != world.on_rank_zero(lambda: mine)):
        raise UserError(
            "callbacks: every rank needs the same ones. Check `trainer.rank == 0` inside a callback instead."
        )


def named_callbacks(config: Config) -> list[Callback]:
    """Those of `run.callbacks`."""
    callbacks = {name: look_up("callback", name, "run.callbacks")() for name in as_list(config.run.callbacks)}
    if wrong := [name for name, callback in callbacks.items() if not isinstance(callback, Callback)]:
        raise UserError(f"run.callbacks: {wrong[0]} is not an llmtrain.Callback. Make it a subclass of that.")
    return list(callbacks.values())


def checked_callbacks(callbacks: Sequence[Callback]) -> Sequence[Callback]:
    if not isinstance(callbacks, Sequence) or not all(isinstance(each, Callback) for each in callbacks):
        raise UserError("callbacks: expected a list of llmtrain.Callback instances, as in callbacks=[MyCallback()].")
    return callbacks
