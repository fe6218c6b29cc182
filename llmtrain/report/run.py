"""Read a run folder for the report. Nothing is written, so the run may still be training."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from llmtrain.config.data import DataConfig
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
        endings = [STATE_BY_EVENT[event["event"]] for event in self.events if event["event"] in STATE_BY_EVENT]
        return "running" if is_live(self.folder) else ["not started", *endings][-1]

    def tokenizer_fingerprint(self) -> str | None:
        """None if the folder has no tokenizer."""
        try:
            return fingerprint(load_tokenizer(self.folder.path))
        except UserError:
            return None

    def validation_fingerprint(self) -> frozenset[object] | None:
        """Identifies the validation text, wherever its files are. None if the folder does not record it."""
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
        held_out = ((frozenset(each.locations), each.tail_fraction) for each in corpus.held_out.values())
        return frozenset(files if corpus.val else held_out)


def read_runs(paths: list[Path]) -> list[RunData]:
    """Each run is named after its folder, or after its full path if two folders have the same name."""
    distinct = {path.expanduser().resolve(): path for path in paths}
    # `runs/*` also matches the token cache's folder.
    wanted = [path for resolved, path in distinct.items() if resolved.name != token_cache.DEFAULT_NAME]
    runs = [_read(open_run(path)) for path in wanted or paths]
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
    defaults = {key: declared.default for key, declared in SETTINGS.items() if key not in groups}
    return {key: value for key, value in (defaults | stored).items() if not key.startswith("slurm.")}


def _flattened(tree: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {key: leaf for name, branch in tree.items() for key, leaf in _flattened(branch, f"{prefix}{name}.").items()}
