"""Where a run's metrics and events go."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.monitor.console import Progress
from llmtrain.monitor.wandb_link import WandbLink
from llmtrain.runs.folder import RunFolder

log = logging.getLogger(__name__)


class Diverged(UserError):
    """The run is beyond what the guard can repair, so starting it again unchanged would not help."""


class Recorder:
    """Records nothing. Every rank but rank 0 has one."""

    def log(self, metrics: dict[str, float]) -> None: ...

    def baseline(self, metrics: dict[str, float]) -> None: ...

    def event(self, name: str, **details: Any) -> None: ...

    def skipped(self, step: int, reason: str, loss: float, grad_norm: float) -> None: ...

    def shifted(self, step: int) -> None: ...

    def rolled_back(self, step: int, to: int, sound: int, reason: str) -> None: ...

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While `metrics.jsonl` is replaced."""
        yield


class FirstRankRecorder(Recorder):
    def __init__(self, config: Config, run: RunFolder, steps: int) -> None:
        self.config, self.run = config, run
        self.progress, self.wandb = Progress(steps), WandbLink(config, run)
        self.last_skip: int | None = None

    def log(self, metrics: dict[str, float]) -> None:
        self.run.append_metrics(metrics)
        self.progress.show(metrics)
        self.wandb.check()

    def baseline(self, metrics: dict[str, float]) -> None:
        self.run.append_metrics({"step": 0, "tokens": 0} | metrics)
        log.info("Before step 1, the validation loss is %.3f.", metrics["val/loss"])

    def event(self, name: str, **details: Any) -> None:
        self.run.record(name, **details)

    def skipped(self, step: int, reason: str, loss: float, grad_norm: float) -> None:
        level = logging.DEBUG if self.last_skip == step - 1 else logging.WARNING  # train.log has them all.
        log.log(level, "Step %d was skipped: %s (loss %.3g, gradient norm %.3g).", step, reason, loss, grad_norm)
        self.last_skip = step
        self.event("skip", step=step, reason=reason, loss=loss, grad_norm=grad_norm)

    def shifted(self, step: int) -> None:
        log.info("The loss rose at step %d. The data is probably harder, so there is no rollback.", step)
        self.event("shift", step=step)

    def rolled_back(self, step: int, to: int, sound: int, reason: str) -> None:
        log.warning(
            "At step %d, %s. Rolling back to step %d, and skipping the batches of steps %d to %d.",
            step, reason, to, sound + 1, step,
        )  # fmt: skip

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.wandb.close()
        yield
        self.wandb = WandbLink(self.config, self.run)
        self.progress.first = None

    def close(self) -> None:
        self.progress.close()
        self.wandb.close()


@contextmanager
def recording(config: Config, run: RunFolder, steps: int, is_rank_zero: bool) -> Iterator[Recorder]:
    if not is_rank_zero:
        yield Recorder()
        return
    with closing(FirstRankRecorder(config, run, steps)) as recorder:
        try:
            yield recorder
        except Exception as error:
            reason = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            with suppress(OSError, UserError):
                run.record("failure", reason=reason, diverged=isinstance(error, Diverged))
            raise
