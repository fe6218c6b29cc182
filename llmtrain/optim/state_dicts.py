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
    """`weights` are in the optimizer's order. A tensor with its weight's shape is sharded like that weight."""
    tensors: dict[str, Shard] = {}
    names, device = list(weights), next(iter(weights.values())).local.device

    def tensor(value: Tensor, path: tuple[Any, ...]) -> dict[str, Any]:
        is_per_weight = path[0] == "state" and len(path) > 2 and path[1] in range(len(names))
        owner = names[path[1]] if is_per_weight else None
        name = ".".join(map(str, (owner, *path[2:]) if owner else ("custom", *path)))
        if name in tensors:
            raise TypeError(f"two tensors of its state are both called {name}. Rename one.")
        like = owner if owner and value.shape == weights[owner].local.shape else None
        tensors[name] = replace(weights[like], local=value.detach()) if like else shard_of(value)
        return {
            "name": name,
            "like": like,
            "shape": tensors[name].shape,
            "dtype": str(value.dtype),
            # A transposed matrix rounds differently in a matmul. A shard's strides may differ by rank.
            "order": value.dim_order() if value.shape == tensors[name].shape and not value.is_contiguous() else None,
            "on_host": value.is_cpu and (value.ndim == 0 or device.type != "cpu"),
        }

    def tagged(value: Any, path: tuple[Any, ...]) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if type(value) in (Tensor, torch.nn.Parameter) and not (value.is_complex() or value.is_sparse):
            return {"tensor": tensor(value, path)}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value)}
        if isinstance(value, dict):
            return {"dict": [[tagged(key, path), tagged(item, (*path, key))] for key, item in value.items()]}
        if type(value) in (deque, *SEQUENCES.values()):
            items = [tagged(item, (*path, index)) for index, item in enumerate(value)]
            return {type(value).__name__.lower(): [items, value.maxlen] if type(value) is deque else items}
        raise TypeError(
            f"its state holds a {type(value).__name__} under {path[-1]!r}. "
            "Keep only real tensors, numbers, strings, and lists, tuples and dicts of those."
        )

    return json.dumps(tagged(state_dict, ())), tensors


def decode(text: str, weights: Mapping[str, Shard]) -> tuple[dict[str, Any], dict[str, Shard]]:
    """The state dict for this rank's shards, and views of its tensors, which the caller must fill."""
    tensors: dict[str, Shard] = {}
    device = next(iter(weights.values())).local.device

    def tensor(name: str, like: str | None, shape: list[int], dtype: str, order: Any, on_host: bool) -> Tensor:
        size = weights[like].local.shape if like else shape
        place = "cpu" if on_host else device
        value = torch.empty_permuted(size, order or list(range(len(size))), dtype=DTYPES[dtype], device=place)
        tensors[name] = replace(weights[like], local=value) if like else shard_of(value)
        return value

    def untagged(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        [(tag, content)] = value.items()
        if tag == "tensor":
            return tensor(**content)
        if tag == "dtype":
            return DTYPES[content]
        if tag == "dict":
            return {untagged(key): untagged(item) for key, item in content}
        return (
            deque(map(untagged, content[0]), content[1]) if tag == "deque" else SEQUENCES[tag](map(untagged, content))
        )

    return untagged(json.loads(text)), tensors


def load_exactly(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
    """Unlike plain `load_state_dict`, this neither casts tensors to their parameter's dtype nor garbles strings."""
    state: dict[Any, Any] = {}

    def restore_state(_: object) -> None:
        parameters = dict(enumerate(parameter for group in optimizer.param_groups for parameter in group["params"]))
        optimizer.state.update({parameters.get(key, key): value for key, value in state.items()})

    with (
        optimizer.register_load_state_dict_pre_hook(lambda _, given: state.update(given["state"])),
        optimizer.register_load_state_dict_post_hook(restore_state, prepend=True),
    ):
        optimizer.load_state_dict(state_dict)
