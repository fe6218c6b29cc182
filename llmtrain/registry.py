"""The registry of layers, losses, optimizers, readers and callbacks. Built-ins and plug-ins register alike."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from llmtrain.errors import UserError, suggest

# Each kind, and the setting that selects an implementation of it.
SETTING_OF_KIND = {
    "mixer": "model.layer_types",
    "feed_forward": "model.feed_forward",
    "norm": "model.norm",
    "positions": "model.positions",
    "model": "model.name",
    "loss": "train.losses",
    "optimizer": "optim.name",
    "reader": "data.format",
    "callback": "run.callbacks",
}
KINDS = tuple(SETTING_OF_KIND)

T = TypeVar("T")

_registered: dict[str, dict[str, Any]] = {kind: {} for kind in KINDS}


def register(kind: str, name: str) -> Callable[[T], T]:
    """A decorator that lets a setting select a class or a function by `name`."""
    if kind not in KINDS:
        raise UserError(f"llmtrain.register: there is no kind {kind!r}. The kinds are {', '.join(KINDS)}.")

    def decorator(implementation: T) -> T:
        earlier = _registered[kind].get(name, implementation)
        if _origin(earlier) != _origin(implementation):  # The same definition may run again, as in a notebook.
            raise UserError(f"llmtrain.register: {_origin(earlier)} is already the {kind} {name!r}. Use another name.")
        _registered[kind][name] = implementation
        return implementation

    return decorator


def registered(kind: str) -> dict[str, Any]:
    return dict(_registered[kind])


def all_registered() -> dict[tuple[str, str], Any]:
    """Every implementation, by its kind and its name."""
    return {(kind, name): implementation for kind in KINDS for name, implementation in _registered[kind].items()}


class NotRegistered(UserError):
    def __init__(self, kind: str, name: str, key: str) -> None:
        known = _registered[kind]
        choices = f" There are: {', '.join(sorted(known))}." if known else ""
        super().__init__(
            f"{key}: there is no {kind} {name!r}.{suggest(name, known)}{choices} "
            "If a plug-in registers it, add run.plugins=FILE."
        )
        self.kind, self.name = kind, name


def look_up(kind: str, name: str, key: str) -> Any:
    """Return a registered implementation. `key` is the setting that selected it, for the error message."""
    if name not in _registered[kind]:
        raise NotRegistered(kind, name, key)
    return _registered[kind][name]


def _origin(implementation: Any) -> str:
    """Identify a definition by its name and file. Its module's name depends on how the file was imported."""
    module = getattr(implementation, "__module__", "")
    file = getattr(sys.modules.get(module), "__file__", None)
    return f"{getattr(implementation, '__qualname__', implementation)} in {Path(file).resolve() if file else module}"
