"""Declare a setting: its default, its documentation, its bounds, and whether a resume may change it."""

from collections.abc import Iterator
from dataclasses import Field, field, fields, is_dataclass
from enum import StrEnum
from typing import Any


class Kind(StrEnum):
    FIXED = "fixed"  # A resume with a different value is refused.
    CHANGEABLE = "changeable"  # A resume applies and reports a different value.
    OPERATIONAL = "operational"  # The value does not change what is learned.


FIXED, CHANGEABLE, OPERATIONAL = Kind


def setting(default: Any, kind: Kind, doc: str, **bounds: float) -> Any:
    """Declare a setting. `bounds` are `gt`, `ge`, `lt` and `le`."""
    return field(default=default, metadata={"kind": kind, "doc": doc, "bounds": bounds, "derived": False})


def derived(kind: Kind, doc: str, *, formerly: Any = None, **bounds: float) -> Any:
    """Declare a setting whose default `llmtrain.recipe` computes. Until then it is None, despite its annotation.

    `formerly` is the value for a checkpoint that was written before the setting existed.
    """
    metadata = {"kind": kind, "doc": doc, "bounds": bounds, "derived": True, "formerly": formerly}
    return field(default=None, metadata=metadata)


def former_value(declared: Field[Any]) -> Any:
    """The value of a setting that an older checkpoint does not record."""
    return declared.metadata.get("formerly", declared.default)


def as_list(value: str | list[str] | None) -> list[str]:
    """Return the value of a setting that takes one name or several, as a list."""
    return [value] if isinstance(value, str) else value or []


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any], Any]]:
    """Yield the dotted key, the declaration and the value of every setting in a config."""
    for declared in fields(section):
        value = getattr(section, declared.name)
        if is_dataclass(value) and not declared.metadata:
            yield from walk(value, f"{prefix}{declared.name}.")
        elif declared.metadata:
            yield prefix + declared.name, declared, value
