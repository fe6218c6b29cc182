"""The fused GPU kernels: flash-attn 2 and 3, and torch's `varlen_attn`, each adapted to the `Attend` interface."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor

from llmtrain.kernels.attention.interface import Attend, Spans, window_extent


def flash2() -> Attend:
    # With only version 4 installed, `import flash_attn` succeeds too. Importing the function tells them apart.
    from flash_attn import flash_attn_varlen_func

    return _adapt(flash_attn_varlen_func)


def flash3() -> Attend:
    from flash_attn_interface import flash_attn_varlen_func

    return _adapt(flash_attn_varlen_func)


def varlen() -> Attend:
    from torch.nn.attention.varlen import varlen_attn

    # torch 2.11's kernel detects grouped-query attention. Later versions need `enable_gqa`.
    gqa_option = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
    kernel: Callable[..., Tensor] = varlen_attn  # type: ignore[assignment]

    def attend(
        q: Tensor, k: Tensor, v: Tensor, spans: Spans, *, causal: bool, window: int | None, dropout: float = 0
    ) -> Tensor:
        assert not dropout
        bounds = spans.queries, spans.keys, spans.max_queries, spans.max_keys
        # When compiled, the kernel expects gradients with the inputs' strides, which needs contiguous inputs.
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        return kernel(q, k, v, *bounds, window_size=_window_size(causal, window), **gqa_option)

    return attend


def _adapt(kernel: Callable[..., Tensor]) -> Attend:
    def attend(
        q: Tensor, k: Tensor, v: Tensor, spans: Spans, *, causal: bool, window: int | None, dropout: float = 0
    ) -> Tensor:
        return kernel(
            q,
            k,
            v,
            cu_seqlens_q=spans.queries,
            cu_seqlens_k=spans.keys,
            max_seqlen_q=spans.max_queries,
            max_seqlen_k=spans.max_keys,
            causal=causal,
            window_size=_window_size(causal, window),
            deterministic=torch.are_deterministic_algorithms_enabled(),
            **({"dropout_p": dropout} if dropout else {}),  # Version 3 has no such argument.
        )

    return attend


def _window_size(causal: bool, window: int | None) -> tuple[int, int]:
    left, right = window_extent(causal, window)
    return -1 if left is None else left, -1 if right is None else right
