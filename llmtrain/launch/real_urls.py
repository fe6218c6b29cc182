"""A run's `config.yaml` hides the secrets of its URLs. Its owner gets them back from the run's private files."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from llmtrain.config.schema import Config
from llmtrain.config.validate import to_config
from llmtrain.data.sources.listing import LISTING_FILE
from llmtrain.slurm.queue import Submission
from llmtrain.storage.redaction import redacted, url_identity


def with_real_urls(config: Config, run: Path) -> Config:
    """Each setting that is the redacted form of the one that `run` was given becomes that one again."""
    tree = asdict(config)
    with suppress(OSError, ValueError, KeyError):  # Reading the data says so, if a URL stays hidden.
        listing = json.loads((run / LISTING_FILE).read_bytes())
        for role in ("train", "val"):
            sources = {name: source["settings"] for name, source in listing[role].items()}
            unnamed = isinstance(tree["data"][role], str | list)
            tree["data"][role] = _restored(
                tree["data"][role], sources.get(role, {}).get("path") if unnamed else sources
            )
    with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
        tree["slurm"] = _restored(tree["slurm"], yaml.safe_load(Submission(run).config_file.read_bytes())["slurm"])
    return to_config(tree)


def _restored(given: Any, real: Any) -> Any:
    if isinstance(given, dict) and isinstance(real, dict):
        return {key: _restored(value, real.get(key)) for key, value in given.items()}
    if isinstance(given, list) and isinstance(real, list) and len(given) == len(real):
        return list(map(_restored, given, real))
    # Up to 0.3.1, a config held the URL's identity.
    return real if isinstance(real, str) and given in (redacted(real), url_identity(real)) else given
