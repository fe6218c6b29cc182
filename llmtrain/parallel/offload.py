"""Move offloaded tensors to the GPU for the optimizer step, so that the step needs no CPU cores."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def on_device(tensors: Sequence[Tensor], device: torch.device, offloaded: bool) -> Iterator[list[Tensor]]:
    """Copy the tensors to the device for an in-place update, and back afterwards. A no-op unless `offloaded`."""
    if not offloaded:
        yield list(tensors)
        return
    copies = [tensor.to(device, non_blocking=True, copy=True) for tensor in tensors]
    yield copies
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor.copy_(copy)
