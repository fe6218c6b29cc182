"""Prepare the data that the page's script plots."""

import math
from typing import Any

import numpy as np

from llmtrain.monitor.layer_norms import LAYER_PREFIX
from llmtrain.report.metrics import Metrics, rounded
from llmtrain.report.run import RunData
from llmtrain.storage.redaction import scrub

TITLES = {
    "val/bits_per_byte": "Validation bits per byte",
    "train/lr": "Learning rate",
    "train/grad_norm": "Gradient norm",
    "perf/tokens_per_s": "Throughput (tokens/s)",
    "perf/mfu": "MFU",
    "perf/peak_memory_gib": "Peak memory (GiB)",
    "train/log_z": "log Z",
    "perf/data_wait_s": "Data wait (seconds)",
}
LOSSES = ("train/loss", "val/loss")
NORMS = {"grad_norm": "Gradient norm", "update_norm": "Update norm"}
LOSS_BAND = ("train/loss_mean", "train/loss_max")  # Drawn in the loss chart, as a line and a shaded band.
LISTED_EVENTS = ("start", "stop", "failure", "skip", "shift", "rollback", "rewind", "damaged")
MARKED_EVENTS = ("skip", "rollback", "rewind", "restart")
FIELD_NAMES = {"passed_over": "skipped steps", "to": "to step"}  # Readable labels for some event fields.
MAX_MARKERS = 1000  # Per kind of event.
MAX_HEATMAP_COLUMNS = 400


def chart_titles(runs: list[RunData]) -> dict[str, str]:
    """The title of each small chart, by metric. The standard metrics come first."""
    logged = dict.fromkeys(key for run in runs for key in _plotted_keys(run.metrics) if key not in LOSSES)
    return {key: TITLES.get(key, key) for key in (*TITLES, *logged) if key in logged}


def chart_data(run: RunData) -> dict[str, Any]:
    return {
        "name": run.name,
        "curves": {key: run.metrics.curve(key) for key in _plotted_keys(run.metrics)},
        "markers": _markers(run),
        "layers": {norm: heatmap for norm in NORMS if (heatmap := _heatmap(run.metrics, f"{LAYER_PREFIX}{norm}/"))},
    }


def event_rows(run: RunData) -> list[dict[str, Any]]:
    """The rows of the events table. Every start after the first is shown as a restart."""
    first_start = next((event for event in run.events if event["event"] == "start"), None)
    return [
        {
            "kind": "restart" if event["event"] == "start" else event["event"],
            "step": event.get("step"),
            # A rollback is plotted at the step that it returned to.
            "plotted_step": event.get("to", event.get("step")),
            "loss": event.get("loss"),
            "time": event["time"].replace("T", " ").replace("+00:00", " UTC"),
            "details": "; ".join(
                f"{FIELD_NAMES.get(key, key).replace('_', ' ')}: {scrub(_format(value))}"
                for key, value in event.items()
                if key not in ("time", "event", "step") and value not in (None, [])
            ),
        }
        for event in run.events
        if event is not first_start and event["event"] in LISTED_EVENTS
    ]


def _format(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_format, value))
    if isinstance(value, dict):
        return "(" + ", ".join(f"{key}: {_format(item)}" for key, item in value.items()) + ")"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _plotted_keys(metrics: Metrics) -> list[str]:
    return [key for key in metrics.keys if "/" in key and not key.startswith((LAYER_PREFIX, "data/", *LOSS_BAND))]


def _markers(run: RunData) -> dict[str, dict[str, list[Any]]]:
    """Place skips, rollbacks and restarts on the loss curve. A skipped step is drawn at its loss, if that is finite."""
    steps, tokens, losses, _ = run.metrics.mean_and_max("train/loss")
    visible, undone_after = [], math.inf  # A skip is hidden if a later rollback or restart undid its step.
    for event in reversed(event_rows(run)):
        if event["kind"] not in MARKED_EVENTS or event["step"] is None or not len(steps):
            continue
        if event["kind"] != "skip":
            undone_after = min(undone_after, event["plotted_step"])
        elif event["step"] > undone_after:
            continue
        visible.append(event)
    markers = {}
    for kind in MARKED_EVENTS:
        if events := [event for event in reversed(visible) if event["kind"] == kind]:
            events = [events[index] for index in _evenly_spaced(len(events), MAX_MARKERS)]
            event_steps = np.array([event["plotted_step"] for event in events])
            event_losses = np.array([event["loss"] for event in events], np.float64)
            markers[kind] = {
                "step": event_steps.tolist(),
                "tokens": np.interp(event_steps, steps, tokens).round().tolist(),
                "loss": rounded(
                    np.where(np.isfinite(event_losses), event_losses, np.interp(event_steps, steps, losses))
                ),
                "details": [f"{kind} at step {event['step']}. {event['details']}" for event in events],
            }
    return markers


def _heatmap(metrics: Metrics, prefix: str) -> dict[str, Any] | None:
    if not (keys := [key for key in metrics.keys if key.startswith(prefix)]):
        return None
    keys.sort(key=lambda key: key == f"{prefix}head")  # Put the output layer last.
    columns = metrics.columns(*keys)
    steps, tokens, *norms = columns[:, _evenly_spaced(columns.shape[1], MAX_HEATMAP_COLUMNS)]
    return {
        "step": steps.tolist(),
        "tokens": tokens.tolist(),
        "names": [key.removeprefix(prefix) for key in keys],
        "norms": [[norm if 0 < norm < np.inf else None for norm in layer.tolist()] for layer in norms],
    }


def _evenly_spaced(count: int, limit: int) -> list[int]:
    """Choose at most `limit` of `count` indices, including the first and the last."""
    return [round(index) for index in np.linspace(0, count - 1, min(count, limit))]
