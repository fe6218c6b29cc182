"""Where a run's metrics and events go."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from llmtrain.config.schema import Config
from llmtrain.monitor.console import Progress
from llmtrain.monitor.wandb_link import WandbLink
from llmtrain.runs.folder import RunFolder

log = logging.getLogger(__name__)


class Recorder:
    """Records nothing. Every rank but the first has one."""

    def log(self, metrics: dict[str, float]) -> None: ...

    def event(self, name: str, **details: Any) -> None: ...

    def skipped(self, step: int) -> None: ...


class FirstRankRecorder(Recorder):
    def __init__(self, run: RunFolder, progress: Progress, wandb: WandbLink) -> None:
        self.run, self.progress, self.wandb = run, progress, wandb

    def log(self, metrics: dict[str, float]) -> None:
        self.run.append_metrics(metrics)
        self.progress.show(metrics)
        self.wandb.check()

    def event(self, name: str, **details: Any) -> None:
        self.run.record(name, **details)

    def skipped(self, step: int) -> None:
        log.warning("Step %d was skipped: its gradient is not finite.", step)
        self.event("skip", step=step, reason="non-finite gradient")


@contextmanager
def recording(config: Config, run: RunFolder, step: int, steps: int, is_first: bool) -> Iterator[Recorder]:
    if not is_first:
        yield Recorder()
        return
    run.write_config(config)
    run.rewind_metrics(step)
    with closing(WandbLink(config, run)) as wandb, closing(Progress(steps)) as progress:
        try:
            yield FirstRankRecorder(run, progress, wandb)
        except Exception as error:
            with suppress(OSError):
                run.record("failure", reason=str(error))
            raise
