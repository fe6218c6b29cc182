"""Send a run's metrics and events to its folder, the console and wandb."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.monitor.console import ProgressLine
from llmtrain.monitor.wandb_process import WandbProcess
from llmtrain.runs.folder import RunFolder

log = logging.getLogger(__name__)


class Diverged(UserError):
    """The run has diverged and no rollback can repair it, so a restart with the same settings would not help."""


class Recorder:
    """The recorder's interface. This base class does nothing, and is used on every rank except rank 0."""

    def log(self, metrics: dict[str, float]) -> None: ...

    def event(self, name: str, **details: Any) -> None: ...

    def message(self, level: int, text: str) -> None: ...

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop tailing `metrics.jsonl` while a rollback replaces it."""
        yield


class RankZeroRecorder(Recorder):
    def __init__(self, config: Config, run: RunFolder, steps: int) -> None:
        self.config, self.run = config, run
        self.progress, self.wandb = ProgressLine(steps), WandbProcess(config, run)

    def log(self, metrics: dict[str, float]) -> None:
        self.run.append_metrics(metrics)
        self.progress.show(metrics)
        self.wandb.warn_if_failed()

    def event(self, name: str, **details: Any) -> None:
        self.run.record(name, **details)

    def message(self, level: int, text: str) -> None:
        log.log(level, text)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.wandb.close()
        yield
        self.wandb = WandbProcess(self.config, self.run)
        self.progress.eta_start = None

    def close(self) -> None:
        self.progress.close()
        self.wandb.close()


@contextmanager
def recording(config: Config, run: RunFolder, steps: int, is_rank_zero: bool) -> Iterator[Recorder]:
    """Yield this rank's recorder. An exception is recorded as a `failure` event."""
    if not is_rank_zero:
        yield Recorder()
        return
    with closing(RankZeroRecorder(config, run, steps)) as recorder:
        try:
            yield recorder
        except Exception as error:
            reason = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            with suppress(OSError, UserError):
                run.record("failure", reason=reason, diverged=isinstance(error, Diverged))
            raise
