"""Memory as torch's allocators report it, which includes the kernels' workspace."""

import gc
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile


def allocations(work, device):
    """Return the result of `work()`, its peak memory in bytes, and the bytes that it left allocated."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before, result = torch.cuda.memory_allocated(device), work()
        return result, torch.cuda.max_memory_allocated(device) - before, torch.cuda.memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    allocated = list(accumulate((event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())), initial=0))
    return result, max(allocated), allocated[-1]


def peak_of_a_step(make_step, device):
    """Peak memory of the second step, including the model and the optimizer. The first compiles and creates state."""

    def prepare():
        step = make_step()
        step()
        return step

    step, _, between_steps = allocations(prepare, device)
    return between_steps + allocations(step, device)[1]
