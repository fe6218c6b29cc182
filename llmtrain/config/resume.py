"""Compare the settings that a command asks for with the ones saved in a checkpoint, and decide which apply."""

import shlex
from collections.abc import Container, Mapping, Sequence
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

Settings = dict[str, Any]  # Values by dotted key.

PLUGIN_PREFIX = "run.plugins."  # A checkpoint stores each plug-in's hash under this prefix and the plug-in's name.
LENGTH_SETTINGS = tuple(f"train.{key}" for key in LENGTH_KEYS)
# Files may move, so the data code compares these by content instead of by path.
CHECKED_BY_CONTENT = ("data.train", "data.val", "tokenizer.path")
BRANCH_MAY_CHANGE = ("data.", "model.rope.", "model.window", "model.full_every", "model.max_context")
# The operational settings that a run remembers until a command gives new values.
REMEMBERED = (
    *("checkpoint.every", "checkpoint.minutes", "checkpoint.keep", "checkpoint.milestone_every", "data.skip_bad_rows"),
    *(key for key in SETTINGS if key.startswith(("run.callbacks", "eval.", "log.", "wandb."))),
)


def to_saved(config: Config) -> Settings:
    """The settings that a checkpoint stores. Operational ones are left out, so a later version can rename them."""
    saved = {key: value for key, declared, value in walk(config) if declared.metadata["kind"] is not OPERATIONAL}
    saved |= {f"{PLUGIN_PREFIX}{name}": digest for name, digest in plugin_digests(config).items()}
    return cast(Settings, redacted(msgspec.to_builtins(saved)))


def reconcile(asked: Config, saved: Settings, *, branching: bool = False) -> Config:
    """Return the settings to resume with. An omitted setting keeps its saved value, and a fixed one cannot change."""
    given, problems = asked.given_keys(), []
    if branching:
        saved = saved | {"train.init_from": None, "train.branch_from": asked.train.branch_from}
    if all(getattr(asked.train, key) is None for key in LENGTH_KEYS) or given.isdisjoint(LENGTH_SETTINGS):
        asked = replace(asked, train=replace(asked.train, **{key: saved[f"train.{key}"] for key in LENGTH_KEYS}))
    restored: Settings = {}
    if not branching and "data.train" not in given:
        asked_weights = _mixture_weights(to_saved(asked))
        restored = {key: old for key, old in _mixture_weights(saved).items() if key in asked_weights}
    not_inherited = {f"model.{key}" for key in asked.model.not_inherited or ()}
    for key, declared, new in walk(asked):
        # A checkpoint may be older than a setting, so a new setting's default must preserve the old behaviour.
        old = saved.get(key, declared.default)
        if key in CHECKED_BY_CONTENT or _same(old, new):
            continue
        fixed = declared.metadata["kind"] is FIXED
        # A branch's command never has to repeat its parent's model settings, even when it resumes.
        inherited = asked.train.branch_from and fixed and not key.startswith("data.") and key not in not_inherited
        omitted = declared.metadata["kind"] is CHANGEABLE and key in saved and key not in (*given, *LENGTH_SETTINGS)
        if (omitted and not branching) or (new == declared.default and (declared.metadata["derived"] or inherited)):
            restored[key] = old
        elif fixed and not branching:
            fix = f"For {as_json(new)}, use" if key in given else "Give that value too, or use"
            problems.append(f"{key}: this run began with {as_json(old)}. {fix} another run.dir.")
        elif fixed and not key.startswith(BRANCH_MAY_CHANGE):
            problems.append(f"{key}: a branch keeps its parent's {as_json(old)}. Leave the key out.")
    return _with_values(asked, restored, problems + ([] if branching else missing_plugins(asked, saved)))


def missing_plugins(asked: Config, saved: Settings) -> list[str]:
    """Return a problem if the run was trained with a plug-in that the command does not name."""
    recorded = [key.removeprefix(PLUGIN_PREFIX) for key in saved if key.startswith(PLUGIN_PREFIX)]
    if not (missing := [name for name in recorded if name not in plugin_digests(asked)]):
        return []
    override = shlex.quote(f"run.plugins=[{','.join(recorded)}]")
    return [
        f"run.plugins: this run was trained with {', '.join(missing)}, and llmtrain runs only code that you name. "
        f"If you trust it, add {override}, with each file's path."
    ]


def changes_between(old: Settings, new: Settings, *, branching: bool = False) -> list[SettingChange]:
    """List the differences that a resume (or a branch) allows. A setting that `old` lacks counts as unchanged."""

    def may_change(key: str) -> bool:
        if key.startswith(PLUGIN_PREFIX) or (key in SETTINGS and SETTINGS[key].metadata["kind"] is CHANGEABLE):
            return True
        return branching and key.startswith(BRANCH_MAY_CHANGE) and key not in CHECKED_BY_CONTENT

    before = {key: old[key] for key in old if may_change(key)} | _mixture_weights(old)
    after = {key: new[key] for key in new if may_change(key)} | _mixture_weights(new)
    if old:  # An added plug-in is a change.
        before = dict.fromkeys(key for key in after if key.startswith(PLUGIN_PREFIX)) | before
    changed = (key for key in after if key in before and not _same(before[key], after[key]))
    return [SettingChange(key, before[key], after[key]) for key in changed]


def with_saved_values(config: Config, saved: Settings) -> Config:
    """Return `config` with the changeable settings of a checkpoint."""
    changes = changes_between(saved, to_saved(config))
    old_values = {change.key: change.old for change in changes if not change.key.startswith(PLUGIN_PREFIX)}
    return _with_values(config, old_values) if old_values else config


def with_remembered_settings(asked: Config, stored: Mapping[str, Any], given: Container[str]) -> Config:
    """Return `asked` with the settings that the run remembers in `stored`, except for the `given` keys."""
    keys = (key.split(".") for key in REMEMBERED if key not in given)
    values = {f"{section}.{name}": stored[section][name] for section, name in keys if name in stored.get(section, {})}
    return replace(_with_values(asked, values), given=asked.given_keys())


def with_resumed_values(asked: Config, resumed: Config) -> Config:
    """Fill in the settings that `asked` omits from the resumed run. In a YAML file, a default would count as given."""
    given = asked.given_keys()
    omitted = {
        key: value
        for key, declared, value in walk(resumed)
        if key in REMEMBERED or (declared.metadata["kind"] is CHANGEABLE and not declared.metadata["derived"])
        if key not in given and key not in LENGTH_SETTINGS
    }
    return _with_values(asked, omitted)


def _same(old: Any, new: Any) -> bool:
    return bool(new == old or redacted(new) == redacted(old))


def _mixture_weights(settings: Settings) -> Settings:
    sources = settings.get("data.train")
    named = sources if isinstance(sources, dict) else {}
    return {f"data.train.{name}.weight": source["weight"] for name, source in named.items()}


def _with_values(config: Config, values: Settings, problems: Sequence[str] = ()) -> Config:
    tree = asdict(config)
    for key, value in values.items():
        *sections, name = key.split(".")
        if key not in SETTINGS:  # A mixture weight. The source's name may contain dots.
            sections = [*sections[:2], ".".join(sections[2:])]
        reduce(getitem, sections, tree)[name] = value
    return to_config(tree, problems)
