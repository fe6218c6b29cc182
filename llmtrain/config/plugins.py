"""`run.plugins`: Python files or modules that register implementations. Only a command can name them, never a run."""

import importlib
import importlib.util
import shlex
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import xxhash

from llmtrain.config.fields import as_list
from llmtrain.config.schema import BUILT_IN_OPTIMIZERS, Config
from llmtrain.errors import UserError, suggest
from llmtrain.registry import register, registered

_digests: dict[Path, str] = {}  # Of each source file, as this process first read it.
_imported: dict[str, str] = {}  # The digest of each imported plug-in, by its name.


def load_plugins(config: Config) -> None:
    plugin_digests(config)
    import_plugins(as_list(config.run.plugins))


def import_plugins(plugins: Iterable[str], option: str = "run.plugins") -> None:
    """Each is imported once per process. An error in a plug-in keeps its traceback. `option` is for messages."""
    for plugin in plugins:
        source = _source(plugin, option)
        _imported[_name(plugin)] = _digest(plugin)
        if _is_file(plugin):
            _import_file(source)
        else:
            importlib.import_module(plugin)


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
    """`name` may come from someone else's run, so this imports nothing outside `torch.optim`."""
    if name in (known := registered("optimizer")):
        return known[name]
    if name.startswith("torch.optim."):
        return _import_optimizer(name)
    if "." in name:
        raise UserError(
            f"optim.name: this run was trained with {name}, and llmtrain runs only code that you name. "
            f"If you trust it, add {shlex.quote(f'optim.name={name}')}."
        )
    choices = [*BUILT_IN_OPTIMIZERS, *sorted(known)]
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
    found = getattr(module, name, None)
    if not (isinstance(found, type) and issubclass(found, importlib.import_module("torch.optim").Optimizer)):
        hint = suggest(name, set(dir(module)) - {name}, f"{module_name}.")
        raise UserError(f"optim.name: {path} is not a subclass of torch.optim.Optimizer.{hint}")
    return found


def plugin_digests(config: Config) -> dict[str, str]:
    """A hash of each plug-in's source, by its name."""
    plugins = as_list(config.run.plugins)
    digests = {_name(plugin): _digest(plugin) for plugin in plugins}
    if len(digests) < len(set(plugins)):
        raise UserError("run.plugins: two files have the same name. Rename one.")
    return digests


def _name(plugin: str) -> str:
    """A file is named without its folder, so that it may move."""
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
    """The file is read only once, so an edit during training does not change the digest of the running code."""
    if (path := _source(plugin)) not in _digests:
        _digests[path] = xxhash.xxh3_64_hexdigest(path.read_bytes())[:8]
    return _digests[path]


@cache
def _import_file(path: Path) -> None:
    name = f"llmtrain_plugin_{path.stem}"  # So that it hides no other module.
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
