"""Choose a rank's device, and query its memory and speed."""

import ctypes
import gc
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from llmtrain.config.planning import GPUS
from llmtrain.errors import UserError
from llmtrain.runtime.host import free_host_bytes, host_bytes

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # Parameters of glibc's `mallopt`.

_emulated_type: ContextVar[str] = ContextVar("emulated_type", default="cpu")


def claim_device() -> torch.device:
    if not torch.cuda.is_available():
        _keep_freed_memory()
        return torch.device("cpu")
    index, num_gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= num_gpus:
        raise UserError(f"This machine has {num_gpus} GPUs, too few for its ranks. Use --nproc-per-node {num_gpus}.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _keep_freed_memory() -> None:
    """Stop glibc from returning freed tensors' memory to the kernel, which would cause page faults in every step."""
    if platform.libc_ver()[0] == "glibc":
        for threshold in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(threshold, 2**30)


def release_memory(device: torch.device) -> None:
    """Free the memory left by the previous run of a sweep, and reset the peak memory counter."""
    gc.collect()
    if device.type == "cuda" and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def make_deterministic(enabled: bool) -> None:
    if enabled:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if enabled != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(enabled)


def is_cpu(device: torch.device) -> bool:
    """Whether to take a CPU-only code path. False while the CPU emulates a GPU for a memory estimate."""
    return device.type == _emulated_type.get() == "cpu"


@contextmanager
def emulating_device(device_type: str) -> Iterator[None]:
    """Take the code paths of `device_type` on the CPU. Without CUDA, torch can put fake tensors only on the CPU."""
    token = _emulated_type.set(device_type)
    try:
        yield
    finally:
        _emulated_type.reset(token)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()}-thread CPU"


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        precision = "bf16" if has_fast_bf16(device) else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())


def peak_flops(name: str, dtype: torch.dtype) -> float | None:
    """The named GPU's peak FLOP/s. None if it is unknown, in which case no MFU is reported."""
    return next((gpu.tflops * 1e12 for gpu in GPUS.values() if gpu.name == name and dtype == torch.bfloat16), None)


def memory_bytes(device: torch.device) -> int:
    """The total memory per rank."""
    return int(torch.cuda.get_device_properties(device).total_memory) if device.type == "cuda" else host_bytes()


def free_memory_bytes(device: torch.device) -> int:
    """The memory that this rank can still allocate."""
    if device.type != "cuda":
        return free_host_bytes()
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    return int(min(free + torch.cuda.memory_reserved(device), allowed)) - torch.cuda.memory_allocated(device)


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to the device without blocking."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
