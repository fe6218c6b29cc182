"""Convert a tree of plain values to a typed `Config`, and report every problem at once.

msgspec checks each value's type. It stops at the first error, so this module calls it one setting at a time.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import Field, asdict, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import msgspec

from llmtrain.config.fields import walk
from llmtrain.config.plugins import selecting_override
from llmtrain.config.schema import Config
from llmtrain.errors import UserError, suggest
from llmtrain.storage.redaction import scrub

SETTINGS = {key: declared for key, declared, _ in walk(Config())}
BOUND_NAMES = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
DEFAULT_MAXIMUM = {int: 10**18, float: 1e30}  # These fit in int64 and fp32, with room for arithmetic.
UNBOUNDED = ("run.seed",)  # The seed is only hashed.
# Hints for keys that users know from other trainers.
OTHER_TRAINERS_KEYS = {
    "batch_size": " Did you mean train.batch_tokens (tokens per step) or train.micro_batch_size (sequences)?",
    "cp": " Did you mean parallel.context?",
    "dp": " Did you mean parallel.replicate? The remaining ranks shard the model.",
    "tp": " Did you mean parallel.tensor?",
    "gpus": " Did you mean slurm.gpus_per_node, or plan.gpus for a plan?",
    "learning_rate": " Did you mean optim.lr?",
    "resume": " To resume, run the same command again.",
    "split": " It belongs to a named source: data.train='{web: {path: ..., split: ...}}'.",
}
TYPE_NAMES = {
    int: "a whole number (such as 300 or 2e9)",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list",
    dict: "a mapping",
    NoneType: "null",
}


def to_config(tree: dict[str, Any], earlier_problems: Sequence[str] = ()) -> Config:
    problems = list(earlier_problems)
    config: Config = _build_section(Config, tree, "", problems)
    raise_problems(problems)
    return config


def validated(config: Config) -> Config:
    """Validate a config that was built or changed in code."""
    return to_config(asdict(config))


def raise_problems(problems: Sequence[str]) -> None:
    """Raise one error that lists all the problems, if there are any."""
    if len(problems) == 1:
        raise UserError(problems[0])
    if problems:
        raise UserError("\n  - ".join([f"{len(problems)} problems with the settings:", *problems]))


def enclosing_setting(key: str) -> str:
    """Return the mapping setting that contains `key`, such as `train.losses` for `train.losses.z`, or else `key`."""
    return next((setting for setting in SETTINGS if key.startswith(f"{setting}.")), key)


def union_members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def literal_values(annotation: Any) -> list[str]:
    literals = (member for member in union_members(annotation) if get_origin(member) is Literal)
    return [value for literal in literals for value in get_args(literal)]


def _build_section(schema: Any, tree: Any, prefix: str, problems: list[str]) -> Any:
    """Build one dataclass. An invalid value is left at its default, so that the later checks can still run."""
    if not isinstance(tree, dict | None):
        example = prefix + fields(schema)[0].name
        problems.append(f"{prefix[:-1]}: is a group of settings, such as {example}, so it cannot be {_brief(tree)}.")
        tree = None
    declared = {field.name: field for field in fields(schema)}
    values = {}
    for name, value in (tree or {}).items():
        key = f"{prefix}{name}"
        if key in ("model.mixer", "model.mixers"):  # The registry's name for this kind of layer is not a setting.
            mixers = ",".join(map(str, _items(value))) if value and isinstance(value, str | list) else "NAME"
            problems.append(f"{key}: no such setting. Did you mean {selecting_override('mixer', mixers)}?")
        elif name not in declared:
            problems += [_unknown_key(leaf, prefix, list(declared)) for leaf in leaf_keys(key, value)]
        elif is_dataclass(declared[name].type):
            values[name] = _build_section(declared[name].type, value, f"{key}.", problems)
        elif value is not None or not declared[name].metadata["derived"]:
            try:
                values[name] = _build_setting(declared[name], value, key, problems)
            except UserError as error:
                problems.append(str(error))
    section = schema(**values)
    if hasattr(section, "problems"):
        problems += section.problems()
    return section


def _build_setting(declared: Field[Any], value: Any, key: str, problems: list[str]) -> Any:
    bounds = declared.metadata["bounds"]
    mapping_type = next((member for member in union_members(declared.type) if get_origin(member) is dict), None)
    if not (mapping_type and isinstance(value, dict)):
        return _convert(value, declared.type, bounds, key)

    entry_type, entries = get_args(mapping_type)[1], {}
    for name, entry in value.items():
        try:
            if is_dataclass(entry_type):  # A data source, which may be given as just its path.
                source = {"path": entry} if isinstance(entry, str | list) else entry
                entries[str(name)] = _build_section(entry_type, source, f"{key}.{name}.", problems)
            elif entry_type is Any:
                entries[str(name)] = _as_json_value(entry, f"{key}.{name}")
            elif entry is not None:  # null removes an entry.
                entries[str(name)] = _convert(entry, entry_type, bounds, f"{key}.{name}")
        except UserError as error:
            problems.append(str(error))
    return entries if is_dataclass(entry_type) else entries or None


def _convert(value: Any, annotation: Any, bounds: dict[str, float], key: str) -> Any:
    """Correct YAML's implicit typing, and then check the type and the range."""
    types, choices = union_members(annotation), literal_values(annotation)
    if key == "slurm.time" and type(value) is int and value >= 60:
        raise UserError(
            f"{key}: YAML reads a time with colons as a number, here {value}. Put it in quotes, as in '12:00:00'."
        )
    if str in types and type(value) is int:
        value = str(value)
    if list[str] in types and (isinstance(value, list) or (str not in types and isinstance(value, str))):
        value = [str(item) if type(item) is int else item for item in _items(value)]
    if int in types and isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) and "yes" in choices:
        value = "yes" if value else "no"
    try:
        value = msgspec.convert(value, annotation, strict=False)
    except msgspec.ValidationError:
        expected = " or ".join(
            TYPE_NAMES.get(get_origin(each) or each) or ", ".join(map(str, get_args(each))) for each in types
        )
        raise UserError(
            f"{key}: expected {expected}, not {_brief(value)}.{suggest(str(value), map(str, choices))}"
        ) from None
    for item in _items(value):
        _check_range(item, bounds, key)
    return value


