"""Attention for CPUs: torch's dense CPU kernel, called on blocks that leave out most of what is masked."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from llmtrain.kernels.attention.interface import Spans
from llmtrain.kernels.attention.operator import attention_operator
from llmtrain.kernels.attention.tiles import SHORT_DOCUMENT, Tile, by_run, runs, tiles

# The kernel skips masked keys only 512 at a time, so shorter documents and windows gain from being cut up.
SHORT_TILE = 64


def _blocks(
    like_q: list[Tensor], like_k: list[Tensor], q_offsets: Tensor, k_offsets: Tensor, *options: Any
) -> Iterator[tuple[Tile, list[Tensor], list[Tensor]]]:
    """For each tile, its part of every tensor that is laid out like the queries or like the keys."""
    _, _, causal, window = options
    batches = runs(q_offsets, k_offsets)
    q_views = zip(*(by_run(x, batches) for x in like_q), strict=True)
    k_views = zip(*(by_run(x, batches, keys=True) for x in like_k), strict=True)
    for run, qs, ks in zip(batches, q_views, k_views, strict=True):
        size = SHORT_TILE if min(run.keys, window or run.keys) <= SHORT_DOCUMENT and (causal or window) else None
        for tile in tiles(run, causal, window, size, like_q[0]):
            yield tile, [x[:, :, tile.queries] for x in qs], [x[:, :, tile.keys] for x in ks]


def forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    out, lse = q.new_empty(q.shape), q.new_empty(q.size(1), q.size(0), dtype=torch.float32)
    # The kernel is slower in bf16 than in fp32, even where bf16 matrix products are fast.
    for tile, (queries, outs, lses), kv in _blocks([q.float(), out, lse.T], [k.float(), v.float()], *options):
        outs[:], lses[:] = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            queries, *kv, 0.0, tile.is_causal, attn_mask=tile.bias()
        )
    return out, lse


def backward(
    grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    dq = q.new_empty(q.shape)
    dk, dv = k.new_zeros(k.shape, dtype=torch.float32), v.new_zeros(v.shape, dtype=torch.float32)
    like_q, like_k = [q.float(), grad.float(), out.float(), lse.T, dq], [k.float(), v.float(), dk, dv]
    for tile, (queries, grads, outs, lses, dqs), (keys, values, dks, dvs) in _blocks(like_q, like_k, *options):
        dqs[:], key_part, value_part = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grads, queries, keys, values, outs, lses, 0.0, tile.is_causal, attn_mask=tile.bias()
        )
        dks += key_part
        dvs += value_part
    return dq, dk.to(k.dtype), dv.to(v.dtype)


_operator = attention_operator("blocked", forward, backward)


def attend(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, *, causal: bool, window: int | None, dropout: float = 0
) -> Tensor:
    assert not dropout
    return _operator(q, k, v, spans.host_queries, spans.host_keys, spans.max_queries, spans.max_keys, causal, window)[0]
