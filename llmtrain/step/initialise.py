"""Initial weights. They depend only on the seed and the tensor's name, not on the device or the sharding."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from llmtrain.errors import UserError
from llmtrain.model import Model
from llmtrain.model.adapters import plugin_modules
from llmtrain.model.constructor_values import constructor_values
from llmtrain.model.init import Constant, Initializer, initializers
from llmtrain.model.losses import LOSSES
from llmtrain.runtime.seeding import seed_from
from llmtrain.runtime.shards import Shard

ROWS_PER_SEED = 256  # So a rank generates few more random numbers than it keeps.


def initialise(model: Model, shards: Mapping[str, Shard], seed: int) -> None:
    """Fill these shards of the model's tensors. The values that a plug-in's own code sets come before any other."""
    left, described = dict(shards), initializers(model)
    for prefix, module in plugin_modules(model).items():
        own = {name.removeprefix(f"{prefix}."): name for name in left if not prefix or name.startswith(f"{prefix}.")}
        if all(not prefix and name.startswith(LOSSES) for name in own):  # It has nothing left to fill.
            continue
        for own_name, value in constructor_values(module, f"{seed} {prefix}").items():
            if own_name in own:
                _copy_slice(left.pop(own[own_name]), value)
    for name in sorted(left.keys() - described.keys()):
        raise UserError(f"{name} is never initialised. Give it values in the constructor, or in `reset_parameters`.")
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(lambda name: _fill(left[name], described[name], f"{seed} {name}"), left))


def _copy_slice(shard: Shard, full: Tensor) -> None:
    ranges = zip(shard.offset, shard.local.shape, strict=True)
    shard.local.copy_(full[tuple(slice(start, start + size) for start, size in ranges)])


def _fill(shard: Shard, initializer: Initializer, key: str) -> None:
    if isinstance(initializer, Constant):
        shard.local.fill_(initializer.value)
        return
    _fill_normal(shard, initializer.std, key)
    if initializer.shared is not None:
        _add_shared_direction(shard, initializer.shared)


def _fill_normal(shard: Shard, std: Tensor, key: str) -> None:
    shard.local.zero_()
    (top, left), (height, width) = shard.offset, shard.local.shape
    bottom = min(top + height, len(std)) if std.any() else 0
    for first in range(top - top % ROWS_PER_SEED, bottom, ROWS_PER_SEED):
        generator = torch.Generator().manual_seed(seed_from(f"{key} {first}"))
        rows = torch.randn(ROWS_PER_SEED, shard.shape[1], generator=generator)
        start = max(first, top)
        stop = max(start, min(first + ROWS_PER_SEED, bottom))
        shard.local[start - top : stop - top] = (
            rows[start - first : stop - first, left : left + width] * std[start:stop]
        )


def _add_shared_direction(shard: Shard, amounts: Tensor) -> None:
    """The direction alternates between +1 and -1, so its mean is 0 and LayerNorm keeps it."""
    (top, left), (height, width) = shard.offset, shard.local.shape
    amounts, direction = amounts[top : top + height], 1.0 - 2 * (torch.arange(left, left + width) % 2)
    shard.local[: len(amounts)].addr_(amounts.to(shard.local.device), direction.to(shard.local.device))
