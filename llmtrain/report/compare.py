"""Find the settings that differ between runs, and warn if their losses cannot be compared."""

import json
from collections.abc import Callable
from typing import Any

from llmtrain.report.run import RunData


def _objective(run: RunData) -> object:
    noise = sorted((key, value) for key, value in run.settings.items() if key.startswith("model.noise."))
    return "causal" if (name := run.settings["model.objective"]) == "causal" else (name, *noise)


# Each property that must match for losses to be comparable, and the warning if it does not.
MUST_MATCH: list[tuple[Callable[[RunData], object], str]] = [
    (RunData.tokenizer_fingerprint, "The tokenizers differ, so losses cannot be compared. Compare bits per byte."),
    (RunData.validation_fingerprint, "The validation sets differ, so validation results cannot be compared."),
    (
        lambda run: run.settings["eval.tokens"],
        "eval.tokens differs, so the runs may be evaluated on different amounts of text.",
    ),
    (lambda run: run.settings["data.seq_len"], "The context lengths differ. A longer context alone lowers the loss."),
    (_objective, "The objectives or their noise settings differ, so losses cannot be compared."),
]


def warnings(runs: list[RunData]) -> list[tuple[str, list[list[str]]]]:
    """Return each warning that applies, with the runs grouped by their value."""
    applicable = []
    for get_value, warning in MUST_MATCH if len(runs) > 1 else []:
        groups: dict[object, list[str]] = {}
        for run in runs:
            if (value := get_value(run)) is not None:
                groups.setdefault(value, []).append(run.name)
        if len(groups) > 1:
            applicable.append((warning, list(groups.values())))
    return applicable


def settings(runs: list[RunData]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Return the settings that differ, with each run's value, and the settings that all runs share."""
    keys = sorted({key for run in runs for key in run.settings})
    values = {key: [_format(run.settings.get(key)) for run in runs] for key in keys}
    differing = {key: per_run for key, per_run in values.items() if len(set(per_run)) > 1}
    return differing, {key: per_run[0] for key, per_run in values.items() if key not in differing}


def _format(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
