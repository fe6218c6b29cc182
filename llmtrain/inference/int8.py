"""INT8 weight-only quantisation with torchao, using one scale per row. Activations keep the model's precision."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.quantization import Int8Tensor, PerRow

from llmtrain.model import Model

# torchao upcasts a weight for each matmul, so the large output layer is multiplied in chunks to save memory.
HEAD_CHUNK_ROWS = 4096


def quantise(weight: Tensor) -> Tensor:
    quantised: Tensor = Int8Tensor.from_hp(weight, PerRow())
    return quantised


def patch_model(model: Model) -> None:
    """Replace the operations that an INT8 tensor does not support, or supports only by upcasting all its values."""
    model.embed_tokens = partial(_embed_tokens, model.embedding)  # type: ignore[method-assign]
    head = _split_rows(model.output_matrix(), HEAD_CHUNK_ROWS)
    model.logits = partial(_logits, head, model.vocab_size)  # type: ignore[method-assign]
    for layer in model.linears().values():
        if layer.experts > 1:
            experts = _split_rows(layer.weight, len(layer.weight) // layer.experts)
            layer.forward = partial(_expert_matmuls, experts)  # type: ignore[method-assign]


def _split_rows(weight: Tensor, rows: int) -> list[Tensor]:
    return [weight[start : start + rows] for start in range(0, len(weight), rows)]


def _embed_tokens(table: Any, tokens: Tensor) -> Tensor:
    rows: Tensor = table.qdata[tokens] * table.scale[tokens]
    return rows.to(table.dtype)


def _logits(head: Sequence[Tensor], vocab_size: int, x: Tensor, positions: slice | Tensor) -> Tensor:
    hidden = x[positions]
    return torch.cat([F.linear(hidden, part) for part in head], dim=1)[:, :vocab_size].float()


def _expert_matmuls(experts: Sequence[Tensor], x: Tensor, offsets: Tensor) -> Tensor:
    groups = zip(x.tensor_split(offsets[:-1].tolist()), experts, strict=True)
    return torch.cat([F.linear(tokens, weight) for tokens, weight in groups if len(tokens)])
