"""Tensor parallelism with sequence-parallel norms, as in Megatron-LM (arXiv 2205.05198).

Between layers, each rank holds a slice of the tokens. A layer's `tensor_parallel_plan` names its linear layers. A
"colwise" layer all-gathers the tokens and computes this rank's heads or hidden features. A "rowwise" layer takes those
features, and reduce-scatters its result. Weights are DTensors, so FSDP and checkpoints know how they are sharded.
Activations stay plain tensors, so the model and its kernels need no changes.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from llmtrain.errors import UserError
from llmtrain.model import Block, Model
from llmtrain.model.conv import DepthwiseConv
from llmtrain.model.feed_forward import MLP
from llmtrain.model.linear import Linear
from llmtrain.model.plugins import is_built_in
from llmtrain.model.tables import Table
from llmtrain.parallel import vocabulary
from llmtrain.parallel.collectives import all_gather, all_reduce, reduce_scatter
from llmtrain.runtime.shards import local

OUTPUTS, INPUTS = 0, 1  # The dimensions of a weight.


def _colwise_forward(self: Any, x: Tensor) -> Tensor:
    bias = None if self.bias is None else self.bias.to_local().to(x.dtype)
    return self.matmul(all_gather(x, self.weight.device_mesh), self.weight.to_local().to(x.dtype), bias)  # type: ignore[no-any-return]


def _rowwise_forward(self: Any, x: Tensor) -> Tensor:
    y = reduce_scatter(self.matmul(x, self.weight.to_local().to(x.dtype), None), self.weight.device_mesh)
    return y if self.bias is None else y + self.bias.to(y.dtype)


# A sharded layer gets one of these classes. A `forward` set on each instance would make every block compile again.
_CLASSES = {
    (base, style): type(f"{style.title()}Linear", (base,), {"forward": forward, "matmul": staticmethod(F.linear)})
    for base in (Linear, nn.Linear)
    for style, forward in (("colwise", _colwise_forward), ("rowwise", _rowwise_forward))
} | {
    # These layers treat each feature independently, so they need no communication.
    (base, "colwise"): type(f"Colwise{base.__name__}", (base,), {"local_weight": lambda self: self.weight.to_local()})
    for base in (DepthwiseConv, Table)
}


def split_tensors(model: Model, axis: DeviceMesh) -> None:
    for module in list(model.modules()):
        if plan := plan_of(module):
            _apply_plan(module, plan, axis)
    _shard(model, ("embedding", "head"), OUTPUTS, axis)
    vocabulary.split_vocabulary(model, axis)
    # A one-entry cache: the last batch's local token ids, and its all-gathered tensors.
    gathered: list[Any] = [None, None]

    def with_all_tokens(_block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """All-gather the batch's per-token tensors, to match the tokens that a mixer's colwise layer gathers."""
        x, batch = inputs
        if batch.tokens is not gathered[0]:
            slices = {name: getattr(batch, name) for name in ("tokens", "positions", "rotation")}
            gathered[:] = (
                batch.tokens,
                {name: all_gather(tensor, axis) for name, tensor in slices.items() if tensor is not None},
            )
        return x, replace(batch, **gathered[1])

    for module in model.modules():
        if isinstance(module, Block):
            module.register_forward_pre_hook(with_all_tokens)


def plan_of(module: nn.Module) -> Mapping[str, str] | None:
    """Return the module's `tensor_parallel_plan`, or None.

    A plug-in does not inherit a built-in class's plan, because it would not cover the layers that the plug-in adds.
    """
    owner = next((each for each in type(module).__mro__ if "tensor_parallel_plan" in vars(each)), None)
    inherited = owner is not None and is_built_in(owner) and not is_built_in(type(module))
    return None if inherited else getattr(module, "tensor_parallel_plan", None)


def split_dimension(weight: Tensor) -> int | None:
    """The dimension along which tensor parallelism shards a parameter, if it does."""
    if isinstance(weight, DTensor) and "tensor" in (weight.device_mesh.mesh_dim_names or ()):
        return cast(Shard, weight.placements[-1]).dim
    return None


def sum_replicated_gradients(weights: Iterable[Tensor], axis: DeviceMesh) -> None:
    """All-reduce the gradients of replicated weights, such as norms. Each rank saw only its tokens or heads."""
    grads = [local(weight.grad) for weight in weights if split_dimension(weight) is None]  # type: ignore[arg-type]
    flat = torch.cat([grad.flatten() for grad in grads])
    sums = all_reduce(flat.to(axis.device_type), "sum", axis).to(flat.device).split([grad.numel() for grad in grads])
    torch._foreach_copy_(grads, [total.view_as(grad) for total, grad in zip(sums, grads, strict=True)])


def _apply_plan(module: nn.Module, plan: Mapping[str, str], axis: DeviceMesh) -> None:
    owner, submodules = f"{type(module).__name__}.tensor_parallel_plan", dict[str, Any](module.named_modules())
    if is_built_in(type(module)):  # Its plan also names optional layers.
        plan = {name: style for name, style in plan.items() if name in submodules}
    for name, style in plan.items():
        if (type(submodules.get(name)), style) not in _CLASSES:
            raise UserError(f"{owner} has {name!r}: {style!r}. Map each nn.Linear's name to 'colwise' or 'rowwise'.")
    uneven = [
        name
        for name, style in plan.items()
        if style == "colwise" and _num_output_groups(submodules[name]) % axis.size()
    ]
    if uneven and isinstance(module, MLP) and is_built_in(type(module)):
        return  # Each rank keeps a full copy, and applies it to its own tokens.
    if uneven:
        raise UserError(f"parallel.tensor={axis.size()} does not divide the outputs of {uneven[0]!r} in {owner}.")
    for name, style in plan.items():
        layer = submodules[name]
        if style == "colwise":
            _shard(layer, ("weight", "bias"), getattr(layer, "output_dim", OUTPUTS), axis)
        else:
            _shard(layer, ("weight",), INPUTS, axis)
        layer.__class__ = _CLASSES[type(layer), style]


def _num_output_groups(layer: Any) -> int:
    """The number of indivisible row groups in a layer's output dimension."""
    outputs: int = layer.weight.size(getattr(layer, "output_dim", OUTPUTS))
    return outputs // (sum(layer.parts.rows) if isinstance(layer, Linear) else 1)


def _shard(module: nn.Module, names: Iterable[str], dim: int, axis: DeviceMesh) -> None:
    for name in names:
        if (full := getattr(module, name, None)) is not None:
            sharded = distribute_tensor(full, axis, [Shard(dim)], src_data_rank=None)
            setattr(module, name, nn.Parameter(sharded, full.requires_grad))
