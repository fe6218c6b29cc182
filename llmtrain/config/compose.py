"""Compose a run's settings with Hydra: the defaults, then presets, then the user's file, then the command line."""

import itertools
import math
import uuid
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException

from llmtrain.config.fields import FIXED
from llmtrain.config.overrides import MAX_SWEEP, parse_override
from llmtrain.config.schema import LENGTH_KEYS, Config
from llmtrain.config.user_file import PRESET_GROUPS, UserFile, read_user_file
from llmtrain.config.validate import SETTINGS, enclosing_setting, leaf_keys, to_config
from llmtrain.errors import UserError, suggest

# A user's file that sets `model.dim` or `optim.name` defines a whole model or optimizer, and not just an adjustment.
DEFINING_KEYS = {"model": "dim", "optim": "name"}
# Our two names in Hydra's ConfigStore. They are random so that no user's file has the same name: Hydra would load that
# file instead, and the file could make Hydra import a module.
SCHEMA_NAME, JOB_NAME = (f"llmtrain_{uuid.uuid4().hex}" for _ in range(2))
_PACKAGE = Path(__file__).resolve().parents[1]
# The presets are inside the package when it is installed, and next to it in a checkout.
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def compose(*arguments: str, file: Path | None = None, folder: Path | None = None) -> Config:
    """Return the settings of one run, as in `compose("model=1b", "data.train=corpus")`."""
    return compose_jobs(arguments, file, folder, multirun=False)[""]


def compose_jobs(
    arguments: Sequence[str], file: Path | None, folder: Path | None, *, multirun: bool
) -> dict[str, Config]:
    """Return the settings of each run, keyed by its swept values, such as "optim.lr=0.02".

    Without a sweep, the only key is "". `folder` holds the user's presets. It defaults to the folder of `file`.
    """
    problems, values_by_key = [], {}
    for argument in arguments:
        try:
            key, values = parse_override(argument, multirun)
            values_by_key[key] = values
        except UserError as error:
            problems.append(str(error))
    user_file = read_user_file(file) if file else UserFile()
    folder = (folder or (file.parent if file else PRESETS)).resolve()
    if (count := math.prod(map(len, values_by_key.values()))) > MAX_SWEEP:
        raise UserError(f"This sweep has {count:,} runs, and the limit is {MAX_SWEEP:,}. Sweep over fewer values.")
    swept_keys = [key for key, values in values_by_key.items() if len(values) > 1]
    jobs = {}
    for combination in itertools.product(*values_by_key.values()):
        overrides = dict(zip(values_by_key, combination, strict=True))
        label = ",".join(f"{key}={overrides[key]}" for key in swept_keys)
        jobs[label] = _compose_job(overrides, user_file, folder, list(problems))
    return jobs


def presets(group: str, folder: Path = PRESETS) -> list[str]:
    roots = {folder / group, PRESETS / group}
    return sorted({str(path.relative_to(root).with_suffix("")) for root in roots for path in root.rglob("*.yaml")})


def _compose_job(arguments: dict[str, Any], user_file: UserFile, folder: Path, problems: list[str]) -> Config:
    new_presets = {key: name for key, name in arguments.items() if key in PRESET_GROUPS and not isinstance(name, dict)}
    overrides = {key: value for key, value in arguments.items() if key not in new_presets}
    if overrides.keys() & (length_keys := [f"train.{key}" for key in LENGTH_KEYS]):
        overrides = dict.fromkeys(length_keys) | overrides
    user_file = _without_replaced_settings(user_file, new_presets)
    chosen_presets = user_file.presets | new_presets
    for group, name in chosen_presets.items():
        if name is not None and str(name) not in (names := presets(group, folder)):
            problems.append(
                f"{group}: no preset {name}.{suggest(str(name), names)} The presets are {', '.join(names)}. "
                f"To add your own, write FOLDER/{group}/NAME.yaml and pass --config-dir FOLDER."
            )
            chosen_presets[group] = None

    tree = _run_hydra(chosen_presets, user_file, overrides, folder)
    train = tree["train"] if isinstance(tree["train"], dict) else {}
    if train.get("init_from") and not chosen_presets.get("optim"):  # Muon does badly on weights that AdamW trained.
        tree = _run_hydra(chosen_presets | {"optim": "adamw"}, user_file, overrides, folder)
    if chosen_presets.get("experiment") and tree.pop("experiment", None):
        problems.append(
            f"experiment: the first line of {chosen_presets['experiment']}.yaml must be `# @package _global_`."
        )
    elif isinstance(tree["data"], dict) and tree["data"].get("train") is None:
        if (
            chosen_presets.get("experiment")
            or "data.train" in overrides
            or train.get("init_from")
            or train.get("branch_from")
        ):
            problems.append("data.train: is not set. Name the text to train on.")
        else:
            tree = _run_hydra(chosen_presets | {"experiment": "demo"}, user_file, overrides, folder)
    return _record_given_keys(to_config(tree, problems), user_file, overrides)


