"""A rank's part of a tensor, whether or not the tensor is sharded."""

from dataclasses import dataclass

from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class Shard:
    local: Tensor
    offset: tuple[int, ...]  # Of `local` in the whole tensor.
    shape: tuple[int, ...]  # Of the whole tensor.
    placement: str = ""  # With `shape`, it says how the tensor is cut.


def local(tensor: Tensor) -> Tensor:
    """This rank's values, sharing memory with `tensor`."""
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def shard_of(tensor: Tensor) -> Shard:
    if not isinstance(tensor, DTensor):
        return Shard(local(tensor), (0,) * tensor.ndim, tuple(tensor.shape))
    with unset_fake_temporarily():  # torch works the offset out with tensors.
        offset = tensor.__create_chunk_list__()[0].offsets
    return Shard(local(tensor), tuple(offset), tuple(tensor.shape), str(tensor.placements))
