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
        for owner, _, buffer_name in [name.rpartition(".")]
        if buffer_name not in model.get_submodule(owner)._non_persistent_buffers_set
    }


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The tensors to save: parameters and persistent buffers. Complex and 0-dim buffers are viewed as real and 1-D."""
    buffers = {name: torch.view_as_real(x) if x.is_complex() else x for name, x in persistent_buffers(model).items()}
    return dict(model.named_parameters()) | {name: torch.atleast_1d(buffer) for name, buffer in buffers.items()}


def replace_parameters(model: nn.Module, replacement: Callable[[str, nn.Parameter], Tensor]) -> None:
    """Replace each parameter by `replacement(name, parameter)`. Tied parameters stay tied."""
    new = {old: nn.Parameter(replacement(name, old), old.requires_grad) for name, old in model.named_parameters()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, new[parameter])


def buffers_and_attributes(model: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """Return (module, attribute name, tensor) for every tensor that is not a parameter."""
    attributes = ((module, *item) for module in model.modules() for item in (module._buffers | vars(module)).items())
    return [(module, name, value) for module, name, value in attributes if isinstance(value, Tensor)]


@contextmanager
def buffers_moved_to(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Move the buffers and tensor attributes to `device` on exit, keeping the values that they had on entry.

    The body may therefore call `to_empty`. Plug-ins fill their buffers in the constructor. Built-in modules fill theirs
    in `init_buffers`, which is called on exit.
    """
    tensors = buffers_and_attributes(model)
    yield
    for module, name, tensor in tensors:
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        setattr(module, name, empty if tensor.is_meta else tensor.to(device))
    for module in model.modules():
        getattr(module, "init_buffers", lambda: None)()
