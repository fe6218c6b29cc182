"""Create registered modules by name, and find out which of them are plug-ins."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import nn

from llmtrain.config.model import ModelConfig
from llmtrain.config.schema import Config
from llmtrain.errors import UserError, suggest
from llmtrain.model.construction import construct_without_weights
from llmtrain.model.init import mark_as_default
from llmtrain.model.layer_config import LayerConfig
from llmtrain.model.tensors import stored_tensors
from llmtrain.model.wrappers import Plugin, wrapped
from llmtrain.registry import SETTING_OF_KIND, look_up, registered

MODULE_KINDS = ("model", "mixer", "feed_forward", "norm", "positions", "loss")  # The kinds that `create` builds.


def create(kind: str, name: str, config: LayerConfig) -> nn.Module:
    implementation = look_up(kind, name, SETTING_OF_KIND[kind])
    if is_built_in(implementation):
        return implementation(config)
    args = {key: value for key, value in (config.args or {}).items() if key in _arg_names(implementation)}
    construct = partial(wrapped(kind, name, implementation), config, **args)
    on_meta = torch.get_default_device().type == "meta"
    module = construct_without_weights(construct, f"{kind} {name} {config.layer}") if on_meta else construct()
    module.llmtrain_plugin = Plugin(kind, name, construct)
    _prepare_parameters(module)
    # The parameters have real values when this module is created by a plug-in model's constructor. Mark the values, to
    # detect whether that constructor changes them.
    if not any(parameter.is_meta for parameter in module.parameters()):
        for tensor in stored_tensors(module).values():
            mark_as_default(tensor)
    return module


def is_built_in(implementation: Any) -> bool:
    """Whether a class is part of llmtrain. Built-in modules need none of the wrappers and checks that plug-ins get."""
    return bool(getattr(implementation, "__module__", "").startswith("llmtrain."))


def plugins_of(config: ModelConfig) -> dict[str, Any]:
    """The plug-in classes that a model uses, keyed by a description such as "the mixer 'gated'"."""
    selected = [("model", config.name or config.default_name), ("feed_forward", config.feed_forward)]
    selected += [("mixer", name) for name in config.layer_types or ()]
    selected += [("norm", config.norm), ("positions", config.positions)]
    implementations = {f"the {kind} {name!r}": look_up(kind, name, SETTING_OF_KIND[kind]) for kind, name in selected}
    return {description: cls for description, cls in implementations.items() if not is_built_in(cls)}


def has_plugins(config: Config) -> bool:
    """Whether a forward pass runs any code from a plug-in."""
    losses = [loss for name, loss in registered("loss").items() if name in config.loss_weights]
    return bool(plugins_of(config.model)) or not all(map(is_built_in, losses))


def check_args(config: ModelConfig) -> None:
    """Refuse a key of `model.args` that no constructor takes, since it is probably misspelt."""
    known = {name for implementation in plugins_of(config).values() for name in _arg_names(implementation)}
    for key in (config.args or {}).keys() - known:
        raise UserError(
            f"model.args.{key}: none of the model's plug-ins has a constructor argument of that name."
            + suggest(key, known, "model.args.")
        )


def _arg_names(implementation: Any) -> list[str]:
    """The constructor's arguments after `config`."""
    return list(inspect.signature(implementation).parameters)[1:] if callable(implementation) else []


def _prepare_parameters(module: Any) -> None:
    """Cast a plug-in's parameters to fp32, and refuse state that cannot be trained or saved.

    A scalar gets the shape [1], because FSDP cannot shard a 0-dim tensor.
    """
    for name, parameter in module.named_parameters():
        if not parameter.is_floating_point():
            raise UserError(
                f"{module.llmtrain_plugin} has a parameter, {name}, of type {parameter.dtype}. "
                "Use a real float type, or make it a buffer with `register_buffer`."
            )
        parameter.data = torch.atleast_1d(parameter.data.float())
    if any(type(each).get_extra_state is not nn.Module.get_extra_state for each in module.modules()):
        raise UserError(f"{module.llmtrain_plugin} has `get_extra_state`, which is not saved. Keep state in buffers.")
