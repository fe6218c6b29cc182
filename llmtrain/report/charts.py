"""The numbers that the page's script draws."""

import math
from typing import Any

import numpy as np

from llmtrain.monitor.layers import PREFIX
from llmtrain.report.history import History, rounded
from llmtrain.report.run import Run
from llmtrain.storage.redaction import scrub

TITLES = {
    "val/bits_per_byte": "Validation bits per byte",
    "train/lr": "Learning rate",
    "train/grad_norm": "Gradient norm",
    "perf/tokens_per_s": "Tokens per second",
    "perf/mfu": "MFU",
    "perf/peak_memory_gib": "Peak memory, GiB",
    "train/log_z": "log Z",
    "perf/data_wait_s": "Waiting for data, seconds",
}
LOSSES = ("train/loss", "val/loss")
NORMS = {"grad_norm": "Gradient norm", "update_norm": "Update norm"}
SUMMARIES = ("train/loss_mean", "train/loss_max")  # Drawn as the training loss and its band.
LISTED = ("start", "stop", "failure", "skip", "shift", "rollback", "rewind", "damaged")
MARKED = ("skip", "rollback", "rewind", "restart")
MOST_MARKS = 1000  # Of one kind.
MOST_COLUMNS = 400


def small_charts(runs: list[Run]) -> dict[str, str]:
    """Titles by key: the usual metrics, then whatever else was logged."""
    logged = dict.fromkeys(key for run in runs for key in _plotted(run.history) if key not in LOSSES)
    return {key: TITLES.get(key, key) for key in (*TITLES, *logged) if key in logged}


def drawn(run: Run) -> dict[str, Any]:
    return {
        "name": run.name,
        "curves": {key: run.history.curve(key) for key in _plotted(run.history)},
        "marks": _marks(run),
        "layers": {norm: by_layer for norm in NORMS if (by_layer := _by_layer(run.history, f"{PREFIX}{norm}/"))},
    }


def incidents(run: Run) -> list[dict[str, Any]]:
    """The events that interrupt a run's plain course. A start after the first is a restart."""
    first = next((event for event in run.events if event["event"] == "start"), None)
    return [
        {
            "kind": "restart" if event["event"] == "start" else event["event"],
            "step": event.get("step"),
            "on_curve": event.get("to", event.get("step")),  # The steps that were undone are no longer drawn.
            "loss": event.get("loss"),
            "time": event["time"].replace("T", " ").replace("+00:00", " UTC"),
            "details": "; ".join(
                f"{key.replace('_', ' ')}: {scrub(_plain(value))}"
                for key, value in event.items()
                if key not in ("time", "event", "step") and value not in (None, [])
            ),
        }
        for event in run.events
        if event is not first and event["event"] in LISTED
    ]


def _plain(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_plain, value))
    if isinstance(value, dict):
        return "(" + ", ".join(f"{key}: {_plain(each)}" for key, each in value.items()) + ")"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _plotted(history: History) -> list[str]:
    return [key for key in history.keys if "/" in key and not key.startswith((PREFIX, "data/", *SUMMARIES))]


def _marks(run: Run) -> dict[str, dict[str, list[Any]]]:
    """Skips, rollbacks and restarts. A skip is at its own loss, if that was finite; the rest are on the curve."""
    steps, tokens, losses, _ = run.history.spans("train/loss")
    placed, undone_after = [], math.inf
    for each in reversed(incidents(run)):
        if each["kind"] not in MARKED or each["step"] is None or not len(steps):
            continue
        if each["kind"] != "skip":
            undone_after = min(undone_after, each["on_curve"])
        elif each["step"] > undone_after:
            continue
        placed.append(each)
    marks = {}
    for kind in MARKED:
        if events := [each for each in reversed(placed) if each["kind"] == kind]:
            events = [events[index] for index in _spread(len(events), MOST_MARKS)]
            at = np.array([each["on_curve"] for each in events])
            own = np.array([each["loss"] for each in events], np.float64)
            marks[kind] = {
                "step": at.tolist(),
                "tokens": np.interp(at, steps, tokens).round().tolist(),
                "loss": rounded(np.where(np.isfinite(own), own, np.interp(at, steps, losses))),
                "details": [f"{kind} at step {each['step']}. {each['details']}" for each in events],
            }
    return marks


def _by_layer(history: History, prefix: str) -> dict[str, Any] | None:
    if not (keys := [key for key in history.keys if key.startswith(prefix)]):
        return None
    keys.sort(key=lambda key: key == f"{prefix}head")  # In the order that a token passes them.
    columns = history.columns(*keys)
    steps, tokens, *norms = columns[:, _spread(columns.shape[1], MOST_COLUMNS)]
    return {
        "step": steps.tolist(),
        "tokens": tokens.tolist(),
        "names": [key.removeprefix(prefix) for key in keys],
        "norms": [[norm if 0 < norm < np.inf else None for norm in layer.tolist()] for layer in norms],
    }


def _spread(count: int, most: int) -> list[int]:
    """At most `most` of `count` indices, with the first and the last."""
    return [round(index) for index in np.linspace(0, count - 1, min(count, most))]
