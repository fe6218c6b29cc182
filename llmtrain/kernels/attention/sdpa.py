"""torch's scaled dot-product attention, one document at a time. It runs on any device and in any precision."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from llmtrain.kernels.attention.interface import Spans
from llmtrain.kernels.attention.tiles import MASKED_TILE, Tile, document_groups, split_by_group, tiles

# The math kernel needs memory quadratic in the length, and cuDNN's builds a plan for every new length.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
HEAD_ALIGNMENT = 8


def attend(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, *, causal: bool, window: int | None, dropout: float = 0
) -> Tensor:
    _, heads, head_dim = q.shape
    # The only GPU kernel that supports fp32 and masks needs a KV head per query head, and an aligned head size.
    k, v = (x.unsqueeze(2).expand(-1, -1, heads // x.size(1), -1).flatten(1, 2) for x in (k, v))
    if padding := -head_dim % HEAD_ALIGNMENT:
        q, k, v = (F.pad(x, (0, padding)) for x in (q, k, v))
    groups = document_groups(spans.host_queries, spans.host_keys)
    views = split_by_group(q, groups), split_by_group(k, groups, keys=True), split_by_group(v, groups, keys=True)
    # On a CPU only the math kernel has dropout. To bound its memory, it runs in tiles that backward recomputes.
    use_math = bool(dropout) and q.is_cpu

    def kernel(q: Tensor, k: Tensor, v: Tensor, tile: Tile) -> Tensor:
        with sdpa_kernel([SDPBackend.MATH] if use_math else KERNELS):
            return F.scaled_dot_product_attention(q, k, v, tile.bias(), dropout, tile.is_causal, scale=head_dim**-0.5)

    call = partial(checkpoint, kernel, use_reentrant=False) if use_math else kernel
    outputs = []
    for group, queries, keys, values in zip(groups, *views, strict=True):
        parts = [
            call(queries[:, :, tile.queries], keys[:, :, tile.keys], values[:, :, tile.keys], tile)
            for tile in tiles(group, causal, window, MASKED_TILE if use_math else None, q)
        ]
        outputs += [torch.cat([part.transpose(1, 2) for part in parts], dim=1).flatten(0, 1)] if parts else []
    return torch.cat(outputs)[..., :head_dim]
