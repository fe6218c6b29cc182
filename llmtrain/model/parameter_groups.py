"""Which optimizer and learning rate each parameter gets."""

from typing import NamedTuple

from torch import Tensor, nn

from llmtrain.errors import UserError
from llmtrain.model.linear import Linear, Parts

# `optim.name` updates the "matrix" group. AdamW updates the others, each with its own learning rate.
GROUPS = ("matrix", "embedding", "head", "gain", "router")


class Matrix(NamedTuple):
    """A weight of the "matrix" group, and how it splits into the matrices that Muon orthogonalises separately."""

    weight: Tensor
    parts: Parts = Parts(("weight",), (1,))
    experts: int = 1


def own_parameter_groups(module: nn.Module) -> dict[str, str]:
    """The group of each parameter directly in `module`. Its `optimizer_groups` attribute overrides the defaults."""
    groups = {}
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if parameter.ndim <= 1:
            default = "gain"
        elif isinstance(module, Linear | nn.Linear):
            default = "matrix"
        else:
            default = "embedding" if isinstance(module, nn.Embedding) else "head"
        group = groups[name] = getattr(module, "optimizer_groups", {}).get(name, default)
        if group not in GROUPS or (group == "matrix" and parameter.ndim != 2):
            raise UserError(
                f"{type(module).__name__}.optimizer_groups cannot put {name} in the group {group!r}. "
                f"The groups are {', '.join(GROUPS)}, and a matrix must have two dimensions."
            )
    return groups


def parameter_groups(model: nn.Module) -> dict[str, str]:
    """The group of each trainable parameter, by its full name."""
    groups = {
        f"{prefix}.{name}".lstrip("."): group
        for prefix, module in model.named_modules()
        for name, group in own_parameter_groups(module).items()
    }
    return {name: groups[name] for name, parameter in model.named_parameters() if parameter.requires_grad}


def matrices(model: nn.Module) -> dict[str, Matrix]:
    """The "matrix" group, by parameter name."""
    found = {}
    for name, group in parameter_groups(model).items():
        if group == "matrix":
            weight, owner = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
            found[name] = Matrix(weight, owner.parts, owner.experts) if isinstance(owner, Linear) else Matrix(weight)
    return found
