"""Wrap a plug-in's class in a subclass whose `forward` has the built-in signature and runs under autocast.

All blocks share that subclass. Setting `forward` on each instance would make `torch.compile` recompile every block.
"""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from llmtrain.errors import UserError
from llmtrain.model.batch import Batch
from llmtrain.model.precision import with_autocast

# A plug-in model may not override these: tensor parallelism and generation replace them, and the cross-entropy is fused
# with the output layer.
FINAL_METHODS = ("embed_tokens", "logits", "cross_entropy")


@dataclass
class Plugin:
    """Metadata of a module that was created from a plug-in, stored as its `llmtrain_plugin` attribute."""

    kind: str
    name: str
    construct: Callable[[], nn.Module]  # Runs the constructor again, to get the initial values.
    mixes_tokens: bool = False  # True if the start-up checks find that a feed-forward layer reads other tokens.

    def __str__(self) -> str:
        return f"the {self.kind} {self.name!r}"


def plugin_modules(model: nn.Module) -> dict[str, Any]:
    """The modules that were created from plug-ins, by their names in the model, outermost first."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "llmtrain_plugin")}


def is_called_per_document(module: Any) -> bool:
    """Whether a layer runs on one document at a time: it mixes tokens, but has no `batch` to find boundaries in."""
    plugin = module.llmtrain_plugin
    return bool(plugin.kind == "mixer" or plugin.mixes_tokens) and not module.llmtrain_takes_batch


@cache
def wrapped(kind: str, name: str, implementation: Any) -> Any:
    if kind == "loss" and inspect.isfunction(implementation):
        implementation = _as_module(implementation)
    if not (isinstance(implementation, type) and issubclass(implementation, nn.Module)):
        raise UserError(f"The {kind} {name!r} must be a subclass of torch.nn.Module.")
    by_kind = {"mixer": _layer_methods, "feed_forward": _layer_methods, "model": _model_methods}
    methods = by_kind.get(kind, _other_methods)(implementation) | _reset_methods(implementation)
    return type(implementation.__name__, (implementation,), {"__module__": implementation.__module__, **methods})


def _layer_methods(layer: Any) -> dict[str, Any]:
    arguments = list(inspect.signature(layer.forward).parameters.values())[1:]
    by_keyword = any(argument.name == "batch" for argument in arguments)
    required = [
        argument
        for argument in arguments
        if argument.default is argument.empty and argument.kind is argument.POSITIONAL_OR_KEYWORD
    ]
    by_position = len(required) > 1 or any(argument.kind is argument.VAR_POSITIONAL for argument in arguments)

    def forward(self: Any, x: Tensor, batch: Batch) -> Any:
        with with_autocast(x.device, x.dtype):
            if by_keyword:
                result = layer.forward(self, x, batch=batch)
            elif by_position:
                result = layer.forward(self, x, batch)
            elif is_called_per_document(self):
                result = _per_document(layer.forward, self, x, batch)
            else:
                result = layer.forward(self, x)
        output, extras = _output_and_extras(self, result, x)
        return _add_zero_dependency(self.parameters(), output.to(x.dtype)), extras

    return {"forward": forward, "llmtrain_takes_batch": by_keyword or by_position}


def _model_methods(model: Any) -> dict[str, Any]:
    for method in FINAL_METHODS:
        if not getattr(model, method).__module__.startswith("llmtrain."):
            raise UserError(f"{model.__name__} overrides `{method}`, which a plug-in model cannot do.")

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        model.__init__(self, *args, **kwargs)
        for block in getattr(self, "blocks", nn.Module()).children():
            if not type(block).__module__.startswith("llmtrain."):
                block.register_forward_hook(_zero_dependency_hook)

    def hidden_states(self: Any, batch: Batch) -> Tensor:
        with with_autocast(batch.tokens.device, self.dtype):
            hidden: Tensor = model.hidden_states(self, batch)
        excluded_prefixes = ("blocks.", "losses.", "embedding", "head")
        parameters = (weight for name, weight in self.named_parameters() if not name.startswith(excluded_prefixes))
        return _add_zero_dependency(parameters, hidden.to(self.dtype))

    return {"__init__": __init__, "hidden_states": hidden_states}


def _other_methods(module: Any) -> dict[str, Any]:
    """The wrapper methods for a norm or positional encoding (called on hidden states) or a loss (on `Outputs`)."""

    def forward(self: Any, first: Any, *others: Any) -> Tensor:
        x = first if isinstance(first, Tensor) else first.hidden
        with with_autocast(x.device, x.dtype):
            output = module.forward(self, first, *others)
        return _add_zero_dependency(self.parameters(), output.to(x.dtype) if x is first else output)

    return {"forward": forward}


def _reset_methods(module: Any) -> dict[str, Any]:
    """Record whether the constructor calls `reset_parameters`. If it does not, `construct_on_cpu` will."""

    def reset_parameters(self: Any, *args: Any, **kwargs: Any) -> None:
        module.reset_parameters(self, *args, **kwargs)
        self.llmtrain_needs_reset = False

    has_reset = hasattr(module, "reset_parameters")
    return {"reset_parameters": reset_parameters, "llmtrain_needs_reset": True} if has_reset else {}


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
    documents = x.split([length for length in batch.spans.query_lengths if length])
    # Each is cloned, because autograd forbids in-place operations on the results of `split`.
    outputs, extras = zip(*(_output_and_extras(layer, forward(layer, x.clone()), x) for x in documents), strict=True)
    return torch.cat(outputs), {name: torch.cat([each[name] for each in extras]) for name in extras[0]}


def _output_and_extras(layer: Any, result: Any, x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    output, extras = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not (isinstance(output, Tensor) and output.shape == x.shape and isinstance(extras, dict)):
        description = f"a tensor of shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise UserError(
            f"For an input of shape {list(x.shape)}, {layer.llmtrain_plugin} returned {description}. "
            "It must return a tensor of the same shape, or that and a dict of loss terms."
        )
    for name, value in extras.items():
        if value.ndim == 0:
            raise UserError(
                f"The loss term {name!r} of {layer.llmtrain_plugin} is a scalar. Return one value per token: "
                "llmtrain takes the mean, over all ranks and without the padding."
            )
    return output, {name: value.squeeze(1) if value.ndim == 2 else value for name, value in extras.items()}


def _zero_dependency_hook(block: nn.Module, _inputs: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return _add_zero_dependency(block.parameters(), output[0]), *output[1:]
    return _add_zero_dependency(block.parameters(), output)


def _add_zero_dependency(parameters: Iterable[Tensor], output: Tensor) -> Tensor:
    """Add a zero that depends on every parameter, so that even unused parameters get a gradient.

    FSDP needs all ranks to have gradients for the same parameters.
    """
    if not torch.is_grad_enabled():
        return output
    local_weights = (weight for weight in parameters if weight.requires_grad and not hasattr(weight, "device_mesh"))
    zeros = [weight[:0].sum().to(output.dtype) for weight in local_weights]
    return output + torch.stack(zeros).sum() if zeros else output
