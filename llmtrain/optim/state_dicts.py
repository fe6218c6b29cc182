"""An optimizer's state dict as JSON and named tensors, so that a checkpoint needs no pickle."""

import json
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from llmtrain.runtime.shards import Shard, shard_of

SEQUENCES = {"list": list, "tuple": tuple, "size": torch.Size}
DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def encode(state_dict: dict[str, Any], weights: Mapping[str, Shard]) -> tuple[str, dict[str, Shard]]:
    """Return the state dict as JSON, and its tensors by name. `weights` must be in the optimizer's order.

    A state tensor with the same shape as its weight is assumed to be sharded like that weight.
    """
    tensors: dict[str, Shard] = {}
    names, device = list(weights), next(iter(weights.values())).local.device

    def encode_tensor(value: Tensor, path: tuple[Any, ...]) -> dict[str, Any]:
        is_per_weight = path[0] == "state" and len(path) > 2 and path[1] in range(len(names))
        weight_name = names[path[1]] if is_per_weight else None
        name = ".".join(map(str, (weight_name, *path[2:]) if weight_name else ("custom", *path)))
        if name in tensors:
            raise TypeError(f"two tensors of its state are both called {name}. Rename one.")
        sharded_like = weight_name if weight_name and value.shape == weights[weight_name].local.shape else None
        tensors[name] = replace(weights[sharded_like], local=value.detach()) if sharded_like else shard_of(value)
        return {
            "name": name,
            "like": sharded_like,
            "shape": tensors[name].shape,
            "dtype": str(value.dtype),
            # The memory layout affects rounding in a matmul. It is not saved for shards, where it may vary by rank.
            "order": value.dim_order() if value.shape == tensors[name].shape and not value.is_contiguous() else None,
            "on_host": value.is_cpu and (value.ndim == 0 or device.type != "cpu"),
        }

    def encode_value(value: Any, path: tuple[Any, ...]) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if type(value) in (Tensor, torch.nn.Parameter) and not (value.is_complex() or value.is_sparse):
            return {"tensor": encode_tensor(value, path)}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value)}
        if isinstance(value, dict):
            return {
                "dict": [[encode_value(key, path), encode_value(item, (*path, key))] for key, item in value.items()]
            }
        if type(value) in (deque, *SEQUENCES.values()):
            items = [encode_value(item, (*path, index)) for index, item in enumerate(value)]
            return {type(value).__name__.lower(): [items, value.maxlen] if type(value) is deque else items}
        raise TypeError(
            f"its state holds a {type(value).__name__} under {path[-1]!r}. "
            "Keep only real tensors, numbers, strings, and lists, tuples and dicts of those."
        )

    return json.dumps(encode_value(state_dict, ())), tensors


def decode(text: str, weights: Mapping[str, Shard]) -> tuple[dict[str, Any], dict[str, Shard]]:
    """Rebuild the state dict for this rank's shards. Also return its uninitialised tensors, for the caller to fill."""
    tensors: dict[str, Shard] = {}
    device = next(iter(weights.values())).local.device

    def allocate_tensor(name: str, like: str | None, shape: list[int], dtype: str, order: Any, on_host: bool) -> Tensor:
        size = weights[like].local.shape if like else shape
        tensor_device = "cpu" if on_host else device
        value = torch.empty_permuted(size, order or list(range(len(size))), dtype=DTYPES[dtype], device=tensor_device)
        tensors[name] = replace(weights[like], local=value) if like else shard_of(value)
        return value

    def decode_value(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        [(tag, content)] = value.items()
        if tag == "tensor":
            return allocate_tensor(**content)
        if tag == "dtype":
            return DTYPES[content]
        if tag == "dict":
            return {decode_value(key): decode_value(item) for key, item in content}
        return (
            deque(map(decode_value, content[0]), content[1])
            if tag == "deque"
            else SEQUENCES[tag](map(decode_value, content))
        )

    return decode_value(json.loads(text)), tensors


def load_exactly(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
    """Load a state dict. Plain `load_state_dict` would cast tensors to the parameter's dtype and corrupt strings."""
    state: dict[Any, Any] = {}

    def restore_state(_: object) -> None:
        parameters = dict(enumerate(parameter for group in optimizer.param_groups for parameter in group["params"]))
        optimizer.state.update({parameters.get(key, key): value for key, value in state.items()})

    with (
        optimizer.register_load_state_dict_pre_hook(lambda _, loaded: state.update(loaded["state"])),
        optimizer.register_load_state_dict_post_hook(restore_state, prepend=True),
    ):
        optimizer.load_state_dict(state_dict)
