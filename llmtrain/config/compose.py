"""Defaults, presets, the user's file and the command line, composed by Hydra in that order."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from llmtrain.config.overrides import parse_override
from llmtrain.config.schema import LENGTH_KEYS, Config
from llmtrain.config.validate import to_config
from llmtrain.errors import UserError, suggest

GROUPS = ("model", "optim", "experiment")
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
    own = _read(file) if file else {}
    folder = (folder or (file.parent if file else PRESETS)).resolve()
    jobs = [dict(zip(assignments, values, strict=True)) for values in itertools.product(*assignments.values())]
    swept = [key for key, values in assignments.items() if len(values) > 1]
    return {",".join(f"{key}={job[key]}" for key in swept): _compose(job, own, folder, list(problems)) for job in jobs}


def presets(group: str, folder: Path = PRESETS) -> list[str]:
    roots = {folder / group, PRESETS / group}
    return sorted({str(path.relative_to(root).with_suffix("")) for root in roots for path in root.rglob("*.yaml")})


def _read(file: Path) -> dict[str, Any]:
    try:
        tree = OmegaConf.to_container(OmegaConf.load(file))
    except (OSError, UnicodeDecodeError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"{file}: cannot be read as YAML in UTF-8: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{file}: expected a mapping of settings, such as `train: {{steps: 100}}`.")
    return cast(dict[str, Any], tree)


def _compose(overrides: dict[str, Any], own: dict[str, Any], folder: Path, problems: list[str]) -> Config:
    own, overrides = dict(own), dict(overrides)
    choices, includes = _split_defaults(own.pop("defaults", None) or [])
    for layer in (own, overrides):
        choices |= {
            group: layer.pop(group) for group in GROUPS if group in layer and not isinstance(layer[group], dict)
        }
    for group, name in choices.items():
        if name is not None and str(name) not in (names := presets(group, folder)):
            problems.append(f"{group}: no preset {name}.{suggest(str(name), names)} There are: {', '.join(names)}.")
            choices[group] = None

    # A length replaces one in another unit from a layer beneath.
    if isinstance(own.get("train"), dict) and own["train"].keys() & LENGTH_KEYS:
        own["train"] = dict.fromkeys(LENGTH_KEYS) | own["train"]
    if overrides.keys() & (length_keys := [f"train.{key}" for key in LENGTH_KEYS]):
        overrides = dict.fromkeys(length_keys) | overrides

    tree = _merge(choices, includes, own, overrides, folder)
    if isinstance(tree["data"], dict) and tree["data"].get("train") is None:
        if choices.get("experiment") or "data.train" in overrides:
            problems.append("data.train: is not set. Name the text to train on.")
        else:
            tree = _merge(choices | {"experiment": "demo"}, includes, own, overrides, folder)
    return to_config(tree, problems)


def _split_defaults(defaults: list[Any]) -> tuple[dict[str, Any], list[Any]]:
    """Take the choices of presets, written with `override` or without, from a defaults list."""
    choices, includes = {}, []
    for entry in defaults if isinstance(defaults, list) else [defaults]:
        key, name = next(iter(entry.items()), ("", None)) if isinstance(entry, dict) else ("", None)
        if (group := key.removeprefix("override ").lstrip("/")) in GROUPS:
            choices[group] = name
        else:
            includes.append(entry)
    return choices, includes if "_self_" in includes else [*includes, "_self_"]


def _merge(
    choices: dict[str, Any], includes: list[Any], own: dict[str, Any], overrides: dict[str, Any], folder: Path
) -> dict[str, Any]:
    defaults = ["llmtrain_schema", *({group: None} for group in GROUPS), *includes]
    try:
        store = ConfigStore.instance()
        store.store("llmtrain_schema", asdict(Config()))
        store.store("llmtrain_job", {**own, "defaults": defaults, "hydra": {"searchpath": [f"file://{PRESETS}"]}})
        chosen = [f"{group}='{name}'" for group, name in choices.items() if name is not None]
        with hydra.initialize_config_dir(str(folder), version_base="1.3"):
            merged = DictConfig(OmegaConf.to_container(hydra.compose("llmtrain_job", chosen)))
        for key, value in overrides.items():
            OmegaConf.update(merged, key, value, merge=key.count(".") == 0)
        return cast(dict[str, Any], OmegaConf.to_container(merged, resolve=True))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        reason = str(error).partition("\n\n")[0].replace("llmtrain_job", "defaults")
        raise UserError(f"The settings cannot be composed: {reason}") from None
