"""The matmuls of all experts in one kernel. It is a custom operator because torch traces its own only in bf16."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.library.custom_op("llmtrain::grouped_product", mutates_args=())
def grouped_product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """[tokens, m] times [groups, m, n] gives [tokens, n]. `ends` says where each group's tokens end.

    [m, tokens] times [tokens, n] gives [groups, m, n], which is the gradient of the weights.
    """
    return F.grouped_mm(a, b, offs=ends)


@grouped_product.register_fake
def _fake(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty(*(ends.shape if b.ndim == 2 else ()), a.size(0), b.size(-1))


def _setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    (a, b, ends), grad = ctx.saved_tensors, grad.contiguous()
    return grouped_product(grad, b.mT, ends), grouped_product(grad.T, a, ends).mT, None


grouped_product.register_autograd(_backward, setup_context=_setup_context)
