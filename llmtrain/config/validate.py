"""From a tree of plain values to a typed `Config`, with every problem reported at once."""

import math
import operator
from collections.abc import Sequence
from dataclasses import Field, asdict, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import msgspec

from llmtrain.config.fields import walk
from llmtrain.config.schema import Config
from llmtrain.errors import UserError, suggest
from llmtrain.storage.redaction import scrub

SETTINGS = {key: declared for key, declared, _ in walk(Config())}
BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
# Where a setting declares no upper bound: what fits in an int64, and leaves room to compute in fp32.
LARGEST = {int: 10**18, float: 1e30}
UNBOUNDED = ("run.seed",)  # It is only ever hashed.
MAX_DEPTH = 20  # Of lists and mappings in one another.
HABITS = {  # Keys that other trainers have.
    "batch_size": " Did you mean train.batch_tokens (tokens per step) or train.micro_batch_size (sequences)?",
    "cp": " Did you mean parallel.context?",
    "dp": " Did you mean parallel.replicate? The remaining ranks shard.",
    "tp": " Did you mean parallel.tensor?",
    "gpus": " Did you mean slurm.gpus_per_node, or plan.gpus for a plan?",
    "learning_rate": " Did you mean optim.lr?",
    "resume": " None is needed: the same command resumes.",
    "split": " It belongs to a named source: data.train='{web: {path: ..., split: ...}}'.",
}
TYPE_NAMES = {
    int: "a whole number (such as 300 or 2e9)",
    float: "a number",
    bool: "true or false",
    str: "text",
    NoneType: "null",
}


def to_config(tree: dict[str, Any], earlier_problems: Sequence[str] = ()) -> Config:
    problems = list(earlier_problems)
    config: Config = _section(Config, tree, "", problems)
    refuse(problems)
    return config


def checked(config: Config) -> Config:
    return to_config(asdict(config))


def refuse(problems: Sequence[str]) -> None:
    if len(problems) == 1:
        raise UserError(problems[0])
    if problems:
        raise UserError("\n  - ".join([f"{len(problems)} problems with the settings:", *problems]))


def alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def words_of(annotation: Any) -> list[str]:
    return [word for option in alternatives(annotation) if get_origin(option) is Literal for word in get_args(option)]


def describe(annotation: Any) -> str:
    def one(option: Any) -> str:
        if get_origin(option) is Literal:
            return ", ".join(get_args(option))
        return TYPE_NAMES.get(option) or ("a list" if get_origin(option) is list else "a mapping")

    return " or ".join(one(option) for option in alternatives(annotation))


def _section(schema: Any, tree: Any, prefix: str, problems: list[str]) -> Any:
    """Build one dataclass. A bad value is left at its default, so that the checks after it can still run."""
    if not isinstance(tree, dict | None):
        example = prefix + fields(schema)[0].name
        problems.append(f"{prefix[:-1]}: is a group of settings, such as {example}, so it cannot be {_brief(tree)}.")
        tree = None
    declared = {field.name: field for field in fields(schema)}
    values = {}
    for name, value in (tree or {}).items():
        key = f"{prefix}{name}"
        if name not in declared:
            problems += [_unknown(leaf, prefix, list(declared)) for leaf in _leaves(key, value)]
        elif is_dataclass(declared[name].type):
            values[name] = _section(declared[name].type, value, f"{key}.", problems)
        else:
            try:
                values[name] = _value(declared[name], value, key, problems)
            except UserError as error:
                problems.append(f"{key}: {error}")
    section = schema(**values)
    if hasattr(section, "problems"):
        problems += section.problems()
    return section


def _value(declared: Field[Any], value: Any, key: str, problems: list[str]) -> Any:
    if value is None and declared.metadata["derived"]:
        return None
    if key == "optim.args" and isinstance(value, dict):
        return _plain(value, key) or None
    options = alternatives(declared.type)
    named_sections = [get_args(option)[1] for option in options if get_origin(option) is dict]
    if named_sections and isinstance(value, dict):
        entries = {
            str(name): {"path": entry} if isinstance(entry, str | list) else entry for name, entry in value.items()
        }
        return {name: _section(named_sections[0], entry, f"{key}.{name}.", problems) for name, entry in entries.items()}
    if key == "slurm.time" and type(value) is int and value >= 60:
        raise UserError(f"YAML reads a time with colons as a number, here {value}. Put it in quotes, as in '12:00:00'.")
    if str in options and type(value) is int:
        value = str(value)
    if list[str] in options and (isinstance(value, list) or (str not in options and isinstance(value, str))):
        value = [str(item) if type(item) is int else item for item in _items(value)]
    if int in options and isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) and "yes" in words_of(declared.type):  # YAML reads a bare yes or no as a boolean.
        value = "yes" if value else "no"
    try:
        value = msgspec.convert(value, declared.type, strict=False)
    except msgspec.ValidationError:
        words = words_of(declared.type)
        hint = suggest(str(value), words)
        raise UserError(f"expected {describe(declared.type)}, not {_brief(value)}.{hint}") from None
    for item in _items(value):
        _check(item, declared.metadata["bounds"], key)
    return value


def _plain(value: Any, key: str) -> Any:
    """Free-form values, as they will read back from a checkpoint's JSON."""
    if isinstance(value, dict):
        return {str(name): _plain(item, key) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, key) for item in value]
    if not isinstance(value, bool | int | float | str | None):
        raise UserError(f"expected numbers, text, lists and mappings, not {_brief(value)}.")
    _check(value, {}, key)
    return value


def _check(value: Any, bounds: dict[str, float], key: str) -> None:
    if value == "":
        raise UserError("is empty. Give a value, or leave the key out.")
    if isinstance(value, float) and not math.isfinite(value):
        raise UserError(f"must be a finite number, not {value}.")
    if isinstance(value, str) and "\0" in value:
        raise UserError("holds a NUL character. Remove it.")
    if type(value) in LARGEST and key not in UNBOUNDED:
        bounds = {"le": LARGEST[type(value)]} | bounds if "lt" not in bounds else bounds
    for relation, bound in bounds.items():
        if value is not None and not getattr(operator, relation)(value, bound):
            raise UserError(f"must be {BOUNDS[relation]} {_number(bound)}, not {_number(value)}.")


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _number(value: float) -> str:
    return f"{value:.6g}" if 1e9 <= abs(value) < 1e308 and float(f"{value:.6g}") == float(value) else _brief(value)


def _brief(value: Any) -> str:
    """Scrubbed before it is cut, since half of a URL could not be told from other text."""
    text = scrub(repr(value))
    return text if len(text) <= 100 else f"{text[:100]}..."


def _leaves(key: str, value: Any) -> list[str]:
    if isinstance(value, dict) and value:
        return [leaf for name, inner in value.items() for leaf in _leaves(f"{key}.{name}", inner)]
    return [key]


def _unknown(key: str, prefix: str, siblings: list[str]) -> str:
    """Suggest the same name in another section, else a near name in this one, else a near key anywhere."""
    name = key.removeprefix(prefix)
    same_name = [known for known in SETTINGS if known.endswith("." + key.rpartition(".")[2])]
    hint = (
        HABITS.get(key.rpartition(".")[2], "")
        or (f" Did you mean {same_name[0]}?" if len(same_name) == 1 else "")
        or (suggest(name, siblings, prefix) if "." not in name else "")
        or suggest(key, SETTINGS)
        or " `llmtrain train --cfg job` lists them all."
    )
    return f"{key}: no such setting.{hint}"
