"""Make a forward and a backward kernel into one operator, which `torch.compile` calls without looking inside."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor q_offsets, Tensor k_offsets, int max_q, int max_k, bool causal, int? window"
)


def attention_operator(
    name: str, forward: Callable[..., tuple[Tensor, Tensor]], backward: Callable[..., tuple[Tensor, Tensor, Tensor]]
) -> Callable[..., tuple[Tensor, Tensor]]:
    """`forward(*ARGUMENTS)` returns the output and its log-sum-exp [heads, queries].

    `backward(grad, out, lse, *ARGUMENTS)` returns the gradients of q, k and v. All results are contiguous.
    """
    forward_op = torch.library.custom_op(
        f"llmtrain::{name}", forward, mutates_args=(), schema=f"({ARGUMENTS}) -> (Tensor, Tensor)"
    )
    backward_op = torch.library.custom_op(
        f"llmtrain::{name}_backward",
        backward,
        mutates_args=(),
        schema=f"(Tensor grad, Tensor out, Tensor lse, {ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    )

    def forward_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return q.new_empty(q.shape), q.new_empty(q.size(1), q.size(0), dtype=torch.float32)

    def backward_shapes(*arguments: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.new_empty(tensor.shape) for tensor in arguments[3:6])

    def remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output, *inputs[:5])
        ctx.options = inputs[5:]

    def differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *backward_op(grad, *ctx.saved_tensors, *ctx.options), *[None] * 6

    forward_op.register_fake(forward_shapes)
    backward_op.register_fake(backward_shapes)
    forward_op.register_autograd(differentiate, setup_context=remember)
    return forward_op
