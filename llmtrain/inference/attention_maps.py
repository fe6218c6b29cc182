"""Recompute the attention weights, which the fused kernels never store."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llmtrain.kernels.attention.interface import visible
from llmtrain.model import DotProductAttention, Model
from llmtrain.model.packing import pack


@dataclass(frozen=True)
class AttentionMaps:
    kind: str
    queries: list[str]  # Tokens, as text.
    keys: list[str]
    weights: Tensor  # [layers, heads, queries, keys]
    layers: list[int]  # The index in the model of each layer in `weights`. Layers with no attention are left out.


@torch.no_grad()
def attention_maps(
    model: Model, tokens: list[int], source: list[int], label: Callable[[int], str]
) -> list[AttentionMaps]:
    """Compute the attention weights, grouped by kind of attention and by number of heads."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, DotProductAttention)}
    weights_by_group = defaultdict[tuple[str, int], list[tuple[int, Tensor]]](list)

    def record(name: str, layer: DotProductAttention, inputs: tuple[Any, ...]) -> None:
        q, k = inputs[0].float(), inputs[1].float()
        scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(q.size(1) // k.size(1), dim=1)) * q.size(2) ** -0.5
        mask = visible(len(q), len(k), 0, layer.causal, layer.window, q.device)
        group = weights_by_group[_kind(name, bool(source)), len(scores)]
        index = next((int(part) for part in name.split(".") if part.isdecimal()), len(group))  # As in "blocks.3".
        group.append((index, scores.masked_fill(~mask, -torch.inf).softmax(-1).cpu()))

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
        model.hidden_states(model.prepare(pack([tokens], [source] if source else []).to(model.embedding.device)))

    maps = []
    for (kind, _), group in weights_by_group.items():
        indices, weights = zip(*group, strict=True)
        queries, keys = {"encoder": (source, source), "cross-attention": (tokens, source)}.get(kind, (tokens, tokens))
        maps.append(AttentionMaps(kind, [*map(label, queries)], [*map(label, keys)], torch.stack(weights), [*indices]))
    return maps


def _kind(module_name: str, has_encoder: bool) -> str:
    if not has_encoder:
        return "self-attention"
    if module_name.startswith("encoder."):
        return "encoder"
    return "cross-attention" if ".cross_attention." in module_name else "decoder"
