"""Write our parameters as a Hugging Face folder's tensors, holding one file's worth and one parameter at a time."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from llmtrain.errors import UserError
from llmtrain.hf.folder import INDEX, WEIGHTS
from llmtrain.hf.tensor_map import Parameter
from llmtrain.runtime.shards import Shard, shard_of

Fill = Callable[[Mapping[str, Shard]], None]


def write_weights(
    folder: Path, parameters: Mapping[str, Parameter], fill: Fill, dtype: torch.dtype, shard_bytes: int
) -> dict[str, Any]:
    """Return the index by its file's name, if there are several files. No parameter is divided between two."""
    dtypes = {name: each.dtype or dtype for name, each in parameters.items()}
    counts = {name: sum(math.prod(piece.shape) for piece in each.pieces) for name, each in parameters.items()}
    sizes = {name: count * dtypes[name].itemsize for name, count in counts.items()}
    groups, places = _grouped(sizes, shard_bytes), dict[str, str]()
    for number, names in enumerate(groups, 1):
        file = f"model-{number:05d}-of-{len(groups):05d}.safetensors" if len(groups) > 1 else WEIGHTS
        tensors: dict[str, Tensor] = {}
        wholes = {name: shard_of(torch.empty(parameters[name].shape, dtype=dtypes[name])) for name in names}
        fill(wholes)  # At once, since each call opens the file of every rank that saved.
        for name in names:
            tensors |= _pieces(name, parameters[name], wholes.pop(name).local)
        save_file(tensors, folder / file, metadata={"format": "pt"})
        places |= dict.fromkeys(tensors, file)
    return {INDEX: {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}} if len(groups) > 1 else {}


def _grouped(sizes: Mapping[str, int], limit: int) -> list[list[str]]:
    groups, room = list[list[str]](), 0
    for name, size in sizes.items():
        if size > room:
            groups.append([])
            room = limit
        groups[-1].append(name)
        room -= size
    return groups


def _pieces(name: str, parameter: Parameter, whole: Tensor) -> dict[str, Tensor]:
    if parameter.dtype is None and not all(extreme.isfinite() for extreme in whole.aminmax()):
        raise UserError(f"{name} is not finite in {whole.dtype}. If its values are only too large, use --dtype bf16.")
    if len(parameter.pieces) == 1:  # No copy, since the embedding can be most of a file.
        return {piece.name: whole[: len(piece.rows)] for piece in parameter.pieces}
    return {piece.name: whole[piece.rows] for piece in parameter.pieces}
