"""A rank's shard of a tensor. An unsharded tensor counts as a single shard."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class Shard:
    local: Tensor
    offset: tuple[int, ...]  # Where `local` starts in the full tensor.
    shape: tuple[int, ...]  # The shape of the full tensor.
    placement: str = ""  # Together with `shape`, this determines how the tensor is sharded.


def _is_sharded(tensor: Tensor) -> TypeGuard["DTensor"]:
    """Whether `tensor` is a `DTensor`. `isinstance` needs an import that would slow export and generation by 1 s."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's values, sharing memory with `tensor`."""
    return (tensor._local_tensor if _is_sharded(tensor) else tensor).detach()


def shard_of(tensor: Tensor) -> Shard:
    if not _is_sharded(tensor):
        return Shard(local(tensor), (0,) * tensor.ndim, tuple(tensor.shape))
    mesh, offset, size = tensor.device_mesh, [0] * tensor.ndim, list(tensor.shape)
    # Tensor parallelism shards first, and FSDP shards the result. torch's function for these offsets is not used,
    # because it builds an index of every row and does not work on fake tensors.
    for axis, placement in reversed(list(enumerate(tensor.placements))):
        if (dim := getattr(placement, "dim", None)) is not None:
            chunk = math.ceil(size[dim] / mesh.size(axis))
            start = min(size[dim], chunk * mesh.get_local_rank(axis))
            offset[dim], size[dim] = offset[dim] + start, min(chunk, size[dim] - start)
    return Shard(local(tensor), tuple(offset), tuple(tensor.shape), str(tensor.placements))
