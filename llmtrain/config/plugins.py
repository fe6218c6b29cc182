"""Import plug-ins, which are Python files or modules that register layers, losses and other implementations.

A plug-in is imported only if the command names it, and never because a stored run does.
"""

import importlib
import importlib.util
import logging
import shlex
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import xxhash

from llmtrain.config.data import formats_by_key
from llmtrain.config.fields import as_list
from llmtrain.config.model import ModelConfig
from llmtrain.config.schema import BUILT_IN_OPTIMIZERS, Config
from llmtrain.errors import UserError, suggest
from llmtrain.registry import SETTING_OF_KIND, all_registered, register, registered

log = logging.getLogger(__name__)

_VALUE_SYNTAX = {"mixer": "=[{}]", "loss": ".{}=WEIGHT"}  # These two settings are a list and a mapping.
# For each kind in the registry, the override that selects an implementation by its name.
SELECTING_OVERRIDES = {kind: key + _VALUE_SYNTAX.get(kind, "={}") for kind, key in SETTING_OF_KIND.items()}

_digests: dict[Path, str] = {}  # The hash of each source file, as this process first read it.
_imported: dict[str, str] = {}  # The digest of each imported plug-in, by its name.
_registrations: dict[Path, set[tuple[str, str]]] = {}  # The kinds and names that importing each source file registered.


def load_plugins(config: Config) -> None:
    plugin_digests(config)
    import_plugins(as_list(config.run.plugins))


def import_plugins(plugins: Iterable[str], option: str = "run.plugins") -> None:
    """Import each plug-in, once per process. An error in a plug-in keeps its traceback.

    `option` is the setting or command-line option that named the plug-ins, for error messages.
    """
    for plugin in plugins:
        source = _source(plugin, option)
        _imported[_name(plugin)] = _digest(plugin)
        before = all_registered()
        if _is_file(plugin):
            _import_file(source)
        else:
            importlib.import_module(plugin)
        if added := {key for key, implementation in all_registered().items() if before.get(key) is not implementation}:
            _registrations[source] = added


def selecting_override(kind: str, name: str) -> str:
    """The override that selects a registered implementation, quoted for the shell."""
    return shlex.quote(SELECTING_OVERRIDES[kind].format(name))


def warn_about_unused_plugins(config: Config) -> None:
    """Warn about each plug-in whose implementations are all unused. Otherwise the baseline would train silently."""
    selected = {
        *_selected_layers(config.model),
        *(("loss", name) for name in config.loss_weights),
        ("optimizer", config.optim.name),
        *(("reader", name) for name in formats_by_key(config.data).values()),
        *(("callback", name) for name in as_list(config.run.callbacks)),
    }
    for plugin in as_list(config.run.plugins):
        if (registrations := _registrations.get(_source(plugin))) and registrations.isdisjoint(selected):
            advice = (
                f"To use its {kind} {name!r}, add {selecting_override(kind, name)}."
                for kind, name in sorted(registrations)
            )
            log.warning("run.plugins: this run uses nothing that %s registers. %s", plugin, " ".join(advice))


def plugins_needed_by(model: ModelConfig, plugins: Iterable[str]) -> list[str]:
    """Return the imported `plugins` that register the model or one of its layers."""
    return [plugin for plugin in plugins if _selected_layers(model) & _registrations.get(_source(plugin), set())]


def _selected_layers(model: ModelConfig) -> set[tuple[str, str]]:
    return {
        ("model", model.name or model.default_name),
        ("feed_forward", model.feed_forward),
        ("norm", model.norm),
        ("positions", model.positions),
        *(("mixer", name) for name in model.layer_types or ()),
    }


def edited_plugins(recorded: Mapping[str, str]) -> list[str]:
    """The imported plug-ins whose digests differ from the ones that a checkpoint recorded."""
    return [name for name, digest in recorded.items() if _imported.get(name, digest) != digest]


def load_optimizer(name: str) -> None:
    """Import the optimizer that a command names, and register it under its import path."""
    if name in BUILT_IN_OPTIMIZERS:
        if name in registered("optimizer"):
            raise UserError(f"optim.name: {name} is built in, and a plug-in registers it too. Use another name there.")
    elif "." in name and name not in registered("optimizer"):
        register("optimizer", name)(_import_optimizer(name))
    else:
        optimizer_class(name)


def optimizer_class(name: str) -> Any:
    """Look up an optimizer. `name` may come from an untrusted run, so nothing outside `torch.optim` is imported."""
    if name in (optimizers := registered("optimizer")):
        return optimizers[name]
    if name.startswith("torch.optim."):
        return _import_optimizer(name)
    if "." in name:
        raise UserError(
            f"optim.name: this run was trained with {name}, and llmtrain runs only code that you name. "
            f"If you trust it, add {shlex.quote(f'optim.name={name}')}."
        )
    choices = [*BUILT_IN_OPTIMIZERS, *sorted(optimizers)]
    raise UserError(
        f"optim.name: there is no optimizer {name!r}.{suggest(name, choices)} Give {', '.join(choices)}, or an import "
        "path such as torch.optim.RMSprop. If a plug-in registers it, add run.plugins=FILE."
    )


def _import_optimizer(path: str) -> Any:
    module_name, _, name = path.rpartition(".")
    try:
        module = importlib.import_module(module_name)
    except (ImportError, TypeError, ValueError) as error:
        raise UserError(
            f"optim.name: cannot import {path}: {error}. Install its package, or register it in a run.plugins file."
        ) from None
    optimizer = getattr(module, name, None)
    if not (isinstance(optimizer, type) and issubclass(optimizer, importlib.import_module("torch.optim").Optimizer)):
        hint = suggest(name, set(dir(module)) - {name}, f"{module_name}.")
        raise UserError(f"optim.name: {path} is not a subclass of torch.optim.Optimizer.{hint}")
    return optimizer


def plugin_digests(config: Config) -> dict[str, str]:
    """A hash of each plug-in's source, by its name."""
    plugins = as_list(config.run.plugins)
    digests = {_name(plugin): _digest(plugin) for plugin in plugins}
    if len(digests) < len(set(plugins)):
        raise UserError("run.plugins: two files have the same name. Rename one.")
    return digests


def _name(plugin: str) -> str:
    """The name that a checkpoint records. It omits a file's folder, so that the file can be moved."""
    return Path(plugin).name if _is_file(plugin) else plugin


def _is_file(plugin: str) -> bool:
    return plugin.endswith(".py") or "/" in plugin


def _source(plugin: str, option: str = "run.plugins") -> Path:
    if _is_file(plugin):
        if (path := Path(plugin).expanduser().resolve()).is_file() or path in _digests:
            return path
        raise UserError(f"{option}: there is no file {plugin}. Give a Python file, or the name of a module.")
    try:
        spec = importlib.util.find_spec(plugin)
    except (ImportError, ValueError):
        spec = None
    if spec is None or not spec.has_location or not spec.origin:
        raise UserError(f"{option}: there is no module {plugin}. Install it, or give a file that ends in .py.")
    return Path(spec.origin)


def _digest(plugin: str) -> str:
    """Hash a plug-in's source. The hash is cached, so it matches the running code even if the file is edited."""
    if (path := _source(plugin)) not in _digests:
        _digests[path] = xxhash.xxh3_64_hexdigest(path.read_bytes())[:8]
    return _digests[path]


@cache
def _import_file(path: Path) -> None:
    name = f"llmtrain_plugin_{path.stem}"  # The prefix keeps it from shadowing another module.
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
