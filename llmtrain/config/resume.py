"""What a resumed run does with settings that differ from the ones it was saved with."""

from dataclasses import asdict, replace
from functools import reduce
from operator import getitem

from llmtrain.config.fields import CHANGEABLE, FIXED, walk
from llmtrain.config.schema import LENGTH_KEYS, Config
from llmtrain.config.validate import to_config

# Files may move, so the data path compares these by content.
CHECKED_BY_CONTENT = ("data.train", "data.val", "tokenizer.path")


def reconcile(asked: Config, saved: Config) -> tuple[Config, list[str]]:
    """Return the settings to go on with, and the changes to report. What was left open keeps its saved value."""
    if all(getattr(asked.train, key) is None for key in LENGTH_KEYS):
        asked = replace(asked, train=replace(asked.train, **{key: getattr(saved.train, key) for key in LENGTH_KEYS}))
    tree, changes, problems = asdict(asked), [], []
    for (key, declared, new), (_, _, old) in zip(walk(asked), walk(saved), strict=True):
        if new == old or key in CHECKED_BY_CONTENT:
            continue
        if new is None and declared.metadata["derived"]:
            *sections, name = key.split(".")
            reduce(getitem, sections, tree)[name] = old
        elif declared.metadata["kind"] is FIXED:
            problems.append(f"{key}: this run began with {old} and cannot go on with {new}. Use another run.dir.")
        elif declared.metadata["kind"] is CHANGEABLE:
            changes.append(f"{key}: {old} -> {new}")
    return to_config(tree, problems), changes
