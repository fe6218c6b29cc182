"""Weight initialisation for the built-in modules.

A module's `initializers` method maps tensor names to `Constant` or `Normal` objects. These describe a distribution and
hold no weights, so each rank can fill just its shard. A plug-in needs no such method, because it keeps the values that
its constructor sets.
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
ROWS_PER_SEED = 256  # Each block of rows has its own seed, so a rank generates only the blocks that overlap its shard.


@dataclass(frozen=True)
class Constant:
    value: float

    def fill(self, shard: Tensor, offset: tuple[int, ...], shape: tuple[int, ...], key: str) -> None:
        shard.fill_(self.value)


@dataclass(frozen=True)
class Normal:
    """Normal initialisation of a matrix, with one std per row. Rows beyond `len(std)` are padding and start at zero."""

    std: Tensor  # [rows, 1]
    shared: Tensor | None = None  # [rows]: each row's coefficient of the shared direction (see `has_shared_direction`).

    def fill(self, shard: Tensor, offset: tuple[int, ...], shape: tuple[int, ...], key: str) -> None:
        """Fill the shard that starts at `offset` in a matrix of this `shape`. `key` determines the random seed."""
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
            coefficients, direction = self.shared[top : top + height], 1.0 - 2 * (torch.arange(left, left + width) % 2)
            shard[: len(coefficients)].addr_(coefficients.to(shard.device), direction.to(shard.device))


Initializer = Constant | Normal


def initializers(model: nn.Module) -> dict[str, Initializer]:
    """Collect the model's initializers, keyed by full tensor name. A parent module overrides its submodules."""
    by_name: dict[str, Initializer] = {}
    for prefix, module in reversed(list(model.named_modules())):
        declared: dict[str, Initializer] = getattr(module, "initializers", dict)()
        by_name |= {f"{prefix}.{name}".lstrip("."): initializer for name, initializer in declared.items()}
    return by_name


def set_default_values(module: Any) -> None:
    """Initialise a built-in module's weights, so that a plug-in that builds on it has real values to adjust.

    Built-in constructors call this last. It does nothing on the meta device, where llmtrain builds its own models.
    """
    parameters = dict(module.named_parameters())
    if any(parameter.is_meta for parameter in parameters.values()):
        return
    for name, initializer in module.initializers().items():
        if (weight := parameters.get(name)) is not None:
            initializer.fill(weight.data, (0,) * weight.ndim, weight.shape, key=str(torch.randint(2**62, ()).item()))
            mark_as_default(weight)


def mark_as_default(tensor: Any) -> None:
    """Record a hash of the tensor's values, to detect whether a plug-in's constructor changes them later.

    An unchanged tensor is initialised again, from a seed that depends on its name.
    """
    tensor.llmtrain_default = _digest(tensor)


def has_default_values(tensor: Tensor) -> bool:
    """Whether the tensor is unchanged since `mark_as_default`."""
    return hasattr(tensor, "llmtrain_default") and tensor.llmtrain_default == _digest(tensor)


def _digest(tensor: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(tensor.detach().flatten().view(torch.uint8).numpy().data)


def has_shared_direction(config: ModelConfig) -> bool:
    """Whether one fixed vector, the shared direction, is added to every embedding at initialisation.

    It acts as a bias in every layer. The query and key weights are initialised to read it, so that attention starts out
    focused on the last few tokens. Otherwise the model must learn that before it can use any context.
    """
    return config.init == "recipe" and config.positions == "rope" and not config.tie_embeddings


def embedding_std(config: ModelConfig, *, output_layer: bool = False) -> float:
    """The init std of the token embedding, the learned position embedding or the output layer."""
    if config.init == "xavier" or (config.positions == "sinusoidal" and not output_layer):
        return float(config.dim**-0.5)
    if config.init == "normal" or config.tie_embeddings:
        return GPT2_STD
    return 0.001 if output_layer else 1.0
