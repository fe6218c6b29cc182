"""Capture chosen steps with the PyTorch profiler, and summarise their time and memory."""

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

from llmtrain.config.monitoring import ProfileConfig
from llmtrain.monitor.breakdown import Seconds, memory_at_peak, time_breakdown
from llmtrain.runtime.phase import slow_phase
from llmtrain.runtime.world import World

log = logging.getLogger(__name__)

ROWS_SHOWN = 8
NAME_WIDTH = 60


class Profiler:
    def __init__(self, config: ProfileConfig, run_path: Path, remaining_steps: range, world: World) -> None:
        self.folder, self.world = run_path / "profile", world
        self.steps, self.profiles_this_rank = config.step_list, world.is_rank_zero or config.all_ranks
        nothing_to_profile = not any(step in remaining_steps for step in self.steps)
        if world.is_rank_zero and self.steps and remaining_steps and nothing_to_profile:
            first, last = remaining_steps[0], remaining_steps[-1]
            log.warning("profile.steps: nothing will be profiled, because this job takes steps %d to %d.", first, last)

    @contextmanager
    def profiling(self, step: int) -> Iterator[None]:
        if step not in self.steps:
            yield
            return
        with slow_phase("profiling"):
            with self._capturing(step) if self.profiles_this_rank else nullcontext():
                yield
            self.world.any(False)  # A barrier, so that the other ranks wait under the watchdog's longer timeout.

    @contextmanager
    def _capturing(self, step: int) -> Iterator[None]:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # At lower levels, the profiler prints each start and stop.
        device = self.world.device
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
        _synchronize(device)  # The GPU may still be running the previous step.
        with _allocator_history(device):
            with profile(activities=activities, record_shapes=True, profile_memory=True, acc_events=True) as capture:
                start_time = time.perf_counter()
                yield
                _synchronize(device)
                seconds = time.perf_counter() - start_time
            try:
                self._write_files(capture, step, seconds)
            except OSError as error:
                log.warning("Cannot write the profile of step %d: %s. Training continues.", step, error)

    def _write_files(self, capture: profile, step: int, seconds: float) -> None:
        device, stem = self.world.device, self.folder / f"step-{step:08d}-rank-{self.world.rank:05d}"
        phases, categories, operators = time_breakdown(capture, device, seconds)
        memory = memory_at_peak(capture, device)
        largest = ", ".join(f"{name} {decimal(size)}" for name, size in memory.most_common(3))
        lines = [
            f"Step {step} took {seconds * 1e3:,.1f} ms under the profiler.",
            *_table("By phase", phases, seconds),
            *_table("By category", categories, seconds),
            *_table("By operator", operators, seconds),
            f"  The step's own allocations peaked at {decimal(memory.total())}. Largest: {largest or 'none'}",
        ]
        summary = "\n".join(lines)
        self.folder.mkdir(exist_ok=True)
        stem.with_suffix(".txt").write_text(summary + "\n")
        stem.with_suffix(".memory.json").write_bytes(msgspec.json.encode(dict(memory.most_common())))
        capture.export_chrome_trace(f"{stem}.trace.json.gz")
        if device.type == "cuda":
            torch.cuda.memory._dump_snapshot(f"{stem}.memory.pickle")
        log.info("%s\n  The trace and the memory snapshot are in %s.*", summary, stem)


def _table(title: str, times: Seconds, total: float) -> list[str]:
    longest = sorted(times.items(), key=lambda row: -row[1])[:ROWS_SHOWN]
    rows = [(name[:NAME_WIDTH], seconds) for name, seconds in longest if seconds > 0]
    return [f"  {title}", *(f"    {seconds * 1e3:9,.1f} ms {seconds / total:4.0%}  {name}" for name, seconds in rows)]


def _synchronize(device: torch.device) -> None:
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
