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


def unredact_urls(config: Config, run: Path) -> Config:
    """Replace each redacted URL with the URL that `run` was started with."""
    tree = asdict(config)
    with suppress(OSError, ValueError, KeyError):  # If a URL stays redacted, opening it gives a clear error.
        listing = json.loads((run / LISTING_FILE).read_bytes())
        for role in ("train", "val"):
            sources = {name: source["settings"] for name, source in listing[role].items()}
            is_mixture = isinstance(value := tree["data"][role], dict)
            tree["data"][role] = _unredact(value, sources if is_mixture else sources.get(role, {}).get("path"))
    with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
        tree["slurm"] = _unredact(tree["slurm"], yaml.safe_load(Submission(run).config_file.read_bytes())["slurm"])
    return replace(to_config(tree), given=config.given_keys())


def _unredact(value: Any, original: Any) -> Any:
    """Replace each string in `value` with its counterpart in `original`, if it is that counterpart's redacted form."""
    if isinstance(value, dict) and isinstance(original, dict):
        return {key: _unredact(item, original.get(key)) for key, item in value.items()}
    if isinstance(value, list) and isinstance(original, list) and len(value) == len(original):
        return list(map(_unredact, value, original))
    # Runs of format 1 stored `url_identity(url)` instead of the redacted URL.
    return original if isinstance(original, str) and value in (redacted(original), url_identity(original)) else value
