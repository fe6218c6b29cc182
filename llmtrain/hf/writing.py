"""Write a model's weights and modelling code. At most one file and one more parameter are in memory at a time."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from llmtrain.errors import UserError
from llmtrain.hf.folder import INDEX, MODELING_CODE, WEIGHTS
from llmtrain.hf.tensor_map import ParameterMap
from llmtrain.runtime.shards import Shard, shard_of

Fill = Callable[[Mapping[str, Shard]], None]


def write_weights(
    folder: Path, parameters: Mapping[str, ParameterMap], fill: Fill, dtype: torch.dtype, shard_bytes: int
) -> dict[str, Any]:
    """Write the safetensors files. No parameter spans two files.

    Return {file name: contents} for the index, which the caller writes, or {} if there is only one file.
    """
    dtypes = {name: each.dtype or dtype for name, each in parameters.items()}
    counts = {
        name: sum(math.prod(hf_tensor.shape) for hf_tensor in each.hf_tensors) for name, each in parameters.items()
    }
    sizes = {name: count * dtypes[name].itemsize for name, count in counts.items()}
    groups, weight_map = _group_into_files(sizes, shard_bytes), dict[str, str]()
    for number, names in enumerate(groups, 1):
        file = f"model-{number:05d}-of-{len(groups):05d}.safetensors" if len(groups) > 1 else WEIGHTS
        tensors: dict[str, Tensor] = {}
        unsharded = {name: shard_of(torch.empty(parameters[name].shape, dtype=dtypes[name])) for name in names}
        fill(unsharded)  # In one call, because each call opens every rank's checkpoint file.
        for name in names:
            tensors |= _split_parameter(name, parameters[name], unsharded.pop(name).local)
        save_file(tensors, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    return (
        {INDEX: {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}} if len(groups) > 1 else {}
    )


def write_modeling_code(folder: Path) -> None:
    (folder / MODELING_CODE).write_bytes(Path(__file__).with_name(MODELING_CODE).read_bytes())


def _group_into_files(sizes: Mapping[str, int], limit: int) -> list[list[str]]:
    groups, room = list[list[str]](), 0
    for name, size in sizes.items():
        if size > room:
            groups.append([])
            room = limit
        groups[-1].append(name)
        room -= size
    return groups


def _split_parameter(name: str, parameter: ParameterMap, tensor: Tensor) -> dict[str, Tensor]:
    if parameter.dtype is None and not all(extreme.isfinite() for extreme in tensor.aminmax()):
        raise UserError(f"{name} is not finite in {tensor.dtype}. If its values are only too large, use --dtype bf16.")
    first, *others = parameter.hf_tensors
    if not others and len(first.part_rows) == 1:  # No copy, since the embedding can be most of a file.
        return {first.name: tensor[: first.shape[0]]}
    return {hf_tensor.name: tensor[hf_tensor.rows] for hf_tensor in parameter.hf_tensors}
