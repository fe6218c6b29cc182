"""Automatic run names. Without `run.dir`, the folder's name is derived from the command's settings.

Fixed settings cannot change when a run is resumed, and changeable settings can (see `config/fields.py`).
"""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmtrain.config.data import paths_of
from llmtrain.config.fields import CHANGEABLE, FIXED, Kind, walk
from llmtrain.config.plugins import plugin_digests
from llmtrain.config.saving import NO_REMOTE
from llmtrain.config.schema import Config
from llmtrain.runs.format1 import OldName
from llmtrain.runs.identity import short_digest
from llmtrain.storage.redaction import scrub, url_identity

RUNS = Path("runs")
PATH_KEYS = ("data.train", "data.val", "tokenizer.path", "path", "train.init_from", "train.branch_from")
AUTOMATIC_NAME = re.compile(r".+-[0-9a-f]{8}-[0-9a-f]{8}")


def run_path(config: Config) -> Path:
    """`run.dir` if it is set, or else `runs/<data>-<hash of fixed settings>-<hash of changeable settings>`."""
    if config.run.dir:
        return Path(config.run.dir).expanduser()
    path = RUNS / automatic_name(config)
    return path if path.exists() else RUNS / (old_name(config).find_in(RUNS) or path.name)


def automatic_name(config: Config) -> str:
    """The run's name, which hashes the plug-ins and every setting that affects the results.

    The settings are hashed before any derived default is filled in.
    """
    return f"{_name_prefix(config)}-{short_digest(_non_default_settings(config, CHANGEABLE) | plugin_digests(config))}"


def old_name(config: Config) -> OldName:
    return OldName(config, _name_prefix(config, with_query=True), _non_default_settings(config, CHANGEABLE))


def remote_folder(remote: str, run: Path) -> str:
    """The run's folder on `checkpoint.remote`. An automatically named run gets a subfolder with the same name."""
    if not AUTOMATIC_NAME.fullmatch(run.name):
        return remote.rstrip("/")
    return f"{remote.rstrip('/').removesuffix(f'/{run.name}')}/{run.name}"


def separate_sweep_jobs(jobs: dict[str, Config]) -> dict[str, Config]:
    """Give each job of a sweep a subfolder if any jobs share a folder or a remote, so none resumes another's run."""
    folders = {overrides: run_path(config) for overrides, config in jobs.items()}
    remote_urls = {overrides: config.checkpoint.remote for overrides, config in jobs.items()}
    remotes = {
        overrides: remote_folder(url, folders[overrides])
        for overrides, url in remote_urls.items()
        if url and url != NO_REMOTE
    }

    def with_subfolder(overrides: str, config: Config) -> Config:
        name = (
            overrides
            if scrub(overrides) == overrides
            else f"{scrub(overrides)}-{short_digest(url_identity(overrides))}"
        )
        name = name.replace("/", "_")
        if len(set(folders.values())) < len(folders):
            config = replace(config, run=replace(config.run, dir=str(folders[overrides] / name)))
        if overrides in remotes and len(set(remotes.values())) < len(remotes):
            config = replace(config, checkpoint=replace(config.checkpoint, remote=f"{remotes[overrides]}/{name}"))
        return config

    return {overrides: with_subfolder(overrides, config) for overrides, config in jobs.items()}


def siblings(config: Config) -> list[Path]:
    """Other automatically named runs with the same fixed settings, newest first."""
    if config.run.dir:
        return []
    this_run = run_path(config)
    others = (path for path in RUNS.glob(f"{_name_prefix(config)}-*") if path != this_run)
    return sorted(others, key=lambda path: path.stat().st_mtime, reverse=True)


def _name_prefix(config: Config, *, with_query: bool = False) -> str:
    """`<data>-<hash of the fixed settings>`. With `with_query`, `<data>` may include a URL's query string."""
    sources = config.data.train or "run"
    path = _normalised(paths_of(sources)[0])
    stem = Path(path if with_query or "://" not in path else path.partition("?")[0]).name.partition(".")[0]
    label = "-".join(re.findall(r"\w+", "-".join(sources) if isinstance(sources, dict) else stem))[:32] or "run"
    return f"{label}-{short_digest(_non_default_settings(config, FIXED))}"


def _non_default_settings(section: Any, kind: Kind) -> dict[str, Any]:
    """The settings of one kind that differ from their defaults.

    Defaults are left out of the hash, so that adding a setting to llmtrain does not rename existing runs.
    """
    settings: dict[str, Any] = {}
    for key, field, value in walk(section):
        if isinstance(value, dict) and key in ("data.train", "data.val"):
            settings[key] = {name: _non_default_settings(source, kind) for name, source in value.items()}
        elif field.metadata["kind"] is not kind or value == field.default:
            continue
        elif key in PATH_KEYS:
            settings[key] = list(map(_normalised, value)) if isinstance(value, list) else _normalised(value)
        else:
            settings[key] = value
    return settings


def _normalised(path: str) -> str:
    return url_identity(path) if "://" in path else os.path.relpath(Path(path).expanduser())
