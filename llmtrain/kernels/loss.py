"""The output layer fused with the cross-entropy. It runs on chunks of tokens, and never materialises all logits."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmtrain.runtime.device import is_cpu

IGNORED = -100  # The target of a token that is not predicted, such as padding.
# Logits per chunk: enough to fill a GPU, and few enough to stay in a CPU's cache.
CPU_LOGITS = 2**22
GPU_LOGITS = 2**29
EAGER_GPU_LOGITS = 2**27  # Without compilation, a chunk takes 14 bytes per logit instead of 4.
MIN_CHUNK_TOKENS = 256

ChunkKernel = Callable[..., tuple[Tensor, ...]]  # A function like `chunk_cross_entropy`.


class CrossEntropy(NamedTuple):
    """Sums over the tokens that have a target."""

    loss: Tensor  # Its gradient includes that of the weighted z-loss.
    log_z: Tensor
    z_loss: Tensor | None = None  # (log Z)^2, unweighted.


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    vocab_size: int,
    kernel: ChunkKernel | None = None,
    chunk: int | None = None,
    z_weight: float = 0.0,
) -> CrossEntropy:
    """The summed cross-entropy of `hidden @ weight.T`. Rows beyond `vocab_size` are padding, and get no probability."""
    kernel = kernel or chunk_cross_entropy
    train = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    compiled = train and kernel is not chunk_cross_entropy
    chunk = chunk or chunk_tokens(len(hidden), len(weight), hidden.device, compiled)
    on_chunk = partial(kernel, vocab_size=vocab_size, train=train, z_weight=z_weight)
    return CrossEntropy(*_LinearCrossEntropy.apply(hidden, weight, targets, on_chunk, chunk, train))  # type: ignore[no-untyped-call]


def chunk_tokens(tokens: int, vocab_size: int, device: torch.device, compiled: bool) -> int:
    logits = CPU_LOGITS if is_cpu(device) else GPU_LOGITS if compiled else EAGER_GPU_LOGITS
    max_tokens = max(MIN_CHUNK_TOKENS, logits // vocab_size)
    # The number of chunks is a power of two, which usually divides the batch. Then only one shape is compiled.
    return math.ceil(tokens / (1 << ((tokens - 1) // max_tokens).bit_length()))


def chunk_cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, *, vocab_size: int, train: bool, z_weight: float
) -> tuple[Tensor, ...]:
    """Return the chunk's sums as one tensor, ordered as in `CrossEntropy`. With `train`, also return `gradients`."""
    mask, targets = (targets != IGNORED)[:, None], targets.clamp(min=0)[:, None]
    raw_logits = hidden @ weight.T
    logits = without_padding(raw_logits.float(), vocab_size)
    max_logit = logits.amax(-1, keepdim=True)
    exps = (logits - max_logit).exp()
    sum_exp, target_logit = exps.sum(-1, keepdim=True), raw_logits.gather(-1, targets) - max_logit
    sums = chunk_sums(sum_exp, target_logit, max_logit, mask, z_weight)
    if not train:
        return (sums,)
    exps, target_exp = with_z_loss(exps, target_logit.exp(), sum_exp, max_logit, z_weight)
    return sums, *gradients(hidden, weight, exps, targets, target_exp - sum_exp, mask / sum_exp)


def without_padding(logits: Tensor, vocab_size: int) -> Tensor:
    if vocab_size >= logits.size(-1):
        return logits
    return logits.masked_fill(torch.arange(logits.size(-1), device=logits.device) >= vocab_size, -torch.inf)


def chunk_sums(sum_exp: Tensor, target_logit: Tensor, max_logit: Tensor, mask: Tensor, z_weight: float) -> Tensor:
    """Sum the loss, log Z and z-loss over tokens. `target_logit` and `sum_exp` are relative to `max_logit`."""
    log_z = sum_exp.log() + max_logit
    columns = [sum_exp.log() - target_logit, log_z, *([log_z.square()] if z_weight else [])]
    return torch.where(mask, torch.cat(columns, dim=-1), 0).sum(0)


def with_z_loss(
    exps: Tensor, target_exp: Tensor, sum_exp: Tensor, max_logit: Tensor, z_weight: float
) -> tuple[Tensor, Tensor]:
    """Add z-loss to the gradient by scaling the softmax: the gradient of w (log Z)^2 is 2 w log Z times the softmax."""
    if not z_weight:
        return exps, target_exp
    scale = 1 + 2 * z_weight * (sum_exp.log() + max_logit)
    return exps * scale, target_exp * scale


def gradients(
    hidden: Tensor, weight: Tensor, exps: Tensor, targets: Tensor, target_grad: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of `hidden`, and two factors whose product is the gradient of `weight`.

    The logits' gradient is `exps`, with `target_grad` in the target's column, times `scale`. `scale` is applied to the
    small [tokens, dim] matrices instead of to that gradient, which saves a pass over the logits.
    """
    grad = exps.to(hidden.dtype).scatter_(-1, targets, target_grad.to(hidden.dtype))
    return ((grad @ weight) * scale).to(hidden.dtype), grad, (hidden * scale).to(hidden.dtype)


class _LinearCrossEntropy(torch.autograd.Function):
    """Computes the gradients in the forward pass, while a chunk's logits are in memory, so nothing is recomputed."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, master: Tensor, targets: Tensor, on_chunk: ChunkKernel, size: int, train: bool
    ) -> tuple[Tensor, ...]:
        hidden, weight = hidden.detach(), master.detach().to(hidden.dtype)
        sums = hidden.new_zeros((), dtype=torch.float32)
        ctx.gradients = (torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)) if train else None
        for chunk in (slice(start, start + size) for start in range(0, len(hidden), size)):
            new_sums, *grads = on_chunk(hidden[chunk], weight, targets[chunk])
            sums = sums + new_sums
            if train:
                ctx.gradients[0][chunk] = grads[0]
                _add_product(ctx.gradients[1], grads[1].T, grads[2])
            del grads  # Free them before the next chunk allocates its own.
        loss, *statistics = (each.clone() for each in sums)
        ctx.mark_non_differentiable(*statistics)
        return loss, *statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (grad_hidden, grad_weight), ctx.gradients = ctx.gradients, None
        return grad_hidden.mul_(grad), grad_weight.mul_(grad), None, None, None, None


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    else:
        total += a @ b
