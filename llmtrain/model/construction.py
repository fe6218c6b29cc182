"""Run a plug-in's constructor: once without weights, to build the model, and once more for the initial values."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from llmtrain.model.init import has_default_values
from llmtrain.model.tensors import buffers_and_attributes, replace_parameters, stored_tensors
from llmtrain.runtime.seeding import seeded

Constructor = Callable[[], nn.Module]


def construct_on_cpu(construct: Constructor, seed: str, *, detect_empty: bool = True) -> Any:
    """Afterwards, call each `reset_parameters` that is still needed. With `detect_empty`, unset memory holds NaN."""
    with torch.device("cpu"), seeded(seed), _empty_is_nan() if detect_empty else nullcontext():
        module = construct()
        for each in reversed(list(module.modules())):
            own_tensors = (*each.parameters(recurse=False), *each.buffers(recurse=False))
            is_needed = getattr(each, "llmtrain_needs_reset", False) or any(map(_has_nan, own_tensors))
            if is_needed and (reset := getattr(each, "reset_parameters", None)):
                with torch.no_grad():
                    reset()
    return module


def construct_without_weights(construct: Constructor, seed: str) -> Any:
    """Only the parameters end up on the meta device. The buffers keep their values."""

    def move(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        if not parameter.is_meta:  # Swapped in place, so that the constructor's own references to it stay valid.
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad))

    # Moving each parameter as it is registered skips its initialisation, which takes seconds in a large layer.
    with suppress(Exception), register_module_parameter_registration_hook(move):
        module = construct_on_cpu(construct, seed, detect_empty=False)
        if any(hasattr(each, "reset_parameters") for each, _, _ in buffers_and_attributes(module)):
            module = construct_on_cpu(construct, seed)  # One of them may be needed to fill a buffer.
        if not any(tensor.is_meta for _, _, tensor in buffers_and_attributes(module)):
            return module
    # The constructor computes with its own parameters. Or it has a bug, and will now raise it again.
    module = construct_on_cpu(construct, seed)
    replace_parameters(module, lambda _, parameter: parameter.detach().to("meta"))
    return module


def constructor_values(construct: Constructor, seed: str) -> dict[str, Tensor]:
    """The tensors that the plug-in's own code has set. The others get their built-in initialisation, by name."""
    tensors = stored_tensors(construct_on_cpu(construct, seed)).items()
    return {name: torch.atleast_1d(each.detach()) for name, each in tensors if _was_set(each)}


def _was_set(tensor: Tensor) -> bool:
    return not (_has_nan(tensor) or has_default_values(tensor))


def _has_nan(tensor: Tensor) -> bool:
    return not tensor.is_meta and bool(tensor.isnan().any())


@contextmanager
def _empty_is_nan() -> Iterator[None]:
    """In deterministic mode, torch fills the result of `torch.empty` with NaN."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(max(before, 1))
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
