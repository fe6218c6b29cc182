"""Attention for CPUs: torch's dense CPU kernel, called tile by tile to skip most of the masked scores."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from llmtrain.kernels.attention.operator import attention_operator
from llmtrain.kernels.attention.tiles import SHORT_DOCUMENT, Tile, document_groups, split_by_group, tiles

# The kernel skips masked keys only 512 at a time, so shorter documents and windows are faster in small tiles.
SHORT_TILE = 64


def _sliced_tiles(
    per_query: list[Tensor], per_key: list[Tensor], q_offsets: Tensor, k_offsets: Tensor, *options: Any
) -> Iterator[tuple[Tile, list[Tensor], list[Tensor]]]:
    """Yield each tile, with the matching slices of the `per_query` tensors and of the `per_key` tensors."""
    _, _, causal, window = options
    groups = document_groups(q_offsets, k_offsets)
    q_views = zip(*(split_by_group(x, groups) for x in per_query), strict=True)
    k_views = zip(*(split_by_group(x, groups, keys=True) for x in per_key), strict=True)
    for group, qs, ks in zip(groups, q_views, k_views, strict=True):
        size = SHORT_TILE if min(group.keys, window or group.keys) <= SHORT_DOCUMENT and (causal or window) else None
        for tile in tiles(group, causal, window, size, per_query[0]):
            yield tile, [x[:, :, tile.queries] for x in qs], [x[:, :, tile.keys] for x in ks]


def forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    out, lse = q.new_empty(q.shape), q.new_empty(q.size(1), q.size(0), dtype=torch.float32)
    # The kernel is slower in bf16 than in fp32, even where bf16 matrix products are fast.
    for tile, (queries, outs, lses), kv in _sliced_tiles([q.float(), out, lse.T], [k.float(), v.float()], *options):
        outs[:], lses[:] = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            queries, *kv, 0.0, tile.is_causal, attn_mask=tile.bias()
        )
    return out, lse


def backward(
    grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    dq = q.new_empty(q.shape)
    dk, dv = k.new_zeros(k.shape, dtype=torch.float32), v.new_zeros(v.shape, dtype=torch.float32)
    per_query, per_key = [q.float(), grad.float(), out.float(), lse.T, dq], [k.float(), v.float(), dk, dv]
    for tile, (queries, grads, outs, lses, dqs), (keys, values, dks, dvs) in _sliced_tiles(
        per_query, per_key, *options
    ):
        dqs[:], key_part, value_part = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grads, queries, keys, values, outs, lses, 0.0, tile.is_causal, attn_mask=tile.bias()
        )
        dks += key_part
        dvs += value_part
    return dq, dk.to(k.dtype), dv.to(v.dtype)


attend = attention_operator("blocked", forward, backward, on_cpu=True)
