"""The user's own YAML file, with the files that it builds on."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from llmtrain.config.schema import LENGTH_KEYS
from llmtrain.errors import UserError

GROUPS = ("model", "optim", "experiment")
MAX_DEPTH = 20
MAX_VALUES = 200_000
MAX_BYTES = 16 << 20


@dataclass
class OwnFile:
    settings: dict[str, Any] = field(default_factory=dict)
    presets: dict[str, Any] = field(default_factory=dict)  # By group.
    other_defaults: list[Any] = field(default_factory=list)  # The user's own groups, left to Hydra.


def find_yaml(path: Path) -> Path | None:
    return next((each for each in (path, Path(f"{path}.yaml"), Path(f"{path}.yml")) if each.is_file()), None)


def read_own_file(path: Path, included_by: tuple[Path, ...] = ()) -> OwnFile:
    """Presets may be chosen in any of the files, with `override` or without, which Hydra alone would refuse."""
    if path.resolve() in included_by:
        raise UserError(f"{path}: its defaults lead back to itself.")
    tree, own = _load(path), OwnFile()
    defaults = tree.pop("defaults", None) or []
    defaults = defaults if isinstance(defaults, list) else [defaults]
    for entry in defaults if "_self_" in defaults else [*defaults, "_self_"]:
        key, name = next(iter(entry.items()), ("", None)) if isinstance(entry, dict) else ("", None)
        if entry == "_self_":
            own.presets |= {group: tree.pop(group) for group in GROUPS if isinstance(tree.get(group), str)}
            own.settings = _over(own.settings, tree)
        elif (group := key.removeprefix("override ").lstrip("/")) in GROUPS:
            own.presets[group] = name
        elif isinstance(entry, str) and "/" not in entry and (file := find_yaml(path.parent / entry)):
            base = read_own_file(file, (*included_by, path.resolve()))
            own.settings = _over(own.settings, base.settings)
            own.presets |= base.presets
            own.other_defaults += base.other_defaults
        else:
            own.other_defaults.append(entry)
    return own


def check_yaml_size(text: str) -> None:
    """Raise a ValueError before loading would exhaust the stack, or aliases would expand to billions of values."""
    count = 0
    anchors: dict[str | None, tuple[int, int]] = {}  # The values and the depth that each stands for.
    opened: list[tuple[str | None, int]] = []  # Each open list or mapping: its anchor, and the count before it.
    deepest = [0]  # Within each of them.
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            deepest.append(len(opened))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), depth = opened.pop(), deepest.pop()
            anchors[anchor], deepest[-1] = (count - before, depth - len(opened)), max(deepest[-1], depth)
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _ in opened):
                raise ValueError(f"*{event.anchor} contains itself")
            values, depth = anchors.get(event.anchor, (1, 0))
            count, deepest[-1] = count + values, max(deepest[-1], len(opened) + depth)
        else:
            count += 1
        if deepest[-1] > MAX_DEPTH or count > MAX_VALUES:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep, or has more than {MAX_VALUES:,} values")


def _load(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path}: is over {MAX_BYTES >> 20} MiB, too large for settings. Give data as data.train.")
        check_yaml_size(path.read_text(encoding="utf-8"))
        tree = OmegaConf.to_container(OmegaConf.load(path))
    except (OSError, ValueError, RecursionError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"{path}: cannot be read as YAML in UTF-8: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path}: expected a mapping of settings, such as `train: {{steps: 100}}`.")
    if "hydra" in tree:
        raise UserError(f"{path}: Hydra's own settings are not available. For the output folder, set run.dir.")
    nested: dict[str, Any] = {}
    for key, value in cast(dict[Any, Any], tree).items():
        if str(key).count(".") > MAX_DEPTH:
            raise UserError(f"{path}: the key {str(key)[:60]}... is nested more than {MAX_DEPTH} deep. No setting is.")
        for name in reversed(str(key).split(".")):  # `data.train: x`, as the reference spells it.
            value = {name: value}
        nested = _merged(nested, value)
    return nested


def _over(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """A length also replaces one in another unit."""
    if isinstance(above.get("train"), dict) and above["train"].keys() & LENGTH_KEYS:
        below = _merged(below, {"train": dict.fromkeys(LENGTH_KEYS)})
    return _merged(below, above)


def _merged(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    both = {key for key in below.keys() & above.keys() if isinstance(below[key], dict) and isinstance(above[key], dict)}
    return below | above | {key: _merged(below[key], above[key]) for key in both}
