"""Mixed precision. Built-in modules cast their own weights. Plug-ins run under autocast, as ordinary PyTorch does."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def with_autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype, cache_enabled=False)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Disable autocast for built-in code, which manages its dtypes explicitly but may be called by a plug-in."""
    enabled = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
    return torch.autocast(device.type, enabled=False) if enabled else nullcontext()
