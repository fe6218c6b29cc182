"""FSDP2, or HSDP if the mesh has replicas."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from llmtrain.config.parallel import ZeroStage
from llmtrain.errors import UserError
from llmtrain.model import Model
from llmtrain.parallel.mesh import Mesh


def shard(model: Model, mesh: Mesh, offload: bool, zero_stage: ZeroStage) -> None:
    offloading = CPUOffloadPolicy(pin_memory=mesh.data.device_type == "cuda") if offload else OffloadPolicy()
    blocks, fp32_weights = model.all_blocks(), {model.get_parameter(name) for name in model.fp32_parameters()}
    block_weights = [weight for block in blocks for weight in block.parameters()]
    if len(set(block_weights)) < len(block_weights):
        raise UserError(
            "Two different blocks share a parameter, which FSDP cannot shard. Use one block twice, "
            "or keep the shared module outside `self.blocks`."
        )

    def apply(module: nn.Module, needs_fp32: bool, reshard_after_forward: bool) -> None:
        # FSDP all-gathers a module's parameters in one dtype. Inputs are not cast, because that would round RoPE's
        # rotation to bf16.
        dtype = torch.float32 if needs_fp32 else model.dtype
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        fully_shard(
            module,
            mesh=mesh.data,
            mp_policy=policy,
            offload_policy=offloading,
            reshard_after_forward=reshard_after_forward,
        )

    for block in blocks:
        # The backward pass starts with the last block, which would otherwise be gathered again at once.
        reshard = zero_stage == 3 and block is not blocks[-1]
        apply(block, not fp32_weights.isdisjoint(block.parameters()), reshard_after_forward=reshard)
    apply(model, bool(fp32_weights - set(block_weights)), reshard_after_forward=False)
    for unit in _units(model):
        # Gradients are summed here, and divided later by the number of target tokens.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)


def prepare_backward(model: nn.Module, zero_stage: ZeroStage, offload: bool, *, is_last: bool) -> None:
    """Set which resharding and gradient reductions FSDP defers to the last micro-batch. Call it before backward."""
    if not isinstance(model, FSDPModule):
        return
    model.set_reshard_after_backward(is_last or zero_stage == 3)
    # Until they are reduced, FSDP accumulates the unsharded gradients in `reduce_dtype`, which is fp32.
    model.set_requires_gradient_sync(is_last or zero_stage > 1)
    # With CPU offload, all-reduce over the replicas in every micro-batch. FSDP keeps a gradient on the GPU until its
    # all-reduce, so deferring that would defeat the offload.
    model.set_requires_all_reduce(is_last or offload)
    if zero_stage == 1 and not is_last:
        for unit in _units(model):
            # FSDP cannot accumulate gradients for a block that never ran, and so was never all-gathered. For the other
            # blocks, this is a no-op.
            unit.unshard()


def broadcast_from_rank_zero(buffers: Iterable[Tensor]) -> None:
    """Broadcast rank 0's buffers to all ranks, as in DDP, because a checkpoint holds only one copy of each."""
    by_dtype = defaultdict[torch.dtype, list[Tensor]](list)
    for buffer in buffers:
        by_dtype[buffer.dtype].append(buffer.detach())
    for same_dtype in by_dtype.values():
        dist.broadcast(flat := torch.cat([buffer.flatten() for buffer in same_dtype]), 0)
        for buffer, values in zip(same_dtype, flat.split([buffer.numel() for buffer in same_dtype]), strict=True):
            buffer.copy_(values.view_as(buffer))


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
