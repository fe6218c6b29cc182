"""AdamW on this rank's shards, using torch's fused kernel."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from llmtrain.parallel.offload import on_device
from llmtrain.runtime.shards import Shard, local, shard_of

EPS = 1e-10
CHUNK_ELEMENTS = 2**26  # With its gradient and moments, an offloaded chunk takes 1 GiB of GPU memory.

# Register a meta kernel so that this overload runs on fake tensors. The op is in-place, so the kernel does nothing.
if not torch.ops.aten._fused_adamw_.tensor_lr.has_kernel_for_dispatch_key(torch.DispatchKey.Meta):
    torch.library.impl("aten::_fused_adamw_.tensor_lr", "meta", lambda *_, **__: None)


class AdamW:
    """AdamW for one group of parameters, which share a learning rate and a weight decay."""

    def __init__(self, weights: Mapping[str, Tensor], lr_scale: float, weight_decay: float, offload: bool) -> None:
        self.weights, self.lr_scale, self.weight_decay, self.offload = weights, lr_scale, weight_decay, offload
        self.local_weights = [local(weight) for weight in weights.values()]
        self.exp_avgs = [torch.zeros_like(weight) for weight in self.local_weights]
        self.exp_avg_sqs = [torch.zeros_like(weight) for weight in self.local_weights]

    def step(
        self, lr: Tensor, betas: tuple[float, float], step_count: Tensor, grad_scale: Tensor, applied: Tensor
    ) -> None:
        """Update the parameters. `step_count` includes this step. For `grad_scale` and `applied`, see `Muon.step`."""
        all_grads = [local(weight.grad) for weight in self.weights.values()]  # type: ignore[arg-type]
        for grads, *mutated in self._chunks(all_grads, self.local_weights, self.exp_avgs, self.exp_avg_sqs):
            with (
                on_device(mutated[0], lr.device, self.offload) as weights,
                on_device(mutated[1], lr.device, self.offload) as exp_avgs,
                on_device(mutated[2], lr.device, self.offload) as exp_avg_sqs,
            ):
                torch._fused_adamw_(
                    weights,
                    [grad.to(lr.device, non_blocking=True) for grad in grads],
                    exp_avgs,
                    exp_avg_sqs,
                    [],
                    [step_count] * len(weights),
                    lr=lr * self.lr_scale,
                    beta1=betas[0],
                    beta2=betas[1],
                    weight_decay=self.weight_decay,
                    eps=EPS,
                    amsgrad=False,
                    maximize=False,
                    grad_scale=1 / grad_scale,
                    found_inf=1 - applied,
                )

    def _chunks(self, *lists: list[Tensor]) -> Iterator[Sequence[list[Tensor]]]:
        """Yield all tensors at once. With CPU offload, yield one chunk of one parameter at a time."""
        if not self.offload:
            yield lists
            return
        for tensors in zip(*lists, strict=True):
            for chunks in zip(*(tensor.view(-1).split(CHUNK_ELEMENTS) for tensor in tensors), strict=True):
                yield [[chunk] for chunk in chunks]

    def update_norms(self, lr: Tensor, betas: tuple[float, float], step_count: Tensor) -> list[Tensor]:
        """The norms of the last step's updates, recomputed from the moments since the kernel does not return them."""
        lr, step_count = (scalar.to(self.exp_avgs[0].device) for scalar in (lr, step_count))
        correction1, correction2 = (1 - beta ** step_count.clamp(min=1) for beta in betas)
        return [
            (exp_avg / (exp_avg_sq / correction2).sqrt_().add_(EPS)).norm() * lr * self.lr_scale / correction1
            for exp_avg, exp_avg_sq in zip(self.exp_avgs, self.exp_avg_sqs, strict=True)
        ]

    def state(self) -> dict[str, Shard]:
        """The moments, by their names in a checkpoint: "mean" for `exp_avg` and "square" for `exp_avg_sq`."""
        return {
            f"{name}.{kind}": replace(shard_of(weight), local=moment)
            for kind, moments in (("mean", self.exp_avgs), ("square", self.exp_avg_sqs))
            for (name, weight), moment in zip(self.weights.items(), moments, strict=True)
        }
