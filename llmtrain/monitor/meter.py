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
        slowest = world.min(peak_flops(device_name(world.device), dtype) or 0)  # Every rank waits for the slowest GPU.
        self.peak_flops = slowest * world.size
        self.since, self.tokens, self.waited, self.readings = time.perf_counter(), tokens, 0.0, 0

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.waited += time.perf_counter() - began

    def read(self, tokens: int, flops_per_token: float) -> dict[str, float]:
        """Return the metrics since the last call."""
        now = time.perf_counter()
        speed = (tokens - self.tokens) / (now - self.since)
        metrics = {
            "perf/tokens_per_s": speed,
            "perf/peak_memory_gib": self.world.max(peak_memory_bytes(self.world.device)) / 2**30,
            "perf/data_wait_s": self.world.max(self.waited),
        }
        if self.peak_flops:
            metrics["perf/mfu"] = speed * flops_per_token / self.peak_flops
        self.since, self.tokens, self.waited, self.readings = now, tokens, 0.0, self.readings + 1
        return metrics
