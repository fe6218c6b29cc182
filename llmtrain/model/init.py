"""How a module describes the initial values of its tensors.

A module's `initializers` method returns these by tensor name. They are descriptions, not values, so that each rank can
fill just its own shard. A plug-in needs none: it keeps the values that its constructor gives it.
"""

from dataclasses import dataclass

from torch import Tensor, nn

from llmtrain.config.model import ModelConfig

GPT2_STD = 0.02


@dataclass(frozen=True)
class Constant:
    value: float


@dataclass(frozen=True)
class Normal:
    """For a matrix. If `std` has fewer rows than the matrix, the other rows are padding and start at zero."""

    std: Tensor  # [rows, 1]
    shared: Tensor | None = None  # [rows]: how much of the shared direction (+1, -1, +1, ...) is added to each row.


Initializer = Constant | Normal


def initializers(model: nn.Module) -> dict[str, Initializer]:
    """By the tensor's full name. A module's choice overrides those of its submodules."""
    found: dict[str, Initializer] = {}
    for prefix, module in reversed(list(model.named_modules())):
        own: dict[str, Initializer] = getattr(module, "initializers", dict)()
        found |= {f"{prefix}.{name}".lstrip("."): initializer for name, initializer in own.items()}
    return found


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
