"""Callbacks let users observe training, log metrics and request a stop."""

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

STOP, FAILED = 1, 2  # A rank's status after running its callbacks. The maximum over all ranks applies.
BUILT_IN_METRICS = re.compile(
    r"step|tokens|(perf|data|layers)/.*|val/(.*/)?(loss|bits_per_byte)"
    r"|train/(loss(_mean|_max)?|grad_norm|lr|log_z|losses/.*|expert_load_(max|min))"
)


class Trainer:
    """A callback's interface to the run."""

    def __init__(self, job: "Job") -> None:
        self._job = job
        self.config, self.steps, self.folder = job.config, job.steps, job.run.path
        self.model, self.tokenizer = job.stepper.model, job.tokenizer
        self.rank, self.world_size, self.device = job.world.rank, job.world.size, job.world.device
        self._report: Report = {}
        self._metrics: dict[str, float] | None = None  # None during the callback methods that cannot log.
        self._stop_requested = False

    @property
    def step(self) -> int:
        return self._job.state.step

    @property
    def tokens(self) -> int:
        return self._job.state.tokens

    @property
    def loss(self) -> float | None:
        """The last step's loss, or None before the job's first step. Reading it waits for the GPU."""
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
        if reserved := list(filter(BUILT_IN_METRICS.fullmatch, metrics)):
            raise UserError(f"trainer.log: llmtrain logs {reserved[0]} itself. Choose another name.")
        self._metrics |= {name: float(value) for name, value in metrics.items()}

    def request_stop(self) -> None:
        """Save and stop at the end of the step. A request on one rank stops all ranks."""
        self._stop_requested = True


class Callback:
    """The base class of callbacks. Override the methods that you need. Every rank calls them."""

    def on_start(self, trainer: Trainer) -> None:
        """Called when a run starts or resumes, after any checkpoint is loaded."""

    def on_step(self, trainer: Trainer) -> None:
        """Called after each step."""

    def on_evaluate(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        """Called after each evaluation, with its metrics."""

    def on_save(self, trainer: Trainer, checkpoint: Path) -> None:
        """Called once a checkpoint is complete. If this is overridden, training waits for each save."""

    def on_end(self, trainer: Trainer) -> None:
        """Called after the final save, when the run has finished or stopped. Not called after an error."""

    def state_dict(self) -> dict[str, Any]:
        """Return JSON values to store in the checkpoint. Only rank 0's values are stored."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called on a resume, and on a rollback."""


class CallbackRunner:
    """Calls a job's callbacks. If one raises an error, the run saves and stops, and `on_end` re-raises the error."""

    def __init__(self, callbacks: Sequence[Callback], job: "Job") -> None:
        self.job, self.trainer, name_counts = job, Trainer(job), Counter[str]()
        self.by_name: dict[str, Callback] = {}
        for callback in callbacks:
            name_counts[name := type(callback).__name__] += 1
            self.by_name[name if name_counts[name] == 1 else f"{name}-{name_counts[name]}"] = callback
        self._error: Exception | None = None
        self._initial_states = {name: _state_of(name, callback) for name, callback in self.by_name.items()}

    def store_states(self) -> None:
        """Copy the callbacks' states into the job's state. After an error, the last saved states are kept."""
        states = self.job.state.callbacks
        self._for_each(lambda name, callback: states.update({name: _state_of(name, callback)}))

    def load_states(self) -> None:
        """Restore the callbacks from the job's state. A callback with no saved state gets its initial state."""
        for name, callback in self.by_name.items():
            if state := json.loads(self.job.state.callbacks.get(name, self._initial_states[name])):
                callback.load_state_dict(state)

    def on_start(self) -> None:
        self.load_states()
        self._for_each(lambda _, callback: callback.on_start(self.trainer))

    def on_step(self, report: "Report") -> bool:
        """Call each callback's `on_step`. Return whether a callback on any rank logged a metric."""
        self.trainer._report, self.trainer._metrics = report, {}
        self._for_each(lambda _, callback: callback.on_step(self.trainer))
        return bool(self.by_name) and self.job.world.any(bool(self.trainer._metrics))

    def on_evaluate(self, metrics: dict[str, float]) -> None:
        self._for_each(lambda _, callback: callback.on_evaluate(self.trainer, dict(metrics)))

    def metrics(self) -> dict[str, float]:
        return self.trainer._metrics or {}

    def on_save(self, checkpoint: Path) -> None:
        if any(type(callback).on_save is not Callback.on_save for callback in self.by_name.values()):
            self.job.saver.wait()
            if self.job.world.on_rank_zero(checkpoint.exists):  # Non-finite weights are not saved.
                self.trainer._metrics = None
                self._for_each(lambda _, callback: callback.on_save(self.trainer, checkpoint))

    def on_end(self) -> None:
        self.trainer._metrics = None
        self._for_each(lambda _, callback: callback.on_end(self.trainer))
        if self._error:
            raise self._error

    def _for_each(self, call: Callable[[str, Callback], None]) -> None:
        if not self.by_name or self._error:
            return
        with slow_phase("running callbacks"):
            try:
                for name, callback in self.by_name.items():
                    call(name, callback)
            except Exception as error:
                self._error = error
            self.trainer.model.train()  # A callback's `eval()` must not turn dropout off for the run.
            status = self.job.world.max(FAILED if self._error else STOP * self.trainer._stop_requested)
        if status == FAILED:
            self._error = self._error or UserError("A callback raised an error on another rank. The run is saved.")
        if status:
            self.job.stop.request()


def _state_of(name: str, callback: Callback) -> str:
    """Return the state as JSON text, because the manifest's own encoder would turn an infinite float into null."""
    state = callback.state_dict()
    try:
        return json.dumps(state)
    except TypeError as error:
        raise UserError(f"{name}.state_dict: {error}. Use Python's numbers, text, lists and dicts.") from None


def check_same_on_all_ranks(callbacks: Sequence[Callback], world: World) -> None:
    """Each call to the callbacks ends in a collective, so a rank with different callbacks could hang the others."""
    names = [type(callback).__name__ for callback in callbacks]
    if world.any(names != world.on_rank_zero(lambda: names)):
        raise UserError(
            "callbacks: every rank needs the same ones. Check `trainer.rank == 0` inside a callback instead."
        )


def named_callbacks(config: Config) -> list[Callback]:
    """Create the callbacks that `run.callbacks` names."""
    callbacks = {name: look_up("callback", name, "run.callbacks")() for name in as_list(config.run.callbacks)}
    if invalid := [name for name, callback in callbacks.items() if not isinstance(callback, Callback)]:
        raise UserError(f"run.callbacks: {invalid[0]} is not an llmtrain.Callback. Make it a subclass of one.")
    return list(callbacks.values())


def checked_callbacks(callbacks: Sequence[Callback]) -> Sequence[Callback]:
    if not isinstance(callbacks, Sequence) or not all(isinstance(item, Callback) for item in callbacks):
        raise UserError("callbacks: expected a list of llmtrain.Callback instances, as in callbacks=[MyCallback()].")
    return callbacks
