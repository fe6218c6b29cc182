"""The folder of a run with no `run.dir`: the same command finds it again, and any other gets its own."""

import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmtrain.config.data import paths_of
from llmtrain.config.fields import CHANGEABLE, FIXED, Kind, walk
from llmtrain.config.plugins import plugin_digests
from llmtrain.config.resume import to_saved
from llmtrain.config.saving import NO_REMOTE
from llmtrain.config.schema import Config
from llmtrain.runs.format1 import UNRECORDED_SETTINGS, unrecorded_among, unrecorded_in
from llmtrain.runs.identity import NAME as IDENTITY
from llmtrain.runs.identity import short_digest
from llmtrain.storage.redaction import scrub, url_identity

RUNS = Path("runs")
PATHS = ("data.train", "data.val", "tokenizer.path", "path", "train.init_from", "train.branch_from")
AUTOMATIC_NAME = re.compile(r".+-[0-9a-f]{8}-[0-9a-f]{8}")


def run_path(config: Config) -> Path:
    """`runs/<data>-<fixed settings>-<changeable settings>`, unless the user named one."""
    if config.run.dir:
        return Path(config.run.dir).expanduser()
    path = RUNS / automatic_name(config)
    if path.exists():
        return path
    # The jobs of a sweep over a setting that the name did not cover had subfolders.
    patterns = ("-*", *(f"-*/*{key}*=*" for key in UNRECORDED_SETTINGS))
    folders = (each for pattern in patterns for each in RUNS.glob(_family(config, format1=True) + pattern))
    names = (str(each.relative_to(RUNS)) for each in _newest_first(folders))
    return RUNS / (format1_name(config, names, lambda name: (RUNS / name).read_bytes()) or path.name)


def automatic_name(config: Config) -> str:
    """It tells commands apart by their plug-ins and the settings that change the numbers, before any is derived."""
    return f"{_family(config)}-{short_digest(_settings(config, CHANGEABLE) | plugin_digests(config))}"


def format1_name(config: Config, names: Iterable[str], read: Callable[[str], bytes]) -> str | None:
    """The name that these settings got from a version up to 0.3.1, which also covered llmtrain's source code."""
    family, settings = _family(config, format1=True), _settings(config, CHANGEABLE)
    named = {key: value for key, value in settings.items() if not key.startswith(UNRECORDED_SETTINGS)}
    others = unrecorded_among(to_saved(config))
    for name in (name for name in names if name.startswith(family) and not config.run.plugins):
        with suppress(OSError, ValueError, KeyError):
            known = json.loads(read(f"{name}/{IDENTITY}"))
            digest = short_digest([named, known.get("named_with") or known["source"]])
            if Path(name).parts[0] == f"{family}-{digest}" and others == others | unrecorded_in(
                read(f"{name}/config.yaml")
            ):
                return name
    return None


def remote_folder(remote: str, run: Path) -> str:
    """Where a run lies in `checkpoint.remote`. A changed command gets a new folder there when it gets one here."""
    if not AUTOMATIC_NAME.fullmatch(run.name):
        return remote.rstrip("/")
    return f"{remote.rstrip('/').removesuffix(f'/{run.name}')}/{run.name}"


def kept_apart(jobs: dict[str, Config]) -> dict[str, Config]:
    """Give subfolders to the jobs of a sweep if any share a folder or a remote, where each would resume another."""
    folders = {swept: run_path(config) for swept, config in jobs.items()}
    given = {swept: config.checkpoint.remote for swept, config in jobs.items()}
    remotes = {swept: remote_folder(url, folders[swept]) for swept, url in given.items() if url and url != NO_REMOTE}

    def apart(swept: str, config: Config) -> Config:
        name = (swept if scrub(swept) == swept else f"{scrub(swept)}-{short_digest(url_identity(swept))}").replace(
            "/", "_"
        )
        if len(set(folders.values())) < len(folders):
            config = replace(config, run=replace(config.run, dir=str(folders[swept] / name)))
        if swept in remotes and len(set(remotes.values())) < len(remotes):
            config = replace(config, checkpoint=replace(config.checkpoint, remote=f"{remotes[swept]}/{name}"))
        return config

    return {swept: apart(swept, config) for swept, config in jobs.items()}


def siblings(config: Config) -> list[Path]:
    """Other automatically named runs that these settings could continue, newest first."""
    if config.run.dir:
        return []
    own = run_path(config)
    return _newest_first(path for path in RUNS.glob(f"{_family(config)}-*") if path != own)


def _newest_first(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True)


def _family(config: Config, *, format1: bool = False) -> str:
    """Format 1 let a URL's query into the label."""
    sources = config.data.train or "run"
    path = _one_spelling(paths_of(sources)[0])
    first = Path(path if format1 or "://" not in path else path.partition("?")[0]).name.partition(".")[0]
    label = "-".join(re.findall(r"\w+", "-".join(sources) if isinstance(sources, dict) else first))[:32] or "run"
    return f"{label}-{short_digest(_settings(config, FIXED))}"


def _settings(section: Any, kind: Kind) -> dict[str, Any]:
    """The settings of one kind that differ from their defaults, so that a new setting renames no run."""
    found: dict[str, Any] = {}
    for key, declared, value in walk(section):
        if isinstance(value, dict) and key != "optim.args":
            found[key] = {name: _settings(source, kind) for name, source in value.items()}
        elif declared.metadata["kind"] is not kind or value == declared.default:
            continue
        elif key in PATHS:
            found[key] = list(map(_one_spelling, value)) if isinstance(value, list) else _one_spelling(value)
        else:
            found[key] = value
    return found


def _one_spelling(path: str) -> str:
    return url_identity(path) if "://" in path else os.path.relpath(Path(path).expanduser())
