"""Compare the settings that a command asks for with the ones saved in a checkpoint, and decide which apply."""

import shlex
from collections.abc import Container, Mapping, Sequence
from dataclasses import asdict, replace
from functools import reduce
from operator import getitem
from typing import Any, cast

import msgspec

from llmtrain.config.changes import SettingChange, as_json
from llmtrain.config.fields import CHANGEABLE, FIXED, OPERATIONAL, former_value, walk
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
# The operational settings that carry over to a resume, unless its command gives new values.
REMEMBERED = (
    *("checkpoint.every", "checkpoint.minutes", "checkpoint.keep", "checkpoint.milestone_every", "data.skip_bad_rows"),
    *(key for key in SETTINGS if key.startswith(("run.callbacks", "eval.", "log.", "wandb."))),
)


def to_saved(config: Config) -> Settings:
    """The settings that a checkpoint stores. Operational settings are omitted, so they can be renamed later."""
    saved = {key: value for key, declared, value in walk(config) if declared.metadata["kind"] is not OPERATIONAL}
    saved |= {f"{PLUGIN_PREFIX}{name}": digest for name, digest in plugin_digests(config).items()}
    return cast(Settings, redacted(msgspec.to_builtins(saved)))


def reconcile(user_config: Config, saved: Settings, *, branching: bool = False) -> Config:
    """Return the settings to resume with. An omitted setting keeps its saved value, and a fixed one cannot change."""
    given, problems = user_config.given_keys(), []
    if branching:
        saved = saved | {"train.init_from": None, "train.branch_from": user_config.train.branch_from}
    if all(getattr(user_config.train, key) is None for key in LENGTH_KEYS) or given.isdisjoint(LENGTH_SETTINGS):
        user_config = replace(
            user_config, train=replace(user_config.train, **{key: saved[f"train.{key}"] for key in LENGTH_KEYS})
        )
    restored: Settings = {}
    if not branching and "data.train" not in given:
        user_weights = _mixture_weights(to_saved(user_config))
        restored = {key: old for key, old in _mixture_weights(saved).items() if key in user_weights}
    not_inherited = {f"model.{key}" for key in user_config.model.not_inherited or ()}
    for key, declared, new in walk(user_config):
        old = saved.get(key, former_value(declared))
        if key in CHECKED_BY_CONTENT or _same(old, new):
            continue
        fixed = declared.metadata["kind"] is FIXED
        # A branch inherits its parent's fixed settings, so no command has to repeat them, even on a resume.
        inherited = user_config.train.branch_from and fixed and not key.startswith("data.") and key not in not_inherited
        omitted = declared.metadata["kind"] is CHANGEABLE and key in saved and key not in (*given, *LENGTH_SETTINGS)
        if (omitted and not branching) or (new == declared.default and (declared.metadata["derived"] or inherited)):
            restored[key] = old
        elif fixed and not branching:
            problems.append(_fixed_setting_problem(key, old, new, is_given=key in given))
        elif fixed and not key.startswith(BRANCH_MAY_CHANGE):
            kept = "the setting unset, as in its parent" if old is None else f"its parent's {as_json(old)}"
            problems.append(f"{key}: a branch keeps {kept}. Leave the key out.")
    return _with_values(user_config, restored, problems + ([] if branching else missing_plugins(user_config, saved)))


def _fixed_setting_problem(key: str, old: Any, new: Any, *, is_given: bool) -> str:
    if is_given:
        fix = "To unset it, use" if new is None else f"For {as_json(new)}, use"
    else:
        fix = f"Add {key}=null, or use" if old is None else "Give that value too, or use"
    return f"{key}: this run began with {'the setting unset' if old is None else as_json(old)}. {fix} another run.dir."


def missing_plugins(user_config: Config, saved: Settings) -> list[str]:
    """Return a problem if the run was trained with a plug-in that the command does not name."""
    recorded = [key.removeprefix(PLUGIN_PREFIX) for key in saved if key.startswith(PLUGIN_PREFIX)]
    if not (missing := [name for name in recorded if name not in plugin_digests(user_config)]):
        return []
    # A checkpoint records a file's name without its folder. A module needs no folder.
    paths = [f"PATH/TO/{name}" if name.endswith(".py") else name for name in recorded]
    override = shlex.quote(f"run.plugins=[{','.join(paths)}]")
    return [
        f"run.plugins: this run was trained with {', '.join(missing)}, and llmtrain runs only code that you name. "
        f"If you trust it, add {override}"
        + (", with the file's folder in place of PATH/TO." if paths != recorded else ".")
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


def with_remembered_settings(user_config: Config, stored: Mapping[str, Any], given: Container[str]) -> Config:
    """Copy the remembered settings from `stored` into `user_config`. Keys in `given` keep the user's values."""
    keys = (key.split(".") for key in REMEMBERED if key not in given)
    values = {f"{section}.{name}": stored[section][name] for section, name in keys if name in stored.get(section, {})}
    return replace(_with_values(user_config, values), given=user_config.given_keys())


def with_resumed_values(user_config: Config, resumed: Config) -> Config:
    """Copy the resumed run's values into the settings that the user omitted.

    `submit` writes the result as YAML, and every value in that file counts as set by the user. An omitted setting that
    was left at its default would therefore override the run's value.
    """
    given = user_config.given_keys()
    omitted = {
        key: value
        for key, declared, value in walk(resumed)
        if key in REMEMBERED or (declared.metadata["kind"] is CHANGEABLE and not declared.metadata["derived"])
        if key not in given and key not in LENGTH_SETTINGS
    }
    return _with_values(user_config, omitted)


def _same(old: Any, new: Any) -> bool:
    return bool(new == old or redacted(new) == redacted(old))


def _mixture_weights(settings: Settings) -> Settings:
    sources = settings.get("data.train")
    mixture = sources if isinstance(sources, dict) else {}
    return {f"data.train.{name}.weight": source["weight"] for name, source in mixture.items()}


def _with_values(config: Config, values: Settings, problems: Sequence[str] = ()) -> Config:
    tree = asdict(config)
    for key, value in values.items():
        *sections, name = key.split(".")
        if key not in SETTINGS:  # A mixture weight. The source's name may contain dots.
            sections = [*sections[:2], ".".join(sections[2:])]
        reduce(getitem, sections, tree)[name] = value
    return to_config(tree, problems)
