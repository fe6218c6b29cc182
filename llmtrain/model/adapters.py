"""Make an ordinary PyTorch module callable like a built-in one, by giving it a subclass with another `forward`.

A subclass is shared by all blocks. A `forward` set on each instance would make `torch.compile` compile every block.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from llmtrain.errors import UserError
from llmtrain.model.batch import Batch
from llmtrain.model.precision import with_autocast


@dataclass
class Plugin:
    """Every module that was created from a plug-in has one of these, as its `llmtrain_plugin` attribute."""

    kind: str
    name: str
    construct: Callable[[], nn.Module]  # Runs the constructor again, to get the initial values.
    dtype: torch.dtype
    mixes_tokens: bool = False  # Set for a feed-forward layer that turns out to look at other tokens.

    def __str__(self) -> str:
        return f"the {self.kind} {self.name!r}"


def plugin_modules(model: nn.Module) -> dict[str, Any]:
    """The modules that were created from plug-ins, by their names in the model, outermost first."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "llmtrain_plugin")}


@cache
def adapted(kind: str, name: str, implementation: Any) -> Any:
    if kind == "loss" and inspect.isfunction(implementation):
        implementation = _as_module(implementation)
    if not (isinstance(implementation, type) and issubclass(implementation, nn.Module)):
        raise UserError(f"The {kind} {name!r} must be a subclass of torch.nn.Module.")
    if kind in ("mixer", "feed_forward"):
        methods = _layer_methods(implementation, is_mixer=kind == "mixer")
    else:
        methods = _model_methods(implementation) if kind == "model" else _other_methods(implementation)
    return type(implementation.__name__, (implementation,), {"__module__": implementation.__module__, **methods})


def takes_batch(layer: type[nn.Module]) -> bool:
    """Whether its `forward` has a second argument that is required, or one named `batch`."""
    arguments = list(inspect.signature(layer.forward).parameters.values())[2:]
    required = any(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in arguments)
    return required or any(each.name == "batch" for each in arguments)


def _layer_methods(layer: type[nn.Module], *, is_mixer: bool) -> dict[str, Any]:
    wants_batch = takes_batch(layer)

    def forward(self: Any, x: Tensor, batch: Batch) -> Any:
        with with_autocast(x.device, x.dtype):
            if wants_batch:
                result = layer.forward(self, x, batch)
            elif is_mixer or self.llmtrain_plugin.mixes_tokens:
                result = _per_document(layer.forward, self, x, batch)
            else:
                result = layer.forward(self, x)
        output, extras = _checked(self, result, x)
        return _with_all_gradients(self, output.to(x.dtype)), extras

    return {"forward": forward, "llmtrain_takes_batch": wants_batch}


def _model_methods(model: Any) -> dict[str, Any]:
    def hidden_states(self: Any, batch: Batch) -> Tensor:
        with with_autocast(batch.tokens.device, self.dtype):
            hidden: Tensor = model.hidden_states(self, batch)
        return hidden.to(self.dtype)

    return {"hidden_states": hidden_states}


def _other_methods(module: type[nn.Module]) -> dict[str, Any]:
    """For a norm or a positional encoding, which takes the hidden states, or a loss, which takes `Outputs`."""

    def forward(self: Any, first: Any, *others: Any) -> Tensor:
        x = first if isinstance(first, Tensor) else first.hidden
        with with_autocast(x.device, x.dtype):
            output = module.forward(self, first, *others)
        return _with_all_gradients(self, output.to(x.dtype) if x is first else output)

    return {"forward": forward}


def _as_module(function: Callable[[Any], Tensor]) -> type[nn.Module]:
    class Function(nn.Module):
        tensor_parallel_plan = getattr(function, "tensor_parallel_plan", None)

        def __init__(self, config: Any) -> None:
            super().__init__()

        def forward(self, outputs: Any) -> Tensor:
            return function(outputs)

    Function.__module__ = function.__module__
    return Function


@torch._disable_dynamo  # The lengths differ in every batch.
def _per_document(forward: Callable[..., Any], layer: nn.Module, x: Tensor, batch: Batch) -> Any:
    """A layer that does not take the batch cannot see where documents end, so it gets one document at a time."""
    documents = x.split([length for length in batch.spans.query_lengths if length])
    outputs, extras = zip(*(_checked(layer, forward(layer, document), document) for document in documents), strict=True)
    return torch.cat(outputs), {name: torch.cat([each[name] for each in extras]) for name in extras[0]}


def _checked(layer: Any, result: Any, x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    output, extras = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not (isinstance(output, Tensor) and output.shape == x.shape and isinstance(extras, dict)):
        found = f"a tensor of shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise UserError(
            f"For an input of shape {list(x.shape)}, {layer.llmtrain_plugin} returned {found}. "
            "It must return a tensor of the same shape, or that and a dict of loss terms."
        )
    for name, value in extras.items():
        if value.ndim == 0:
            raise UserError(
                f"The loss term {name!r} of {layer.llmtrain_plugin} is a scalar. Return one value per token: "
                "llmtrain takes the mean, over all ranks and without the padding."
            )
    return output, extras


def _with_all_gradients(module: nn.Module, output: Tensor) -> Tensor:
    """Add a zero that depends on every parameter. FSDP needs all ranks to have gradients for the same parameters."""
    if not torch.is_grad_enabled():
        return output
    plain = (weight for weight in module.parameters() if weight.requires_grad and not hasattr(weight, "device_mesh"))
    zeros = [weight[:0].sum().to(output.dtype) for weight in plain]
    return output + torch.stack(zeros).sum() if zeros else output
