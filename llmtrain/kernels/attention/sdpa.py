"""torch's scaled dot-product attention, a document at a time. It runs on any device and in any precision."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from llmtrain.kernels.attention.interface import Spans
from llmtrain.kernels.attention.tiles import by_run, runs, tiles

# The math kernel keeps scores of length squared, and cuDNN's builds a plan for every new length.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
HEAD_ALIGNMENT = 8


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend(q: Tensor, k: Tensor, v: Tensor, spans: Spans, *, causal: bool, window: int | None) -> Tensor:
    _, heads, head_dim = q.shape
    # The one GPU kernel that takes fp32 and masks takes neither grouped heads nor any head size.
    k, v = (x.unsqueeze(2).expand(-1, -1, heads // x.size(1), -1).flatten(1, 2) for x in (k, v))
    q, k, v = (F.pad(x, (0, -head_dim % HEAD_ALIGNMENT)) for x in (q, k, v))
    batches = runs(spans.host_queries, spans.host_keys)
    views = by_run(q, batches), by_run(k, batches, keys=True), by_run(v, batches, keys=True)
    outputs = []
    with sdpa_kernel(KERNELS):
        for run, queries, keys, values in zip(batches, *views, strict=True):
            parts = [
                F.scaled_dot_product_attention(
                    queries[:, :, tile.queries],
                    keys[:, :, tile.keys],
                    values[:, :, tile.keys],
                    attn_mask=tile.bias,
                    is_causal=tile.is_causal,
                    scale=head_dim**-0.5,
                ).transpose(1, 2)
                for tile in tiles(run, causal, window, None, q)
            ]
            outputs += [torch.cat(parts, dim=1).flatten(0, 1)] if parts else []
    return torch.cat(outputs)[..., :head_dim]
