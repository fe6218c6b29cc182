"""Collectives on plain tensors along one mesh axis. They work with autograd and `torch.compile`."""

from torch import Tensor
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard


def all_gather(x: Tensor, axis: DeviceMesh | None) -> Tensor:
    """Concatenate all ranks' rows. Each rank uses the result for different work, so the gradients are summed."""
    if axis is None:
        return x
    return (
        DTensor.from_local(x, axis, [Shard(0)]).redistribute(axis, [Replicate()]).to_local(grad_placements=[Partial()])
    )


def reduce_scatter(x: Tensor, axis: DeviceMesh) -> Tensor:
    """This rank's rows of the sum over all ranks."""
    return DTensor.from_local(x, axis, [Partial()]).redistribute(axis, [Shard(0)]).to_local()


def all_reduce(x: Tensor, operation: str, axis: DeviceMesh) -> Tensor:
    """The `sum` or the `max` over all ranks."""
    return DTensor.from_local(x, axis, [Partial(operation)]).full_tensor()


def all_to_all(x: Tensor, axis: DeviceMesh) -> Tensor:
    """Send `x[i]` to rank i. In the result, entry i is the part received from rank i."""
    # Without the wait, the result is an async tensor wrapper, which a custom kernel cannot read.
    received: Tensor = functional.wait_tensor(functional.all_to_all_single(x.contiguous(), None, None, axis))
    return received
