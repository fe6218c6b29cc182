"""Find and replace the tensors in a module: its parameters, its buffers and any plain tensor attributes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that belong in a checkpoint."""
    return {
        name: buffer
        for name, buffer in model.named_buffers()
        for owner, _, own_name in [name.rpartition(".")]
        if own_name not in model.get_submodule(owner)._non_persistent_buffers_set
    }


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters, and views of the persistent buffers that are real-valued and have at least one dimension."""
    buffers = {name: torch.view_as_real(x) if x.is_complex() else x for name, x in persistent_buffers(model).items()}
    return dict(model.named_parameters()) | {name: torch.atleast_1d(buffer) for name, buffer in buffers.items()}


def replace_parameters(model: nn.Module, replacement: Callable[[str, nn.Parameter], Tensor]) -> None:
    """Replace each parameter by `replacement(name, parameter)`. Tied parameters stay tied."""
    new = {old: nn.Parameter(replacement(name, old), old.requires_grad) for name, old in model.named_parameters()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, new[parameter])


def buffers_and_attributes(model: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """Every tensor that is not a parameter, with the module that holds it and its name there."""
    named = ((module, *item) for module in model.modules() for item in (module._buffers | vars(module)).items())
    return [(module, name, value) for module, name, value in named if isinstance(value, Tensor)]


@contextmanager
def buffers_moved_to(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Allocate the parameters inside this block, with `to_empty` if you like. The buffers then get their values back.

    A plug-in's buffers have had values since its constructor ran. A built-in module fills its own in `init_buffers`.
    """
    tensors = buffers_and_attributes(model)
    yield
    for module, name, tensor in tensors:
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        setattr(module, name, empty if tensor.is_meta else tensor.to(device))
    for module in model.modules():
        getattr(module, "init_buffers", lambda: None)()
