"""What a resumed run does with settings that differ from the ones it was saved with."""

import shlex
from collections.abc import Container, Mapping
from dataclasses import asdict, replace
from functools import reduce
from operator import getitem
from typing import Any, cast

import msgspec

from llmtrain.config.changes import SettingChange, as_json
from llmtrain.config.fields import CHANGEABLE, FIXED, OPERATIONAL, walk
from llmtrain.config.plugins import plugin_digests
from llmtrain.config.schema import LENGTH_KEYS, Config
from llmtrain.config.validate import SETTINGS, to_config
from llmtrain.storage.redaction import redacted

Settings = dict[str, Any]  # By dotted key.

PLUGIN = "run.plugins."  # A checkpoint has each one's digest under this and its name.
LENGTH = tuple(f"train.{key}" for key in LENGTH_KEYS)
# Files may move, so the data path compares these by content.
CHECKED_BY_CONTENT = ("data.train", "data.val", "tokenizer.path")
FREE_IN_A_BRANCH = ("data.", "model.rope.", "model.window", "model.full_every", "model.max_context")
# A run keeps these until a command gives new ones.
KEPT = (
    *("checkpoint.every", "checkpoint.minutes", "checkpoint.keep", "checkpoint.milestone_every", "data.skip_bad_rows"),
    *(key for key in SETTINGS if key.startswith(("run.callbacks", "eval.", "log.", "wandb."))),
)


def to_saved(config: Config) -> Settings:
    """What a checkpoint keeps. Operational settings are left out, so they stay free to be renamed."""
    kept = {key: value for key, declared, value in walk(config) if declared.metadata["kind"] is not OPERATIONAL}
    kept |= {f"{PLUGIN}{name}": digest for name, digest in plugin_digests(config).items()}
    return cast(Settings, redacted(msgspec.to_builtins(kept)))


def reconcile(asked: Config, saved: Settings, *, branching: bool = False) -> Config:
    """The settings to resume with. What the command leaves out keeps its saved value, and fixed ones cannot change."""
    given = asked.given_keys()
    if branching:
        saved = saved | {"train.init_from": None, "train.branch_from": asked.train.branch_from}
    if all(getattr(asked.train, key) is None for key in LENGTH_KEYS) or given.isdisjoint(LENGTH):
        asked = replace(asked, train=replace(asked.train, **{key: saved[f"train.{key}"] for key in LENGTH_KEYS}))
    weights = () if branching or "data.train" in given else _weights(to_saved(asked))
    restored, problems = {key: old for key, old in _weights(saved).items() if key in weights}, []
    typed = {f"model.{key}" for key in asked.model.not_inherited or ()}  # Even if as their defaults.
    for key, declared, new in walk(asked):
        old = saved.get(key, declared.default)  # So a new setting's default must be what runs did without it.
        if key in CHECKED_BY_CONTENT or _same(old, new):
            continue
        fixed = declared.metadata["kind"] is FIXED
        # A branch's command need not spell out its parent's model, at its first start or at a later one.
        inherited = asked.train.branch_from and fixed and not key.startswith("data.") and key not in typed
        left_out = declared.metadata["kind"] is CHANGEABLE and key in saved and key not in (*given, *LENGTH)
        if (left_out and not branching) or (new == declared.default and (declared.metadata["derived"] or inherited)):
            restored[key] = old
        elif fixed and not branching and key not in given:
            problems.append(f"{key}: this run began with {as_json(old)}. Give that too, or use another run.dir.")
        elif fixed and not branching:
            problems.append(f"{key}: this run began with {as_json(old)}. For {as_json(new)}, use another run.dir.")
        elif fixed and not key.startswith(FREE_IN_A_BRANCH):
            problems.append(f"{key}: a branch keeps its parent's {as_json(old)}. Leave the key out.")
    return to_config(_tree_with(asked, restored), problems + ([] if branching else missing_plugins(asked, saved)))


def missing_plugins(asked: Config, saved: Settings) -> list[str]:
    """The problem, if the run was trained with a plug-in that the command does not name."""
    recorded = [key.removeprefix(PLUGIN) for key in saved if key.startswith(PLUGIN)]
    if not (missing := [name for name in recorded if name not in plugin_digests(asked)]):
        return []
    override = shlex.quote(f"run.plugins=[{','.join(recorded)}]")
    return [
        f"run.plugins: this run was trained with {', '.join(missing)}, and llmtrain runs only code that you name. "
        f"If you trust it, add {override}, with each file's path."
    ]


def changes_between(old: Settings, new: Settings, *, branching: bool = False) -> list[SettingChange]:
    """Of the settings that a resume, or else a branch, may change. One that `old` does not record has not changed."""

    def may_change(key: str) -> bool:
        free = branching and key.startswith(FREE_IN_A_BRANCH) and key not in CHECKED_BY_CONTENT
        return free or key.startswith(PLUGIN) or (key in SETTINGS and SETTINGS[key].metadata["kind"] is CHANGEABLE)

    before, after = ({key: each[key] for key in filter(may_change, each)} | _weights(each) for each in (old, new))
    before = dict.fromkeys(key for key in after if key.startswith(PLUGIN) and old) | before  # A plug-in may be added.
    differing = (key for key in after if key in before and not _same(before[key], after[key]))
    return [SettingChange(key, before[key], after[key]) for key in differing]


def as_trained(config: Config, saved: Settings) -> Config:
    """`config` with the changeable settings of a checkpoint."""
    changes = [change for change in changes_between(saved, to_saved(config)) if not change.key.startswith(PLUGIN)]
    return to_config(_tree_with(config, {change.key: change.old for change in changes})) if changes else config


def with_kept(asked: Config, stored: Mapping[str, Any], given: Container[str]) -> Config:
    """`asked` with the run's own settings for saving, evaluation and logging, apart from the `given` keys."""
    keys = (key.partition(".") for key in KEPT if key not in given)
    kept = {f"{section}.{name}": stored[section][name] for section, _, name in keys if name in stored.get(section, {})}
    return replace(to_config(_tree_with(asked, kept)), given=asked.given_keys())


def spelled_out(asked: Config, resumed: Config) -> Config:
    """`asked` with the values that it leaves to the run, for a file that has to state every setting."""
    given = asked.given_keys()
    left = {
        key: value
        for key, declared, value in walk(resumed)
        if key in KEPT or (declared.metadata["kind"] is CHANGEABLE and not declared.metadata["derived"])
        if key not in given and key not in LENGTH
    }
    return to_config(_tree_with(asked, left))


def _same(old: Any, new: Any) -> bool:
    return bool(new == old or redacted(new) == redacted(old))


def _weights(settings: Settings) -> Settings:
    sources = settings.get("data.train")
    named = sources if isinstance(sources, dict) else {}
    return {f"data.train.{name}.weight": source["weight"] for name, source in named.items()}


def _tree_with(config: Config, values: Settings) -> dict[str, Any]:
    tree = asdict(config)
    for key, value in values.items():
        *sections, name = key.split(".")
        if key not in SETTINGS:  # A source's weight. Its name may have dots.
            sections = [*sections[:2], ".".join(sections[2:])]
        reduce(getitem, sections, tree)[name] = value
    return tree
