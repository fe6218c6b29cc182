"""Break a profile down by phase, by category of operator, and by operator.

torch's `key_averages` table groups only by operator, and does not show which tensors were alive at peak memory.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch._C._profiler import _ExtraFields_Allocation, _ProfilerEvent
from torch.autograd import DeviceType
from torch.profiler import profile

PHASES = ("data", "forward", "backward", "optimizer")  # The names of the step's `record_function` ranges.
# Patterns for the name of a CPU operator or a GPU kernel. The first match wins.
CATEGORIES = {
    "communication": re.compile(r"nccl|gloo|c10d|FSDP::"),
    "attention": re.compile(r"attention|attn|flash|fmha|^llmtrain::blocked"),
    "matmuls": re.compile(r"mm_?$|gemm|matmul|nvjet|cutlass|grouped_product"),
    "copies": re.compile(r"copy_|^aten::cat$|Memcpy|Memset"),
}

Seconds = dict[str, float]


def time_breakdown(capture: profile, device: torch.device, total: float) -> tuple[Seconds, Seconds, Seconds]:
    """Return the device's time by phase, by category and by operator. The capture lasted `total` seconds."""
    on_gpu = device.type == "cuda"
    events = [event for event in capture.events() if not event.is_async]
    host_events = [event for event in events if event.device_type == DeviceType.CPU]
    phase_events = [event for event in host_events if event.name in PHASES]

    def seconds(event: Any) -> float:
        return float(event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e6

    phases: Seconds = defaultdict(float)
    for phase in phase_events:
        # Match by time, not by nesting, because a GPU's backward pass is launched from another thread.
        span = phase.time_range
        events_in_phase = (event for event in host_events if span.start <= event.time_range.start < span.end)
        phases[phase.name] += sum(map(seconds, events_in_phase)) if on_gpu else span.elapsed_us() / 1e6
    phases["other"] = total - sum(phases.values())

    categories: Seconds = defaultdict(float)
    operators: Seconds = defaultdict(float)
    kernels = [event for event in events if event.device_type == DeviceType.CUDA and not event.is_user_annotation]
    for event in kernels if on_gpu else host_events:
        if event.name not in PHASES:
            categories[category_of(event.name)] += seconds(event)
            operators[event.name] += seconds(event)
    categories["idle" if on_gpu else "Python and waiting"] = total - sum(categories.values())
    return phases, categories, operators


def category_of(name: str) -> str:
    return next((category for category, pattern in CATEGORIES.items() if pattern.search(name)), "other operators")


def memory_at_peak(capture: profile, device: torch.device) -> Counter[str]:
    """Return the live bytes at peak memory, by the operator that allocated them."""
    assert capture.profiler and capture.profiler.kineto_results
    roots = capture.profiler.kineto_results.experimental_event_tree()
    changes = sorted(change for root in roots for change in _allocations(root, device, ""))
    live_sizes: dict[int, int] = {}
    live_bytes = peak_bytes = peak_index = 0
    for index, (_, address, size, _) in enumerate(changes, 1):
        live_bytes += max(size, 0) - live_sizes.pop(address, 0)
        live_sizes[address] = max(size, 0)
        if live_bytes > peak_bytes:
            peak_bytes, peak_index = live_bytes, index
    last_change = {address: (size, operator) for _, address, size, operator in changes[:peak_index]}
    by_operator: Counter[str] = Counter()
    for size, operator in last_change.values():
        by_operator[operator] += max(size, 0)
    return +by_operator


def _allocations(event: _ProfilerEvent, device: torch.device, outermost: str) -> Iterator[tuple[int, int, int, str]]:
    """Yield the time, address, size (negative for a free) and outermost operator of each allocation."""
    details = event.extra_fields
    if isinstance(details, _ExtraFields_Allocation) and details.device.type == device.type:
        yield event.start_time_ns, details.ptr, details.alloc_size, outermost or "unknown"
    name = "" if event.name in PHASES else event.name.removeprefix("autograd::engine::evaluate_function: ")
    for child in event.children:
        yield from _allocations(child, device, outermost or name)
