"""What a resumed run does with settings that differ from the ones it was saved with."""

from dataclasses import asdict, replace
from functools import reduce
from operator import getitem
from typing import Any, cast

import msgspec

from llmtrain.config.fields import CHANGEABLE, FIXED, OPERATIONAL, walk
from llmtrain.config.schema import LENGTH_KEYS, Config
from llmtrain.config.secrets import redacted
from llmtrain.config.validate import to_config

# Files may move, so the data path compares these by content.
CHECKED_BY_CONTENT = ("data.train", "data.val", "tokenizer.path")


def to_saved(config: Config) -> dict[str, Any]:
    """What a checkpoint keeps, by dotted key. Operational settings are left out, so they stay free to be renamed."""
    kept = {key: value for key, declared, value in walk(config) if declared.metadata["kind"] is not OPERATIONAL}
    return cast(dict[str, Any], redacted(msgspec.to_builtins(kept)))


def reconcile(asked: Config, saved: dict[str, Any]) -> tuple[Config, list[str]]:
    """Return the settings to go on with, and the changes to report. What was left open keeps its saved value."""
    if all(getattr(asked.train, key) is None for key in LENGTH_KEYS):
        asked = replace(asked, train=replace(asked.train, **{key: saved[f"train.{key}"] for key in LENGTH_KEYS}))
    tree, changes, problems = asdict(asked), [], []
    for key, declared, new in walk(asked):
        old = saved.get(key, declared.default)  # So a new setting's default must be what runs did without it.
        if new == old or key in CHECKED_BY_CONTENT:
            continue
        if new is None and declared.metadata["derived"]:
            *sections, name = key.split(".")
            reduce(getitem, sections, tree)[name] = old
        elif declared.metadata["kind"] is FIXED:
            problems.append(f"{key}: this run began with {_shown(old)}. For {_shown(new)}, use another run.dir.")
        elif declared.metadata["kind"] is CHANGEABLE:
            changes.append(f"{key}: {_shown(old)} -> {_shown(new)}")
    return to_config(tree, problems), changes


def _shown(value: Any) -> str:
    return msgspec.json.encode(value).decode()
