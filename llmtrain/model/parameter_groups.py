"""Which optimizer and learning rate each parameter gets."""

import re
from typing import NamedTuple

from torch import Tensor, nn

from llmtrain.errors import UserError
from llmtrain.model.linear import Linear, Parts

# `optim.name` updates the "matrix" group. AdamW updates the others, each with its own learning rate.
# A parameter that fits no group, such as a convolution's, shares the "head" group with the output layer.
GROUPS = ("matrix", "embedding", "head", "gain", "router", "value_embedding", "ngram")


class Matrix(NamedTuple):
    """A weight of the "matrix" group, and how it splits into the matrices that Muon orthogonalises separately."""

    weight: Tensor
    parts: Parts = Parts(("weight",), (1,))
    experts: int = 1


def default_group(owner: nn.Module, parameter: Tensor) -> str:
    if parameter.ndim <= 1 or parameter.numel() == len(parameter):
        return "gain"
    if isinstance(owner, Linear | nn.Linear | nn.MultiheadAttention) and parameter.ndim == 2:
        return "matrix"
    return "embedding" if isinstance(owner, nn.Embedding) else "head"


def parameter_groups(model: nn.Module) -> dict[str, str]:
    """The group of each trainable parameter, by its full name. A module's `optimizer_groups` overrides the default."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    # A parametrization, such as weight norm, moves a layer's weight to `parametrizations.weight.original`.
    owners = {name: re.sub(r"\.?(parametrizations\.\w+\.)?\w+$", "", name) for name in parameters}
    groups = {name: default_group(model.get_submodule(owners[name]), each) for name, each in parameters.items()}
    for prefix, module in reversed(list(model.named_modules())):
        for own_name, group in _chosen_groups(module).items():
            weight = parameters.get(name := f"{prefix}.{own_name}".lstrip("."))
            if weight is None or group not in GROUPS or (group == "matrix" and weight.ndim != 2):
                raise UserError(
                    f"{type(module).__name__}.optimizer_groups has {own_name!r}: {group!r}. Map a parameter's name to "
                    f"one of {', '.join(GROUPS)}. A matrix must have two dimensions."
                )
            groups[name] = group
    return {name: groups[name] for name, parameter in model.named_parameters() if parameter.requires_grad}


def _chosen_groups(module: nn.Module) -> dict[str, str]:
    """A subclass adds to the `optimizer_groups` of its base classes."""
    owners = (*reversed(type(module).__mro__), module)
    return {name: group for owner in owners for name, group in vars(owner).get("optimizer_groups", {}).items()}


def matrices(model: nn.Module) -> dict[str, Matrix]:
    """The "matrix" group, by parameter name."""
    found = {}
    for name, group in parameter_groups(model).items():
        if group == "matrix":
            weight, owner = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
            found[name] = Matrix(weight, owner.parts, owner.experts) if isinstance(owner, Linear) else Matrix(weight)
    return found
