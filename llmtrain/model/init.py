"""How a built-in module describes the initial values of its tensors.

A module's `initializers` method returns descriptions by tensor name. They are not values, so each rank can fill just
its own shard. A plug-in needs none: it keeps the values that its constructor gives it.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from llmtrain.config.model import ModelConfig
from llmtrain.runtime.seeding import seed_from

GPT2_STD = 0.02
ROWS_PER_SEED = 256  # So a rank generates few more random numbers than it keeps.


@dataclass(frozen=True)
class Constant:
    value: float

    def fill(self, shard: Tensor, offset: tuple[int, ...], shape: tuple[int, ...], key: str) -> None:
        shard.fill_(self.value)


@dataclass(frozen=True)
class Normal:
    """For a matrix. If `std` has fewer rows than the matrix, the other rows are padding and start at zero."""

    std: Tensor  # [rows, 1]
    shared: Tensor | None = None  # [rows]: how much of the shared direction is added to each row.

    def fill(self, shard: Tensor, offset: tuple[int, ...], shape: tuple[int, ...], key: str) -> None:
        """Fill the part of a matrix of this `shape` that starts at `offset`. The values depend only on `key`."""
        shard, columns = shard.zero_().flatten(1), math.prod(shape[1:])  # A convolution is filled as a matrix.
        (top, left, *_), (height, width) = offset, shard.shape
        bottom = min(top + height, len(self.std)) if self.std.any() else 0
        for first in range(top - top % ROWS_PER_SEED, bottom, ROWS_PER_SEED):
            generator = torch.Generator().manual_seed(seed_from(f"{key} {first}"))
            rows = torch.randn(ROWS_PER_SEED, columns, generator=generator)
            start = max(first, top)
            stop = max(start, min(first + ROWS_PER_SEED, bottom))
            values = rows[start - first : stop - first, left : left + width]
            shard[start - top : stop - top] = values * self.std[start:stop]
        if self.shared is not None:
            # The direction alternates between +1 and -1, so its mean is 0 and LayerNorm keeps it.
            amounts, direction = self.shared[top : top + height], 1.0 - 2 * (torch.arange(left, left + width) % 2)
            shard[: len(amounts)].addr_(amounts.to(shard.device), direction.to(shard.device))


Initializer = Constant | Normal


def initializers(model: nn.Module) -> dict[str, Initializer]:
    """By the tensor's full name. A module's choice overrides those of its submodules."""
    found: dict[str, Initializer] = {}
    for prefix, module in reversed(list(model.named_modules())):
        own: dict[str, Initializer] = getattr(module, "initializers", dict)()
        found |= {f"{prefix}.{name}".lstrip("."): initializer for name, initializer in own.items()}
    return found


def set_default_values(module: Any) -> None:
    """Each built-in constructor ends with this, so that a plug-in's constructor has real values to adjust.

    It does nothing on the meta device, where llmtrain builds its own models.
    """
    parameters = dict(module.named_parameters())
    if any(parameter.is_meta for parameter in parameters.values()):
        return
    for name, initializer in module.initializers().items():
        if (weight := parameters.get(name)) is not None:
            initializer.fill(weight.data, (0,) * weight.ndim, weight.shape, key=str(torch.randint(2**62, ()).item()))
            mark_as_default(weight)


def mark_as_default(tensor: Any) -> None:
    """Unless a constructor changes it afterwards, it is initialised again, from a seed that depends on its name."""
    tensor.llmtrain_default = _digest(tensor)


def has_default_values(tensor: Tensor) -> bool:
    """Whether it is unchanged since `mark_as_default`."""
    return hasattr(tensor, "llmtrain_default") and tensor.llmtrain_default == _digest(tensor)


def _digest(tensor: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(tensor.detach().flatten().view(torch.uint8).numpy().data)


def has_shared_direction(config: ModelConfig) -> bool:
    """Whether all embeddings start with one direction in common, which acts as a bias in every layer.

    Queries and keys that read this direction make attention start out on the last few tokens. Otherwise a model has to
    learn that before it can use any context.
    """
    return config.init == "recipe" and config.positions == "rope" and not config.tie_embeddings


def embedding_std(config: ModelConfig, *, output_layer: bool = False) -> float:
    """For the token embedding, learned positions or the output layer."""
    if config.init == "xavier" or (config.positions == "sinusoidal" and not output_layer):
        return float(config.dim**-0.5)
    if config.init == "normal" or config.tie_embeddings:
        return GPT2_STD
    return 0.001 if output_layer else 1.0
