"""Weights as torchao's INT8 tensors, with a scale for each row. Activations keep the model's precision."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.quantization import Int8Tensor, PerRow

from llmtrain.model import Model

VOCABULARY_ROWS = 4096  # torchao widens a matrix to multiply by it, and the whole output layer would be large.


def matrix(weight: Tensor) -> Tensor:
    quantised: Tensor = Int8Tensor.from_hp(weight, PerRow())
    return quantised


def adapt(model: Model) -> None:
    """Replace what an INT8 tensor cannot do, or does only by widening all of itself."""
    model.embed_tokens = partial(_look_up, model.embedding)  # type: ignore[method-assign]
    head = _in_parts(model.output_matrix(), VOCABULARY_ROWS)
    model.logits = partial(_logits, head, model.vocab_size)  # type: ignore[method-assign]
    for layer in model.linears().values():
        if layer.experts > 1:
            experts = _in_parts(layer.weight, len(layer.weight) // layer.experts)
            layer.forward = partial(_by_expert, experts)  # type: ignore[method-assign]


def _in_parts(weight: Tensor, rows: int) -> list[Tensor]:
    return [weight[start : start + rows] for start in range(0, len(weight), rows)]


def _look_up(table: Any, tokens: Tensor) -> Tensor:
    rows: Tensor = table.qdata[tokens] * table.scale[tokens]
    return rows.to(table.dtype)


def _logits(head: Sequence[Tensor], vocab_size: int, x: Tensor, at: slice | Tensor) -> Tensor:
    chosen = x[at]
    return torch.cat([F.linear(chosen, part) for part in head], dim=1)[:, :vocab_size].float()


def _by_expert(experts: Sequence[Tensor], x: Tensor, ends: Tensor) -> Tensor:
    shares = zip(x.tensor_split(ends[:-1].tolist()), experts, strict=True)
    return torch.cat([F.linear(tokens, weight) for tokens, weight in shares if len(tokens)])
