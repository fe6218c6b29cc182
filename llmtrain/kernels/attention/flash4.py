"""flash-attn 4, wrapped in a custom op for `torch.compile`. Importing this module needs flash-attn 4."""

from typing import Any

import torch
from flash_attn.cute.interface import _flash_attn_bwd, _flash_attn_fwd
from torch import Tensor

from llmtrain.kernels.attention.interface import window_extent
from llmtrain.kernels.attention.operator import attention_operator


def _options(
    q_offsets: Tensor, k_offsets: Tensor, max_q: int, max_k: int, causal: bool, window: int | None
) -> dict[str, Any]:
    left, right = window_extent(causal, window) if window else (None, None)
    return {
        "cu_seqlens_q": q_offsets,
        "cu_seqlens_k": k_offsets,
        "max_seqlen_q": max_q,
        "max_seqlen_k": max_k,
        "causal": causal,
        "window_size_left": left,
        "window_size_right": right,
    }


def forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    out, lse, *_ = _flash_attn_fwd(q, k, v, return_lse=True, **_options(*options))
    return out.contiguous(), lse.contiguous()


def backward(
    grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    deterministic = torch.are_deterministic_algorithms_enabled()
    dq, dk, dv = _flash_attn_bwd(q, k, v, out, grad, lse, deterministic=deterministic, **_options(*options))
    return dq.contiguous(), dk.contiguous(), dv.contiguous()


attend = attention_operator("flash4", forward, backward, on_cpu=False)
