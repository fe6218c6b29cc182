"""Map the tensors of a Hugging Face folder to rows of llmtrain's parameters, which are fused and padded."""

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
class HFTensor:
    name: str
    shape: tuple[int, ...]
    rows: Tensor  # The rows of llmtrain's parameter that hold it, in ascending order.


@dataclass(frozen=True)
class ParameterMap:
    shape: tuple[int, ...]
    hf_tensors: list[HFTensor]
    dtype: torch.dtype | None = None  # Set for a buffer or a plug-in's own parameter, which an export does not cast.


def parameters(model: Model, family: Family) -> dict[str, ParameterMap]:
    """The keys are llmtrain's names of the parameters and buffers."""
    found = {}
    keep_dtype = {*persistent_buffers(model), *model.fp32_parameters()}
    for name, parameter in stored_tensors(model).items():
        if isinstance(layer := model.get_submodule(name.rpartition(".")[0]), Linear):
            owner, _, kind = name.rsplit(".", 2)
            matrices = _rows_of_matrices(layer.parts, layer.experts, len(parameter))
            unfused = {f"{owner}.{matrix}.{kind}": rows for matrix, rows in matrices.items()}
        else:
            unfused = {name: torch.arange(model.vocab_size if name in ("embedding", "head") else len(parameter))}
        columns = parameter.shape[1:]
        hf_tensors = [HFTensor(_hf_name(key, family), (len(rows), *columns), rows) for key, rows in unfused.items()]
        found[name] = ParameterMap(tuple(parameter.shape), hf_tensors, parameter.dtype if name in keep_dtype else None)
    return found


@cache
def _rows_of_matrices(parts: Parts, experts: int, rows: int) -> dict[str, Tensor]:
    split = parts.split(torch.arange(rows).view(experts, -1, 1))
    return {
        f"experts.{expert}.{part}" if experts > 1 else part: indices[expert].flatten()
        for expert in range(experts)
        for part, indices in zip(parts.names, split, strict=True)
    }


def _hf_name(name: str, family: Family) -> str:
    for pattern, replacement in family.names.items():
        name = re.sub(pattern, replacement, name)
    return name
