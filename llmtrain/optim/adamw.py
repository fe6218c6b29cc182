"""AdamW by torch's fused kernel, on this rank's shards."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor

from llmtrain.parallel.offload import on_device
from llmtrain.runtime.shards import Shard, local, shard_of

EPS = 1e-10
PIECE_ELEMENTS = 2**26  # With its gradient and moments, an offloaded piece takes 1 GiB of the device.

# torch cannot run this overload on fake tensors. It works in place, so there is nothing to describe.
if not torch.ops.aten._fused_adamw_.tensor_lr.has_kernel_for_dispatch_key(torch.DispatchKey.Meta):
    torch.library.impl("aten::_fused_adamw_.tensor_lr", "meta", lambda *_, **__: None)


class AdamW:
    """Updates parameters that share a learning rate and a weight decay."""

    def __init__(self, weights: Mapping[str, Tensor], lr_scale: float, weight_decay: float, offload: bool) -> None:
        self.weights, self.lr_scale, self.weight_decay, self.offload = weights, lr_scale, weight_decay, offload
        self.locals = [local(weight) for weight in weights.values()]
        self.exp_avgs = [torch.zeros_like(weight) for weight in self.locals]
        self.exp_avg_sqs = [torch.zeros_like(weight) for weight in self.locals]

    def step(self, lr: Tensor, betas: tuple[float, float], updates: Tensor, scale: Tensor, applied: Tensor) -> None:
        """`updates` counts the steps taken, this one included. `scale` and `applied` are as for Muon."""
        all_grads = [local(weight.grad) for weight in self.weights.values()]  # type: ignore[arg-type]
        for grads, *changed in self._portions(all_grads, self.locals, self.exp_avgs, self.exp_avg_sqs):
            with ExitStack() as lent:
                weights, exp_avgs, exp_avg_sqs = (
                    lent.enter_context(on_device(x, lr.device, self.offload)) for x in changed
                )
                torch._fused_adamw_(
                    weights,
                    [grad.to(lr.device, non_blocking=True) for grad in grads],
                    exp_avgs,
                    exp_avg_sqs,
                    [],
                    [updates] * len(weights),
                    lr=lr * self.lr_scale,
                    beta1=betas[0],
                    beta2=betas[1],
                    weight_decay=self.weight_decay,
                    eps=EPS,
                    amsgrad=False,
                    maximize=False,
                    grad_scale=1 / scale,
                    found_inf=1 - applied,
                )

    def _portions(self, *lists: list[Tensor]) -> Iterator[Sequence[list[Tensor]]]:
        """Everything at once, or if it is offloaded, one piece of one parameter at a time."""
        if not self.offload:
            yield lists
            return
        for tensors in zip(*lists, strict=True):
            for pieces in zip(*(tensor.view(-1).split(PIECE_ELEMENTS) for tensor in tensors), strict=True):
                yield [[piece] for piece in pieces]

    def update_norms(self, lr: Tensor, betas: tuple[float, float], updates: Tensor) -> list[Tensor]:
        """Of the last step. The kernel does not tell, but they follow from the moments."""
        lr, updates = (scalar.to(self.exp_avgs[0].device) for scalar in (lr, updates))
        first, second = (1 - beta ** updates.clamp(min=1) for beta in betas)
        pairs = zip(self.exp_avgs, self.exp_avg_sqs, strict=True)
        return [
            (mean / (square / second).sqrt_().add_(EPS)).norm() * lr * self.lr_scale / first for mean, square in pairs
        ]

    def state(self) -> dict[str, Shard]:
        return {
            f"{name}.{kind}": replace(shard_of(weight), local=moment)
            for kind, moments in (("mean", self.exp_avgs), ("square", self.exp_avg_sqs))
            for (name, weight), moment in zip(self.weights.items(), moments, strict=True)
        }
