"""Grouped matmul: the matmuls of all experts in one kernel.

It is wrapped in a custom operator because torch.compile can trace `F.grouped_mm` only in bf16.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.library.custom_op("llmtrain::grouped_product", mutates_args=())
def grouped_product(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """Multiply each group of tokens by that group's matrix. `offsets` holds the end index of each group.

    [tokens, m] times [groups, m, n] gives [tokens, n]. For the weight gradient, [m, tokens] times [tokens, n] gives
    [groups, m, n].
    """
    return F.grouped_mm(a, b, offs=offsets)


@grouped_product.register_fake
def _fake(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return a.new_empty(*(offsets.shape if b.ndim == 2 else ()), a.size(0), b.size(-1))


def _setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    (a, b, offsets), grad = ctx.saved_tensors, grad.contiguous()
    return grouped_product(grad, b.mT, offsets), grouped_product(grad.T, a, offsets).mT, None


grouped_product.register_autograd(_backward, setup_context=_setup_context)
