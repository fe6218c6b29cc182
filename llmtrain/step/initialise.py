"""Initial weights. They depend only on the seed and the tensor's name, not on the device or the sharding."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from llmtrain.errors import UserError
from llmtrain.model import Model
from llmtrain.model.construction import constructor_values
from llmtrain.model.init import initializers
from llmtrain.model.losses import LOSSES
from llmtrain.model.wrappers import plugin_modules
from llmtrain.runtime.shards import Shard


def initialise(model: Model, shards: Mapping[str, Shard], seed: int) -> None:
    """Fill these shards of the model's tensors. Values set by a plug-in's code override the built-in initializers."""
    unfilled, built_in = dict(shards), initializers(model)
    for path, module in plugin_modules(model).items():
        prefix = f"{path}." if path else ""
        # A plug-in model (whose path is empty) cannot initialise the auxiliary losses, because they are added after its
        # constructor has run.
        if any(name.startswith(prefix) and (path or not name.startswith(LOSSES)) for name in unfilled):
            for name, value in constructor_values(module.llmtrain_plugin.construct, f"{seed} {path}").items():
                if prefix + name in unfilled:
                    _copy_slice(unfilled.pop(prefix + name), value)
    for name in sorted(unfilled.keys() - built_in.keys()):
        raise UserError(f"{name} is never initialised. Give it values in the constructor, or in `reset_parameters`.")

    def fill(name: str, shard: Shard) -> None:
        built_in[name].fill(shard.local, shard.offset, shard.shape, f"{seed} {name}")

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(fill, unfilled.keys(), unfilled.values()))


def _copy_slice(shard: Shard, full: Tensor) -> None:
    ranges = zip(shard.offset, shard.local.shape, strict=True)
    shard.local.copy_(full[tuple(slice(start, start + size) for start, size in ranges)])
