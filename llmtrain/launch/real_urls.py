"""Restore the URLs that are redacted in a run's `config.yaml`, from files that only the run's owner can read."""

import json
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from llmtrain.config.schema import Config
from llmtrain.config.validate import to_config
from llmtrain.runs.folder import LISTING_FILE
from llmtrain.slurm.queue import Submission
from llmtrain.storage.redaction import redacted, url_identity


def with_real_urls(config: Config, run: Path) -> Config:
    """Replace each redacted URL with the URL that `run` was started with."""
    tree = asdict(config)
    with suppress(OSError, ValueError, KeyError):  # If a URL stays redacted, opening it gives a clear error.
        listing = json.loads((run / LISTING_FILE).read_bytes())
        for role in ("train", "val"):
            sources = {name: source["settings"] for name, source in listing[role].items()}
            is_mixture = isinstance(given := tree["data"][role], dict)
            tree["data"][role] = _restored(given, sources if is_mixture else sources.get(role, {}).get("path"))
    with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
        tree["slurm"] = _restored(tree["slurm"], yaml.safe_load(Submission(run).config_file.read_bytes())["slurm"])
    return replace(to_config(tree), given=config.given_keys())


def _restored(given: Any, real: Any) -> Any:
    if isinstance(given, dict) and isinstance(real, dict):
        return {key: _restored(value, real.get(key)) for key, value in given.items()}
    if isinstance(given, list) and isinstance(real, list) and len(given) == len(real):
        return list(map(_restored, given, real))
    # Runs of format 1 stored `url_identity(url)` instead of the redacted URL.
    return real if isinstance(real, str) and given in (redacted(real), url_identity(real)) else given
