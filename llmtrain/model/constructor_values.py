"""The initial values that a plug-in's own code gives its tensors."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn

from llmtrain.model.tensors import stored_tensors
from llmtrain.runtime.seeding import seeded

M = TypeVar("M", bound=nn.Module)


def constructor_values(module: Any, key: str) -> dict[str, Tensor]:
    """Construct a plug-in's module again, seeded by `key`. The tensors that its code leaves empty are left out."""
    tensors = stored_tensors(construct_on_cpu(module.llmtrain_plugin.construct, module, key))
    return {name: torch.atleast_1d(tensor.detach()) for name, tensor in tensors.items() if not tensor.isnan().any()}


def construct_on_cpu(construct: Callable[[], M], meta_module: nn.Module, key: str) -> M:
    """Run the constructor, and then any `reset_parameters` of the user's that it did not call.

    Memory left empty holds NaN. `meta_module` is the same module on the meta device, which tells its submodules'
    classes in advance.
    """
    resets = {type(each): getattr(each, "reset_parameters", None) for each in meta_module.modules()}
    classes = {each for each, reset in resets.items() if reset and not reset.__module__.startswith("torch.")}
    with torch.device("cpu"), seeded(key), _empty_is_nan():
        with _recording_resets(classes) as was_reset:
            module = construct()
        for each in reversed(list(module.modules())):
            if type(each) in classes and each not in was_reset:
                with torch.no_grad():
                    each.reset_parameters()  # type: ignore[operator]
    return module


@contextmanager
def _recording_resets(classes: set[Any]) -> Iterator[set[nn.Module]]:
    was_reset: set[nn.Module] = set()

    def recording(reset: Callable[..., Any]) -> Callable[..., Any]:
        return lambda module, *args, **kwargs: was_reset.add(module) or reset(module, *args, **kwargs)  # type: ignore[func-returns-value]

    with ExitStack() as stack:
        for each in classes:
            stack.enter_context(mock.patch.object(each, "reset_parameters", recording(each.reset_parameters)))
        yield was_reset


@contextmanager
def _empty_is_nan() -> Iterator[None]:
    """In deterministic mode, torch fills the result of `torch.empty` with NaN."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(max(before, 1))
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
