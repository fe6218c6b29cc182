"""Context parallelism, as in DeepSpeed Ulysses (arXiv 2309.14509).

Each rank holds a slice of the tokens. Before attention, an all-to-all gives it all tokens for a slice of the heads, and
a second all-to-all reverses that afterwards. So document masks, windows and every backend work as on one rank, and all
ranks do the same amount of work under a causal mask.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from llmtrain.kernels.attention.interface import Attend, Spans
from llmtrain.model import DotProductAttention, Model
from llmtrain.parallel.collectives import all_to_all


def split_context(model: Model, axis: DeviceMesh) -> None:
    for module in model.modules():
        if isinstance(module, DotProductAttention):
            module.backend = partial(_attend, module.backend, axis)


def _attend(attend: Attend, axis: DeviceMesh, q: Tensor, k: Tensor, v: Tensor, spans: Spans, **options: Any) -> Tensor:
    ranks = axis.size()
    if (copies := ranks // math.gcd(ranks, k.size(1))) > 1:  # Several ranks' query heads share one KV head.
        k, v = (x.unsqueeze(2).expand(-1, -1, copies, -1).flatten(1, 2) for x in (k, v))
    parts = [x.unflatten(1, (ranks, -1)).transpose(0, 1) for x in (q, k, v)]  # [ranks, tokens, heads, head_dim]
    q, k, v = all_to_all(torch.cat(parts, dim=2), axis).flatten(0, 1).split([part.size(2) for part in parts], dim=1)
    attended = attend(q, k, v, spans, **options)
    return all_to_all(attended.unflatten(0, (ranks, -1)), axis).transpose(0, 1).flatten(1, 2)
