"""Defaults, presets, the user's file and the command line, composed by Hydra in that order."""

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
from llmtrain.config.own_file import GROUPS, OwnFile, read_own_file
from llmtrain.config.schema import LENGTH_KEYS, Config
from llmtrain.config.validate import SETTINGS, enclosing_setting, leaf_keys, to_config
from llmtrain.errors import UserError, suggest

SPELLED_OUT_BY = {"model": "dim", "optim": "name"}
# A file of either name in the config folder would take their place, and could have Hydra import a module.
SCHEMA_NAME, JOB_NAME = (f"llmtrain_{uuid.uuid4().hex}" for _ in range(2))
_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package when installed, beside it in a checkout.
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def compose(*arguments: str, file: Path | None = None, folder: Path | None = None) -> Config:
    """Return the settings of one run, as in `compose("model=1b", "data.train=corpus")`."""
    return compose_jobs(arguments, file, folder, multirun=False)[""]


def compose_jobs(
    arguments: Sequence[str], file: Path | None, folder: Path | None, *, multirun: bool
) -> dict[str, Config]:
    """Return each run of a sweep, by what it sweeps. `folder` holds the user's presets, by default beside `file`."""
    problems, assignments = [], {}
    for argument in arguments:
        try:
            assignment = parse_override(argument, multirun)
            assignments[assignment.key] = assignment.values
        except UserError as error:
            problems.append(str(error))
    own = read_own_file(file) if file else OwnFile()
    folder = (folder or (file.parent if file else PRESETS)).resolve()
    if (count := math.prod(map(len, assignments.values()))) > MAX_SWEEP:
        raise UserError(f"This sweep has {count:,} runs, and the most is {MAX_SWEEP:,}. Sweep over fewer values.")
    jobs = [dict(zip(assignments, values, strict=True)) for values in itertools.product(*assignments.values())]
    swept = [key for key, values in assignments.items() if len(values) > 1]
    return {",".join(f"{key}={job[key]}" for key in swept): _compose(job, own, folder, list(problems)) for job in jobs}


def presets(group: str, folder: Path = PRESETS) -> list[str]:
    roots = {folder / group, PRESETS / group}
    return sorted({str(path.relative_to(root).with_suffix("")) for root in roots for path in root.rglob("*.yaml")})


def _compose(overrides: dict[str, Any], own: OwnFile, folder: Path, problems: list[str]) -> Config:
    typed = {key: name for key, name in overrides.items() if key in GROUPS and not isinstance(name, dict)}
    overrides = {key: value for key, value in overrides.items() if key not in typed}
    choices, own = own.presets | typed, _yielding_to(typed, own)
    for group, name in choices.items():
        if name is not None and str(name) not in (names := presets(group, folder)):
            problems.append(
                f"{group}: no preset {name}.{suggest(str(name), names)} There are: {', '.join(names)}. "
                f"One of your own is FOLDER/{group}/NAME.yaml, with --config-dir FOLDER."
            )
            choices[group] = None
    if overrides.keys() & (length_keys := [f"train.{key}" for key in LENGTH_KEYS]):
        overrides = dict.fromkeys(length_keys) | overrides

    tree = _merge(choices, own, overrides, folder)
    train = tree["train"] if isinstance(tree["train"], dict) else {}
    if train.get("init_from") and not choices.get("optim"):  # Muon does not suit weights that AdamW has trained.
        tree = _merge(choices | {"optim": "adamw"}, own, overrides, folder)
    if choices.get("experiment") and tree.pop("experiment", None):
        problems.append(f"experiment: the first line of {choices['experiment']}.yaml must be `# @package _global_`.")
    elif isinstance(tree["data"], dict) and tree["data"].get("train") is None:
        if choices.get("experiment") or "data.train" in overrides or train.get("init_from") or train.get("branch_from"):
            problems.append("data.train: is not set. Name the text to train on.")
        else:
            tree = _merge(choices | {"experiment": "demo"}, own, overrides, folder)
    config = to_config(tree, problems)
    keys = [key for name, value in (*own.settings.items(), *overrides.items()) for key in leaf_keys(name, value)]
    config = replace(config, given=config.given_keys().union(keys, map(enclosing_setting, keys)))
    return _noting_typed(config, overrides) if config.train.init_from or config.train.branch_from else config


def _noting_typed(config: Config, overrides: dict[str, Any]) -> Config:
    """Else a setting typed at its default, such as `model.window=null`, would yield to the stored model's."""
    typed = {enclosing_setting(key).removeprefix("model.") for key in overrides if key.startswith("model.")}
    keys = sorted(typed.union(config.model.not_inherited or ()))
    return replace(config, model=replace(config.model, not_inherited=keys or None))


def _yielding_to(typed: dict[str, Any], own: OwnFile) -> OwnFile:
    """A file refines a preset. But where it spells out another model or optimizer, a typed preset replaces that."""
    settings = dict(own.settings)
    for group, anchor in SPELLED_OUT_BY.items():
        section = settings.get(group)
        if group in typed and isinstance(section, dict) and section.get(anchor) not in (None, typed[group]):
            about = {key: declared.metadata for key, declared in SETTINGS.items() if key.startswith(f"{group}.")}
            stale = {key.split(".")[1] for key, its in about.items() if its["derived"] or its["kind"] is FIXED}
            settings[group] = {name: value for name, value in section.items() if name not in stale}
    return replace(own, settings=settings)


def _merge(choices: dict[str, Any], own: OwnFile, overrides: dict[str, Any], folder: Path) -> dict[str, Any]:
    defaults = [SCHEMA_NAME, *({group: None} for group in GROUPS), *own.other_defaults, "_self_"]
    try:
        store = ConfigStore.instance()
        store.store(SCHEMA_NAME, asdict(Config()))
        search = {"searchpath": [f"file://{PRESETS}"]}
        store.store(JOB_NAME, own.settings | {"defaults": defaults, "hydra": search})
        chosen = [f"{group}='{name}'" for group, name in choices.items() if name is not None]
        with hydra.initialize_config_dir(str(folder), version_base="1.3"):
            merged = DictConfig(OmegaConf.to_container(hydra.compose(JOB_NAME, chosen)))
        for key, value in overrides.items():
            OmegaConf.update(merged, key, value, merge=key.count(".") == 0)
        return cast(dict[str, Any], OmegaConf.to_container(merged, resolve=True))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, RecursionError) as error:
        reason = str(error).partition("\n\n")[0].replace(JOB_NAME, "defaults")
        if isinstance(error, InterpolationKeyError):
            reason += "\nFor a shell variable, write $NAME or \\${NAME}."
        raise UserError(f"The settings cannot be composed: {reason}") from None
