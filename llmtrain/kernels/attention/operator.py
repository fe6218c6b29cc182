"""Wrap a forward and a backward kernel in a custom operator, which `torch.compile` calls without tracing it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from llmtrain.kernels.attention.interface import Attend, Spans

ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor q_offsets, Tensor k_offsets, int max_q, int max_k, bool causal, int? window"
)


def attention_operator(name: str, forward: Callable[..., Any], backward: Callable[..., Any], *, on_cpu: bool) -> Attend:
    """Register the two kernels as a differentiable custom op, and return it as a backend.

    `forward(*ARGUMENTS)` returns the output and its log-sum-exp [heads, queries].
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

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output, *inputs[:5])
        ctx.options = inputs[5:]

    def autograd_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *backward_op(grad, *ctx.saved_tensors, *ctx.options), *[None] * 6

    def attend(
        q: Tensor, k: Tensor, v: Tensor, spans: Spans, *, causal: bool, window: int | None, dropout: float = 0
    ) -> Any:
        assert not dropout
        offsets = (spans.host_queries, spans.host_keys) if on_cpu else (spans.queries, spans.keys)
        return forward_op(q, k, v, *offsets, spans.max_queries, spans.max_keys, causal, window)[0]

    forward_op.register_fake(forward_shapes)
    backward_op.register_fake(backward_shapes)
    forward_op.register_autograd(autograd_backward, setup_context=setup_context)
    return attend
