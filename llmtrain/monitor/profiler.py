"""Capture chosen steps with the PyTorch profiler, and say where their time and memory went."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import msgspec
import torch
from rich.filesize import decimal
from torch.profiler import ProfilerActivity, profile

from llmtrain.config.watching import ProfileConfig
from llmtrain.monitor.breakdown import Seconds, alive_at_peak, time_spent
from llmtrain.runtime.phase import slow_phase
from llmtrain.runtime.world import World

log = logging.getLogger(__name__)

ROWS_SHOWN = 8
NAME_WIDTH = 60


class Profiler:
    def __init__(self, config: ProfileConfig, run_path: Path, steps_to_come: range, world: World) -> None:
        self.folder, self.world = run_path / "profile", world
        self.steps, self.captures = config.chosen, world.is_rank_zero or config.all_ranks
        if (
            world.is_rank_zero
            and self.steps
            and steps_to_come
            and not any(step in steps_to_come for step in self.steps)
        ):
            log.warning(
                "profile.steps: nothing will be profiled, since this start takes steps %d to %d.",
                steps_to_come[0],
                steps_to_come[-1],
            )

    @contextmanager
    def watching(self, step: int) -> Iterator[None]:
        if step not in self.steps:
            yield
            return
        with slow_phase("profiling"):
            with self._capturing(step) if self.captures else nullcontext():
                yield
            self.world.any(False)  # The others wait here, where the watchdog allows for a large trace.

    @contextmanager
    def _capturing(self, step: int) -> Iterator[None]:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Below this, it announces each start and stop.
        device = self.world.device
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
        _wait_for(device)  # For the step before, which the host is ahead of.
        with _allocator_history(device):
            with profile(activities=activities, record_shapes=True, profile_memory=True, acc_events=True) as capture:
                began = time.perf_counter()
                yield
                _wait_for(device)
                seconds = time.perf_counter() - began
            try:
                self._keep(capture, step, seconds)
            except OSError as error:
                log.warning("Cannot write the profile of step %d: %s. Training goes on.", step, error)

    def _keep(self, capture: profile, step: int, seconds: float) -> None:
        device, stem = self.world.device, self.folder / f"step-{step:08d}-rank-{self.world.rank:05d}"
        phases, kinds, operators = time_spent(capture, device, seconds)
        memory = alive_at_peak(capture, device)
        largest = ", ".join(f"{name} {decimal(size)}" for name, size in memory.most_common(3))
        lines = [
            f"Step {step} took {seconds * 1e3:,.1f} ms under the profiler.",
            *_table("By phase", phases, seconds),
            *_table("By kind", kinds, seconds),
            *_table("The longest operators", operators, seconds),
            f"  At its peak the step held {decimal(memory.total())} of its own. The largest: {largest or 'none'}",
        ]
        summary = "\n".join(lines)
        self.folder.mkdir(exist_ok=True)
        stem.with_suffix(".txt").write_text(summary + "\n")
        stem.with_suffix(".memory.json").write_bytes(msgspec.json.encode(dict(memory.most_common())))
        capture.export_chrome_trace(f"{stem}.trace.json.gz")
        if device.type == "cuda":
            torch.cuda.memory._dump_snapshot(f"{stem}.memory.pickle")
        log.info("%s\n  The trace and the memory snapshot are %s.*", summary, stem)


def _table(title: str, times: Seconds, whole: float) -> list[str]:
    longest = sorted(times.items(), key=lambda row: -row[1])[:ROWS_SHOWN]
    rows = [(name[:NAME_WIDTH], seconds) for name, seconds in longest if seconds > 0]
    return [f"  {title}", *(f"    {seconds * 1e3:9,.1f} ms {seconds / whole:4.0%}  {name}" for name, seconds in rows)]


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextmanager
def _allocator_history(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)