def _record_given_keys(config: Config, user_file: UserFile, overrides: dict[str, Any]) -> Config:
    """Record the keys that the user set. Even a default, such as `model.window=null`, overrides a stored value."""
    keys = [key for name, value in (*user_file.settings.items(), *overrides.items()) for key in leaf_keys(name, value)]
    config = replace(config, given=config.given_keys().union(keys, map(enclosing_setting, keys)))
    if not (config.train.init_from or config.train.branch_from):
        return config
    model_keys = {enclosing_setting(key).removeprefix("model.") for key in overrides if key.startswith("model.")}
    not_inherited = sorted(model_keys.union(config.model.not_inherited or ()))
    return replace(config, model=replace(config.model, not_inherited=not_inherited or None))


def _without_replaced_settings(user_file: UserFile, new_presets: dict[str, Any]) -> UserFile:
    """Drop the file's model or optimizer if the command line chooses a preset for it.

    Otherwise the file's settings would override the preset.
    """
    settings = dict(user_file.settings)
    for group, defining_key in DEFINING_KEYS.items():
        section, preset = settings.get(group), new_presets.get(group)
        if group in new_presets and isinstance(section, dict) and section.get(defining_key) not in (None, preset):
            replaced_keys = {
                key.split(".")[1]
                for key, declared in SETTINGS.items()
                if key.startswith(f"{group}.") and (declared.metadata["derived"] or declared.metadata["kind"] is FIXED)
            }
            settings[group] = {name: value for name, value in section.items() if name not in replaced_keys}
    return replace(user_file, settings=settings)


def _run_hydra(
    chosen_presets: dict[str, Any], user_file: UserFile, overrides: dict[str, Any], folder: Path
) -> dict[str, Any]:
    defaults = [SCHEMA_NAME, *({group: None} for group in PRESET_GROUPS), *user_file.other_defaults, "_self_"]
    preset_arguments = [f"{group}='{name}'" for group, name in chosen_presets.items() if name is not None]
    try:
        store = ConfigStore.instance()
        store.store(SCHEMA_NAME, asdict(Config()))
        store.store(
            JOB_NAME, user_file.settings | {"defaults": defaults, "hydra": {"searchpath": [f"file://{PRESETS}"]}}
        )
        with hydra.initialize_config_dir(str(folder), version_base="1.3"):
            merged = DictConfig(OmegaConf.to_container(hydra.compose(JOB_NAME, preset_arguments)))
        for key, value in overrides.items():  # Hydra would need a `+` for a new key, and stop at the first typo.
            OmegaConf.update(merged, key, value, merge="." not in key)
        return cast(dict[str, Any], OmegaConf.to_container(merged, resolve=True))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, RecursionError) as error:
        reason = str(error).partition("\n\n")[0].replace(JOB_NAME, "defaults")
        if isinstance(error, InterpolationKeyError):
            reason += "\nFor a shell variable, write $NAME or \\${NAME}."
        raise UserError(f"The settings cannot be composed: {reason}") from None