def _as_json_value(value: Any, key: str) -> Any:
    """Return a free-form value as it will be read back from a checkpoint's JSON."""
    if isinstance(value, dict):
        return {str(name): _as_json_value(item, key) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json_value(item, key) for item in value]
    if not isinstance(value, bool | int | float | str | None):
        raise UserError(f"{key}: expected numbers, text, lists and mappings, not {_brief(value)}.")
    _check_range(value, {}, key)
    return value


def _check_range(value: Any, bounds: dict[str, float], key: str) -> None:
    if value == "":
        raise UserError(f"{key}: is empty. Give a value, or leave the key out.")
    if isinstance(value, float) and not math.isfinite(value):
        raise UserError(f"{key}: must be a finite number, not {value}.")
    if isinstance(value, str) and "\0" in value:
        raise UserError(f"{key}: contains a NUL character. Remove it.")
    if type(value) in DEFAULT_MAXIMUM and key not in UNBOUNDED and "lt" not in bounds:
        bounds = {"le": DEFAULT_MAXIMUM[type(value)]} | bounds
    for relation, bound in bounds.items():
        if value is not None and not getattr(operator, relation)(value, bound):
            raise UserError(f"{key}: must be {BOUND_NAMES[relation]} {_number(bound)}, not {_number(value)}.")


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _number(value: float) -> str:
    """Write a large number with an exponent, if that loses no digit."""
    return f"{value:.6g}" if 1e9 <= abs(value) < 1e308 and float(f"{value:.6g}") == float(value) else _brief(value)


def _brief(value: Any) -> str:
    text = scrub(repr(value))  # Redact first, because a truncated URL might not be recognised.
    return text if len(text) <= 100 else f"{text[:100]}..."


def leaf_keys(key: str, value: Any) -> list[str]:
    """The dotted key of each value nested under `key`."""
    if isinstance(value, dict) and value:
        return [leaf for name, inner in value.items() for leaf in leaf_keys(f"{key}.{name}", inner)]
    return [key]


def _unknown_key(key: str, prefix: str, siblings: list[str]) -> str:
    """Describe an unknown key. The hint prefers the same name in another section to a similar name in this one."""
    name, last_part = key.removeprefix(prefix), key.rpartition(".")[2]
    same_name = [known for known in SETTINGS if known.endswith(f".{last_part}")]
    hint = (
        OTHER_TRAINERS_KEYS.get(last_part)
        or (f" Did you mean {same_name[0]}?" if len(same_name) == 1 else "")
        or (suggest(name, siblings, prefix) if "." not in name else "")
        or suggest(key, SETTINGS)
        or " `llmtrain train --cfg job` lists all the settings."
    )
    return f"{key}: no such setting.{hint}"
