"""`llmtrain.train`: set up the process group, and train under a watchdog that ends a hung job."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.launch.settings import read_jobs
from llmtrain.monitor.console import log_to_console, scrub_stderr
from llmtrain.monitor.recorder import Diverged
from llmtrain.runs.flags import Flags
from llmtrain.runtime.launcher import set_env_from_srun
from llmtrain.runtime.watchdog import watch_job, watch_rendezvous
from llmtrain.runtime.world import World, join_world
from llmtrain.training import loop
from llmtrain.training.callbacks import Callback, checked_callbacks
from llmtrain.training.loop import TrainResult
from llmtrain.training.stopping import handling_signals

OVERRIDE = re.compile(r"~\w|[^/]*=")  # `~KEY` or `KEY=VALUE`, as opposed to a path.


def train(*settings: str | os.PathLike[str], callbacks: Sequence[Callback] = ()) -> TrainResult:
    """Train or resume a run, as `llmtrain train` does. Under torchrun, every rank calls this.

    `settings` are `KEY=VALUE` overrides. The first may instead be your YAML file.
    """
    if not all(isinstance(setting, str | os.PathLike) for setting in settings):
        raise UserError('llmtrain.train takes settings as text, as in train("job.yaml", "optim.lr=0.02").')
    overrides = [os.fspath(setting) for setting in settings]
    starts_with_file = settings and not (isinstance(settings[0], str) and OVERRIDE.match(settings[0]))
    file = Path(overrides.pop(0)) if starts_with_file else None
    config, callbacks = read_jobs(overrides, file)[""], checked_callbacks(callbacks)
    if dist.is_initialized():
        raise UserError("llmtrain.train sets up the process group itself. Remove your call to init_process_group.")
    scrub_stderr()
    set_env_from_srun()
    with log_to_console(), handling_signals(), process_group([config]) as world:
        return train_with_watchdog(config, world, callbacks)


@contextmanager
def process_group(configs: Iterable[Config]) -> Iterator[World]:
    jobs = [config.job for config in configs]
    # The watchdog must fire before this timeout does, because only the watchdog can say which rank hung.
    timeout = max(job.slow_timeout_s + 2 * job.timeout_s for job in jobs) + 60
    with ExitStack() as stack:
        with watch_rendezvous(jobs[0]):
            world = stack.enter_context(join_world(timedelta(seconds=timeout)))
        yield world


def train_with_watchdog(config: Config, world: World, callbacks: Sequence[Callback] = ()) -> TrainResult:
    """Train, and then write the flag file that tells a scheduler how the run ended."""
    folder = loop.folder_for(config, world)
    flags = Flags(folder.path)

    def record_failure(cause: str) -> None:
        with suppress(OSError, UserError):
            folder.record("failure", reason=cause)

    with watch_job(config.job, world, record_failure):
        try:
            result = loop.train(config, world, folder, callbacks)
        except Diverged:
            if world.is_rank_zero:
                folder.write(flags.diverged.touch)
            raise
        last_step = min(result.steps, config.train.stop_at or result.steps)
        if world.is_rank_zero and (result.step >= last_step or result.stop_reason == "callback"):
            folder.write(flags.done.touch)
    return result
