"""FSDP2, or HSDP if the mesh has replicas."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from llmtrain.model import Model
from llmtrain.parallel.mesh import Mesh


def shard(model: Model, mesh: Mesh, offload: bool) -> None:
    # Casting a block's inputs would round RoPE's rotation to bf16.
    policy = MixedPrecisionPolicy(param_dtype=model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offloading = CPUOffloadPolicy(pin_memory=mesh.data.device_type == "cuda") if offload else OffloadPolicy()
    apply = partial(fully_shard, mesh=mesh.data, mp_policy=policy, offload_policy=offloading)
    blocks = model.all_blocks()
    for block in blocks:
        # The backward pass starts with the last block, which would otherwise be gathered again at once.
        apply(block, reshard_after_forward=block is not blocks[-1])
    apply(model, reshard_after_forward=False)
    for unit in _units(model):
        # Gradients are summed here, and divided later by the number of target tokens.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)


def set_replica_sync(model: nn.Module, enabled: bool) -> None:
    """Whether backward all-reduces gradients across replicas. That is needed only in a step's last micro-batch."""
    if isinstance(model, FSDPModule):
        model.set_requires_all_reduce(enabled)


def broadcast_from_rank_zero(buffers: Iterable[Tensor]) -> None:
    """As in DDP, rank 0's buffers replace the others'. A checkpoint holds only one copy of each."""
    for buffer in buffers:
        dist.broadcast(buffer, 0)


@contextmanager
def forward_only(model: nn.Module) -> Iterator[None]:
    """For evaluation and sampling: no dropout, no gradients and no compilation. Parameters are resharded afterwards."""
    model.eval()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield
    model.train()
    for unit in _units(model):
        unit.reshard()


def _units(model: nn.Module) -> list[FSDPModule]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]
