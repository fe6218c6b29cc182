"""Read the user's YAML file, and the files that its `defaults` list includes.

This module loads the included files instead of Hydra, for two reasons. Each file can then choose a preset, use dotted
keys and replace the run's length. And no file can set `hydra.searchpath`, which would import a module.
"""

from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from llmtrain.config.schema import LENGTH_KEYS
from llmtrain.errors import UserError

PRESET_GROUPS = ("model", "optim", "experiment")
MAX_DEPTH = 20
MAX_VALUES = 200_000
MAX_BYTES = 16 << 20


@dataclass
class UserFile:
    settings: dict[str, Any] = field(default_factory=dict)
    presets: dict[str, Any] = field(default_factory=dict)  # The name chosen for each group.
    other_defaults: list[Any] = field(default_factory=list)  # The user's own config groups, which Hydra loads.


def find_yaml(path: Path) -> Path | None:
    return next((file for file in (path, Path(f"{path}.yaml"), Path(f"{path}.yml")) if file.is_file()), None)


def read_user_file(path: Path, included_by: tuple[Path, ...] = ()) -> UserFile:
    if path.resolve() in included_by:
        raise UserError(f"{path}: its defaults lead back to itself.")
    tree, result = _load(path), UserFile()
    defaults = tree.pop("defaults", None) or []
    defaults = defaults if isinstance(defaults, list) else [defaults]
    for entry in defaults if "_self_" in defaults else [*defaults, "_self_"]:
        key, name = next(iter(entry.items()), ("", None)) if isinstance(entry, dict) else ("", None)
        if not isinstance(key, str):
            raise UserError(f"{path}: {key!r} in its defaults is not the name of a group, such as `model`.")
        if entry == "_self_":
            result.presets |= {group: tree.pop(group) for group in PRESET_GROUPS if isinstance(tree.get(group), str)}
            result.settings = _override(result.settings, tree)
        elif (group := key.removeprefix("override ").lstrip("/")) in PRESET_GROUPS:
            result.presets[group] = name
        elif isinstance(entry, str) and "/" not in entry and (file := find_yaml(path.parent / entry)):
            included = read_user_file(file, (*included_by, path.resolve()))
            result.settings = _override(result.settings, included.settings)
            result.presets |= included.presets
            result.other_defaults += included.other_defaults
        else:
            result.other_defaults.append(entry)
    return result


def check_yaml_size(text: str) -> None:
    """Raise a ValueError if the YAML is too deep or too large once its aliases are expanded."""
    too_large = ValueError(f"it is nested more than {MAX_DEPTH} deep, or has more than {MAX_VALUES:,} values")
    if any(islice(yaml.parse(text), 2 * MAX_VALUES, None)):  # Stops early on a large data file.
        raise too_large
    level, count = [yaml.compose(text)], 0  # An alias is a shared node, so composing expands nothing.
    for _ in range(MAX_DEPTH + 1):
        level = list(islice((child for node in level for child in _children(node)), MAX_VALUES + 1 - count))
        count += len(level)
    if level or count > MAX_VALUES:
        raise too_large


def _children(node: yaml.Node | None) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _load(path: Path) -> dict[str, Any]:
    """Load one file, and expand dotted keys such as `data.train: x`."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path}: is over {MAX_BYTES >> 20} MiB, too large for settings. Give data as data.train.")
        check_yaml_size(path.read_text(encoding="utf-8"))
        tree = OmegaConf.to_container(OmegaConf.load(path))
    except (OSError, ValueError, RecursionError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"{path}: cannot be read as YAML in UTF-8: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path}: expected a mapping of settings, such as `train: {{steps: 100}}`.")
    nested: dict[str, Any] = {}
    for key, value in cast(dict[Any, Any], tree).items():
        if len(names := str(key).split(".")) > MAX_DEPTH:
            raise UserError(f"{path}: the key {str(key)[:60]}... is nested more than {MAX_DEPTH} deep.")
        for name in reversed(names):
            value = {name: value}
        nested = _deep_merge(nested, value)
    if "hydra" in nested:
        raise UserError(f"{path}: Hydra's own settings are not available. For the output folder, set run.dir.")
    return nested


def _override(base: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Merge `new` into `base`. Setting the run's length in one unit clears the other units."""
    if isinstance(new.get("train"), dict) and new["train"].keys() & LENGTH_KEYS:
        base = _deep_merge(base, {"train": dict.fromkeys(LENGTH_KEYS)})
    return _deep_merge(base, new)


def _deep_merge(base: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    sections = (key for key in new if isinstance(base.get(key), dict) and isinstance(new[key], dict))
    return base | new | {key: _deep_merge(base[key], new[key]) for key in sections}
