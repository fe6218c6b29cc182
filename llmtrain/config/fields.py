"""How a setting is declared: its default, its meaning, its bounds, and what a resume may do with it."""

from collections.abc import Iterator
from dataclasses import Field, field, fields, is_dataclass
from enum import StrEnum
from typing import Any


class Kind(StrEnum):
    FIXED = "fixed"  # A resume refuses another value.
    CHANGEABLE = "changeable"  # A resume applies and reports another value.
    OPERATIONAL = "operational"  # The value does not change what is learned.


FIXED, CHANGEABLE, OPERATIONAL = Kind


def setting(default: Any, kind: Kind, doc: str, **bounds: float) -> Any:
    """Declare a setting. `bounds` are `gt`, `ge`, `lt` and `le`."""
    return field(default=default, metadata={"kind": kind, "doc": doc, "bounds": bounds, "derived": False})


def derived(kind: Kind, doc: str, **bounds: float) -> Any:
    """Declare a setting that is None until the user or `config.derive` fills it in, and has its type from then on."""
    return field(default=None, metadata={"kind": kind, "doc": doc, "bounds": bounds, "derived": True})


def as_list(value: str | list[str] | None) -> list[str]:
    """For a setting that takes one name or several."""
    return [value] if isinstance(value, str) else value or []


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any], Any]]:
    """Yield the dotted key, the declaration and the value of every setting in a config."""
    for declared in fields(section):
        value = getattr(section, declared.name)
        if is_dataclass(value) and not declared.metadata:
            yield from walk(value, f"{prefix}{declared.name}.")
        else:
            yield prefix + declared.name, declared, value
