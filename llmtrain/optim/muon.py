"""Muon: SGD with Nesterov momentum and orthogonalised updates.

Each matrix in a fused weight, such as QKV, is orthogonalised separately.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from llmtrain.model.parameter_groups import Matrix
from llmtrain.optim.orthogonalise import orthogonalise
from llmtrain.optim.owners import Owners
from llmtrain.parallel.mesh import Mesh
from llmtrain.parallel.offload import on_device
from llmtrain.parallel.tensor import split_dimension
from llmtrain.runtime.shards import Shard, local, shard_of

STACK_ELEMENTS = 2**27  # Maximum elements per rank in one Newton-Schulz batch. This limits peak memory.


class Stack:
    """Matrices of the same shape, batched so that they share kernel launches and collectives."""

    def __init__(self, layers: Mapping[str, Matrix], first_owner: int, mesh: Mesh | None, offload: bool) -> None:
        layer = next(iter(layers.values()))
        self.parts, self.experts, self.offload = layer.parts, layer.experts, offload
        self.owners = mesh and Owners(layer.weight, len(layers), first_owner, mesh)
        self.weights = {name: layer.weight for name, layer in layers.items()}
        self.local_weights = [local(weight) for weight in self.weights.values()]
        self.momentum = self.local_weights[0].new_zeros(len(layers), *self.local_weights[0].shape)
        self.update_norms = self.local_weights[0].new_zeros(len(layers))

    def directions(self, beta: Tensor, grad_scale: Tensor, applied: Tensor, dtype: torch.dtype) -> Tensor:
        """Update the momentum. Return the Nesterov directions of the matrices that this rank owns, unsharded."""
        grads = [local(weight.grad) for weight in self.weights.values()]  # type: ignore[arg-type]
        stacked = torch.stack([grad.to(grad_scale.device, non_blocking=True) for grad in grads])
        stacked.mul_(grad_scale).nan_to_num_(0, 0, 0)
        with on_device([self.momentum], grad_scale.device, self.offload) as [momentum]:
            momentum.lerp_(stacked, (1 - beta) * applied)
            directions = stacked.lerp_(momentum, beta).to(dtype)
        return self.owners.gather(directions) if self.owners else directions

    def orthogonalised(self, fused: Tensor) -> Tensor:
        if not len(fused):
            return fused
        matrices = self.parts.split(fused.unflatten(1, (self.experts, -1)).flatten(0, 1))
        updates = [orthogonalise(m) * max(1, m.size(1) / m.size(2)) ** 0.5 for m in matrices]
        return self.parts.join(updates).view_as(fused)

    def apply(self, matrices: Tensor, lr: Tensor, weight_decay: float) -> None:
        shards = self.owners.scatter(matrices, self.momentum.size(1)) if self.owners else matrices
        updates = shards * lr.view(1)  # In fp32.
        self.update_norms.copy_(torch.linalg.vector_norm(updates, dim=(1, 2)))
        with on_device(self.local_weights, lr.device, self.offload) as weights:
            torch._foreach_mul_(weights, 1 - lr * weight_decay)
            torch._foreach_sub_(weights, updates.unbind())


class Muon:
    """Distributed Muon. Each matrix is orthogonalised on one rank, its owner.

    Stacks with different owners run in parallel, as one round.
    """

    def __init__(self, layers: Mapping[str, Matrix], dtype: torch.dtype, mesh: Mesh | None, offload: bool) -> None:
        self.dtype, self.rounds = dtype, list[list[Stack]]()
        num_replicas, ranks_per_replica = (mesh.layout.replicate, mesh.replica.size()) if mesh else (1, 1)
        busy_ranks = ranks_per_replica
        for same_shape in _stacks(layers, ranks_per_replica):
            num_owners = math.ceil(len(same_shape) / num_replicas)
            if busy_ranks + num_owners > ranks_per_replica:
                self.rounds.append([])
                busy_ranks = 0
            self.rounds[-1].append(Stack(same_shape, busy_ranks, mesh, offload))
            busy_ranks += num_owners
        self.stacks = [stack for stacks in self.rounds for stack in stacks]

    def step(self, lr: Tensor, beta: Tensor, weight_decay: float, grad_scale: Tensor, applied: Tensor) -> None:
        """Update the matrices, after multiplying their gradients by `grad_scale`.

        `applied` is 1, or 0 to skip the step. A skipped step changes nothing, even if the gradients are NaN.
        """
        for stacks in self.rounds:
            matrices = [stack.directions(beta, grad_scale, applied, self.dtype) for stack in stacks]
            matrices = [stack.orthogonalised(directions) for stack, directions in zip(stacks, matrices, strict=True)]
            for stack in stacks:
                stack.apply(matrices.pop(0), lr * applied, weight_decay)

    def update_norms(self) -> dict[str, Tensor]:
        return {
            name: norm for stack in self.stacks for name, norm in zip(stack.weights, stack.update_norms, strict=True)
        }

    def state(self) -> dict[str, Shard]:
        return {
            f"{name}.momentum": replace(shard_of(weight), local=momentum)
            for stack in self.stacks
            for (name, weight), momentum in zip(stack.weights.items(), stack.momentum, strict=True)
        }


def _stacks(layers: Mapping[str, Matrix], ranks_per_replica: int) -> list[dict[str, Matrix]]:
    """Group the matrices into stacks of the same shape, largest first.

    A round is as slow as its largest matrix, so similar sizes should share a round. With this order, rank 0 also has
    the highest peak memory.
    """
    same_shape = defaultdict(list)
    for name, layer in sorted(layers.items(), key=lambda item: -item[1].weight.numel()):
        same_shape[layer.weight.shape, layer.parts, layer.experts, split_dimension(layer.weight)].append((name, layer))
    stacks = []
    for (shape, *_), items in same_shape.items():
        size = max(1, STACK_ELEMENTS // shape.numel()) * ranks_per_replica
        stacks += [dict(items[start : start + size]) for start in range(0, len(items), size)]
    return stacks
