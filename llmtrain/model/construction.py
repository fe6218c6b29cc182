"""Run a plug-in's constructor: first without weights, to build the model, and later to get the initial values."""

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
    """Construct a module on the CPU, and then call `reset_parameters` on each submodule that still needs it.

    With `detect_empty`, `torch.empty` returns NaN, so that uninitialised tensors can be detected.
    """
    with torch.device("cpu"), seeded(seed), _empty_is_nan() if detect_empty else nullcontext():
        module = construct()
        for submodule in reversed(list(module.modules())):
            tensors = (*submodule.parameters(recurse=False), *submodule.buffers(recurse=False))
            needs_reset = getattr(submodule, "llmtrain_needs_reset", False) or any(map(_has_nan, tensors))
            if needs_reset and (reset := getattr(submodule, "reset_parameters", None)):
                with torch.no_grad():
                    reset()
    return module


def construct_without_weights(construct: Constructor, seed: str) -> Any:
    """Construct a module with its parameters on the meta device. Its buffers keep their values."""

    def move(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        if not parameter.is_meta:  # Swapped in place, so that the constructor's own references to it stay valid.
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad))

    # Moving each parameter as it is registered skips its initialisation, which takes seconds in a large layer.
    with suppress(Exception), register_module_parameter_registration_hook(move):
        module = construct_on_cpu(construct, seed, detect_empty=False)
        if any(hasattr(each, "reset_parameters") for each, _, _ in buffers_and_attributes(module)):
            module = construct_on_cpu(construct, seed)  # A buffer may need `reset_parameters` to fill it.
        if not any(tensor.is_meta for _, _, tensor in buffers_and_attributes(module)):
            return module
    # The fast path failed: the constructor either reads its parameters' values, or has a bug that will now raise again.
    module = construct_on_cpu(construct, seed)
    replace_parameters(module, lambda _, parameter: parameter.detach().to("meta"))
    return module


def constructor_values(construct: Constructor, seed: str) -> dict[str, Tensor]:
    """Return the tensors that the plug-in's code initialises. The caller gives the rest their built-in init."""
    tensors = stored_tensors(construct_on_cpu(construct, seed)).items()
    return {name: torch.atleast_1d(tensor.detach()) for name, tensor in tensors if _was_set(tensor)}


def _was_set(tensor: Tensor) -> bool:
    return not (_has_nan(tensor) or has_default_values(tensor))


def _has_nan(tensor: Tensor) -> bool:
    return not tensor.is_meta and bool(tensor.isnan().any())


@contextmanager
def _empty_is_nan() -> Iterator[None]:
    """In deterministic mode, torch fills the result of `torch.empty` with NaN."""
    previous_mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(max(previous_mode, 1))
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous_mode)
