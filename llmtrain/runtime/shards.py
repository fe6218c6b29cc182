"""A rank's part of a tensor, whether or not the tensor is sharded."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class Shard:
    local: Tensor
    offset: tuple[int, ...]  # Of `local` in the whole tensor.
    shape: tuple[int, ...]  # Of the whole tensor.
    placement: str = ""  # With `shape`, it says how the tensor is cut.


def _is_sharded(tensor: Tensor) -> TypeGuard["DTensor"]:
    """Without importing the class, which takes a second that exporting and generating can do without."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's values, sharing memory with `tensor`."""
    return (tensor._local_tensor if _is_sharded(tensor) else tensor).detach()


def shard_of(tensor: Tensor) -> Shard:
    if not _is_sharded(tensor):
        return Shard(local(tensor), (0,) * tensor.ndim, tuple(tensor.shape))
    mesh, offset, size = tensor.device_mesh, [0] * tensor.ndim, list(tensor.shape)
    # FSDP cuts what the tensor axis leaves. torch's own answer lists every row's index, and needs real tensors.
    for axis, placement in reversed(list(enumerate(tensor.placements))):
        if (dim := getattr(placement, "dim", None)) is not None:
            chunk = math.ceil(size[dim] / mesh.size(axis))
            start = min(size[dim], chunk * mesh.get_local_rank(axis))
            offset[dim], size[dim] = offset[dim] + start, min(chunk, size[dim] - start)
    return Shard(local(tensor), tuple(offset), tuple(tensor.shape), str(tensor.placements))
