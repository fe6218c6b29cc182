"""Measure throughput, MFU and peak memory across all ranks."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from llmtrain.runtime.device import device_name, peak_flops, peak_memory_bytes
from llmtrain.runtime.world import World


class Meter:
    def __init__(self, dtype: torch.dtype, tokens: int, world: World) -> None:
        self.world = world
        slowest_flops = world.min(
            peak_flops(device_name(world.device), dtype) or 0
        )  # Every rank waits for the slowest GPU.
        self.peak_flops = slowest_flops * world.size
        self.last_read_time, self.tokens, self.data_wait_s, self.num_readings = time.perf_counter(), tokens, 0.0, 0

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self.data_wait_s += time.perf_counter() - start_time

    def read(self, tokens: int, flops_per_token: float) -> dict[str, float]:
        """Return the metrics since the last call."""
        now = time.perf_counter()
        tokens_per_s = (tokens - self.tokens) / (now - self.last_read_time)
        metrics = {
            "perf/tokens_per_s": tokens_per_s,
            "perf/peak_memory_gib": self.world.max(peak_memory_bytes(self.world.device)) / 2**30,
            "perf/data_wait_s": self.world.max(self.data_wait_s),
        }
        if self.peak_flops:
            metrics["perf/mfu"] = tokens_per_s * flops_per_token / self.peak_flops
        self.last_read_time, self.tokens, self.data_wait_s, self.num_readings = now, tokens, 0.0, self.num_readings + 1
        return metrics
