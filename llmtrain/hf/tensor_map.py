"""Map the tensors of a Hugging Face folder to rows of llmtrain's parameters, which are fused and padded."""

import re
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from llmtrain.hf.families import Family
from llmtrain.model import Model
from llmtrain.model.conv import ShortConv
from llmtrain.model.linear import Linear, Parts
from llmtrain.model.tensors import persistent_buffers, stored_tensors


@dataclass(frozen=True)
class HFTensor:
    name: str
    shape: tuple[int, ...]
    # The rows of llmtrain's parameter that make up this tensor: one ascending index tensor per concatenated matrix.
    # There is usually one.
    part_rows: list[Tensor]

    @property
    def rows(self) -> Tensor:
        return torch.cat(self.part_rows)


@dataclass(frozen=True)
class ParameterMap:
    shape: tuple[int, ...]
    hf_tensors: list[HFTensor]
    dtype: torch.dtype | None = None  # Set for a buffer or a plug-in's own parameter, which an export does not cast.


def parameters(model: Model, family: Family) -> dict[str, ParameterMap]:
    """Map the name of each llmtrain parameter and buffer to its Hugging Face tensors."""
    maps = {}
    keep_dtype = {*persistent_buffers(model), *model.fp32_parameters()}
    conv_prefixes = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, ShortConv))
    for name, parameter in stored_tensors(model).items():
        if isinstance(layer := model.get_submodule(name.rpartition(".")[0]), Linear):
            owner, _, kind = name.rsplit(".", 2)
            matrices = _rows_of_matrices(layer.parts, layer.experts, len(parameter))
            unfused = {f"{owner}.{matrix}.{kind}": rows for matrix, rows in matrices.items()}
        else:
            unfused = {name: torch.arange(model.vocab_size if name in ("embedding", "head") else len(parameter))}
        part_rows: dict[str, list[Tensor]] = {}
        for key, rows in unfused.items():
            key = _renamed(key, family.conv_names) if name.startswith(conv_prefixes) else key
            part_rows.setdefault(_renamed(key, family.names), []).append(rows)
        columns = parameter.shape[1:]
        hf_tensors = [HFTensor(key, (sum(map(len, parts)), *columns), parts) for key, parts in part_rows.items()]
        maps[name] = ParameterMap(tuple(parameter.shape), hf_tensors, parameter.dtype if name in keep_dtype else None)
    return maps


@cache
def _rows_of_matrices(parts: Parts, experts: int, rows: int) -> dict[str, Tensor]:
    split = parts.split(torch.arange(rows).view(experts, -1, 1))
    return {
        f"experts.{expert}.{part}" if experts > 1 else part: indices[expert].flatten()
        for expert in range(experts)
        for part, indices in zip(parts.names, split, strict=True)
    }


def _renamed(name: str, substitutions: dict[str, str]) -> str:
    for pattern, replacement in substitutions.items():
        name = re.sub(pattern, replacement, name)
    return name
