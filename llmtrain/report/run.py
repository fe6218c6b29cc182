"""Read a run folder for the report. Nothing is written, so the run may still be training."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from llmtrain.config.data import DataConfig
from llmtrain.config.fields import former_value
from llmtrain.config.validate import SETTINGS
from llmtrain.data import load_corpus, token_cache
from llmtrain.errors import UserError
from llmtrain.report.metrics import Metrics
from llmtrain.runs.folder import RunFolder
from llmtrain.runs.status import STATE_BY_EVENT, is_live, open_run
from llmtrain.storage.redaction import redacted
from llmtrain.tokenizer import fingerprint, load_tokenizer


@dataclass(frozen=True)
class RunData:
    name: str
    folder: RunFolder
    settings: dict[str, Any]  # By dotted key.
    metrics: Metrics
    events: list[dict[str, Any]]

    def state(self) -> str:
        states = [STATE_BY_EVENT[event["event"]] for event in self.events if event["event"] in STATE_BY_EVENT]
        return "running" if is_live(self.folder) else ["not started", *states][-1]

    def tokenizer_fingerprint(self) -> str | None:
        """A hash of the run's tokenizer, or None if the folder has no tokenizer."""
        try:
            return fingerprint(load_tokenizer(self.folder.path))
        except UserError:
            return None

    def validation_fingerprint(self) -> frozenset[object] | None:
        """A fingerprint of the validation set that ignores file paths. None if the run folder has no record of it."""
        try:
            corpus = load_corpus(DataConfig(), self.folder.path)
        except UserError:
            return None
        files = (
            (
                source.options,
                source.config.min_tokens,
                frozenset((file.size, file.fingerprint) for file in source.files),
            )
            for source in corpus.val.values()
        )
        held_out = ((frozenset(split.locations), split.tail_fraction) for split in corpus.held_out.values())
        return frozenset(files if corpus.val else held_out)


def read_runs(paths: list[Path]) -> list[RunData]:
    """Read the runs. Each is named after its folder, or after its full path if two folders have the same name."""
    unique_paths = {path.expanduser().resolve(): path for path in paths}
    # `runs/*` also matches the token cache's folder.
    run_paths = [path for resolved, path in unique_paths.items() if resolved.name != token_cache.DEFAULT_NAME]
    runs = [_read(open_run(path)) for path in run_paths or paths]
    names = [run.name for run in runs]
    return [run if names.count(run.name) == 1 else replace(run, name=str(run.folder.path)) for run in runs]


def _read(folder: RunFolder) -> RunData:
    path = folder.path
    try:
        saved = yaml.safe_load(folder.config_file.read_bytes())
        metrics, events = Metrics(folder.metric_rows()), folder.events()
    except FileNotFoundError:
        raise UserError(f"{path} has no {folder.config_file.name} yet. Try again once its first step begins.") from None
    except (OSError, yaml.YAMLError, ValueError) as error:
        raise UserError(f"Cannot read the run in {path}: {error}") from None
    return RunData(path.resolve().name, folder, _settings(redacted(saved)), metrics, events)


def _settings(saved: Any) -> dict[str, Any]:
    """Fill in the defaults that an older run lacks. Omit `slurm.*`, which may contain a secret or an email address."""
    stored = _flattened(saved)
    groups = {key[:index] for key in stored for index, char in enumerate(key) if char == "."}
    defaults = {key: former_value(declared) for key, declared in SETTINGS.items() if key not in groups}
    return {key: value for key, value in (defaults | stored).items() if not key.startswith("slurm.")}


def _flattened(tree: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {key: leaf for name, branch in tree.items() for key, leaf in _flattened(branch, f"{prefix}{name}.").items()}
