"""Where each stock tensor lies in our parameters, which are fused and padded."""

import re
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from llmtrain.hf.families import Family
from llmtrain.model import Model
from llmtrain.model.linear import Linear, Parts
from llmtrain.model.tensors import persistent_buffers, stored_tensors


@dataclass(frozen=True)
class Piece:
    name: str  # In the Hugging Face folder.
    shape: tuple[int, ...]
    rows: Tensor  # The rows of our parameter that hold it, rising.


@dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...]
    pieces: list[Piece]
    dtype: torch.dtype | None = None  # A buffer keeps its own. Parameters take the dtype of the export.


def parameters(model: Model, family: Family) -> dict[str, Parameter]:
    """By our names."""
    found = {}
    buffers = persistent_buffers(model)
    for name, parameter in stored_tensors(model).items():
        if isinstance(layer := model.get_submodule(name.rpartition(".")[0]), Linear):
            owner, _, kind = name.rsplit(".", 2)
            matrices = _rows_of_matrices(layer.parts, layer.experts, len(parameter))
            logical = {f"{owner}.{matrix}.{kind}": rows for matrix, rows in matrices.items()}
        else:
            logical = {name: torch.arange(model.vocab_size if name in ("embedding", "head") else len(parameter))}
        columns = parameter.shape[1:]
        pieces = [Piece(_renamed(key, family), (len(rows), *columns), rows) for key, rows in logical.items()]
        found[name] = Parameter(tuple(parameter.shape), pieces, parameter.dtype if name in buffers else None)
    return found


@cache
def _rows_of_matrices(parts: Parts, experts: int, rows: int) -> dict[str, Tensor]:
    split = parts.split(torch.arange(rows).view(experts, -1, 1))
    return {
        f"experts.{expert}.{part}" if experts > 1 else part: held[expert].flatten()
        for expert in range(experts)
        for part, held in zip(parts.names, split, strict=True)
    }


def _renamed(name: str, family: Family) -> str:
    for pattern, replacement in family.names.items():
        name = re.sub(pattern, replacement, name)
    return name
