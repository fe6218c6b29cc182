"""Automatic run names. With no `run.dir`, the same command finds the same folder, and another gets a new one."""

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
    """The name covers the plug-ins and every setting that affects the results, before any default is derived."""
    return f"{_name_prefix(config)}-{short_digest(_non_default_settings(config, CHANGEABLE) | plugin_digests(config))}"


def old_name(config: Config) -> OldName:
    return OldName(config, _name_prefix(config, with_query=True), _non_default_settings(config, CHANGEABLE))


def remote_folder(remote: str, run: Path) -> str:
    """The run's folder on `checkpoint.remote`. An automatically named run gets a subfolder with the same name."""
    if not AUTOMATIC_NAME.fullmatch(run.name):
        return remote.rstrip("/")
    return f"{remote.rstrip('/').removesuffix(f'/{run.name}')}/{run.name}"


def separate_sweep_jobs(jobs: dict[str, Config]) -> dict[str, Config]:
    """Give each job of a sweep a subfolder if any share a folder or a remote. Otherwise one would resume another."""
    folders = {swept: run_path(config) for swept, config in jobs.items()}
    given = {swept: config.checkpoint.remote for swept, config in jobs.items()}
    remotes = {swept: remote_folder(url, folders[swept]) for swept, url in given.items() if url and url != NO_REMOTE}

    def separated(swept: str, config: Config) -> Config:
        name = swept if scrub(swept) == swept else f"{scrub(swept)}-{short_digest(url_identity(swept))}"
        name = name.replace("/", "_")
        if len(set(folders.values())) < len(folders):
            config = replace(config, run=replace(config.run, dir=str(folders[swept] / name)))
        if swept in remotes and len(set(remotes.values())) < len(remotes):
            config = replace(config, checkpoint=replace(config.checkpoint, remote=f"{remotes[swept]}/{name}"))
        return config

    return {swept: separated(swept, config) for swept, config in jobs.items()}


def siblings(config: Config) -> list[Path]:
    """Other automatically named runs with the same fixed settings, newest first."""
    if config.run.dir:
        return []
    own = run_path(config)
    others = (path for path in RUNS.glob(f"{_name_prefix(config)}-*") if path != own)
    return sorted(others, key=lambda path: path.stat().st_mtime, reverse=True)


def _name_prefix(config: Config, *, with_query: bool = False) -> str:
    """`<data>-<hash of the fixed settings>`. `with_query` keeps a URL's query in the first part."""
    sources = config.data.train or "run"
    path = _normalised(paths_of(sources)[0])
    first = Path(path if with_query or "://" not in path else path.partition("?")[0]).name.partition(".")[0]
    label = "-".join(re.findall(r"\w+", "-".join(sources) if isinstance(sources, dict) else first))[:32] or "run"
    return f"{label}-{short_digest(_non_default_settings(config, FIXED))}"


def _non_default_settings(section: Any, kind: Kind) -> dict[str, Any]:
    """Defaults are left out of the hash, so that adding a setting to llmtrain does not rename existing runs."""
    found: dict[str, Any] = {}
    for key, declared, value in walk(section):
        if isinstance(value, dict) and key in ("data.train", "data.val"):
            found[key] = {name: _non_default_settings(source, kind) for name, source in value.items()}
        elif declared.metadata["kind"] is not kind or value == declared.default:
            continue
        elif key in PATH_KEYS:
            found[key] = list(map(_normalised, value)) if isinstance(value, list) else _normalised(value)
        else:
            found[key] = value
    return found


def _normalised(path: str) -> str:
    return url_identity(path) if "://" in path else os.path.relpath(Path(path).expanduser())
