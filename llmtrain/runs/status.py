"""Work out a run's status from its folder alone."""

from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from statistics import harmonic_mean
from typing import Any

from llmtrain.errors import UserError
from llmtrain.runs import format1
from llmtrain.runs.flags import Flags
from llmtrain.runs.folder import RunFolder
from llmtrain.runs.lease import is_held
from llmtrain.runs.superseded import Superseded, list_superseded

RECENT_ROWS = 20
# If a run has no live job, the last of these events in its log determines its state.
STATE_BY_EVENT = {"finish": "finished", "stop": "stopped", "failure": "failed", "start": "interrupted"}


@dataclass(frozen=True)
class Status:
    state: str
    reason: str | None
    step: int
    steps: int | None
    tokens: int
    loss: float | None
    val_loss: float | None
    tokens_per_s: float | None
    seconds_left: float | None  # Training time only, not time in a queue.
    last_checkpoint: str | None
    history: str | None  # The id of the current history.
    set_aside: list[Superseded]


def open_run(path: Path) -> RunFolder:
    run = RunFolder(path.expanduser())
    if not run.identity_file.is_file():
        candidates = [*sorted(run.path.glob("*/run.json"))[:5], *RunFolder.containing(path).path.glob("run.json")]
        suggestion = f" Did you mean {' or '.join(str(file.parent) for file in candidates)}?" if candidates else ""
        raise UserError(f"{path} is not a run folder.{suggestion}")
    return run


def is_live(run: RunFolder) -> bool:
    return is_held(run.lease_file)


def read_status(run: RunFolder) -> Status:
    live, events, checkpoints = is_live(run), run.events(), run.checkpoints()
    older_rows = run.metric_rows(newest_first=True)
    rows = list(islice(older_rows, RECENT_ROWS + 1))[::-1]  # One extra row, to compute differences from.
    last_event: dict[str, Any] = next((event for event in reversed(events) if event["event"] in STATE_BY_EVENT), {})
    if live:
        state, reason = "stopping" if Flags(run.path).stop.exists() else "running", None
    else:
        state, reason = STATE_BY_EVENT.get(last_event.get("event", ""), "not started"), last_event.get("reason")
    step, tokens = _last(rows, "step") or 0, _last(rows, "tokens") or 0
    starts = [event for event in events if event["event"] == "start"]
    steps = _last(starts, "steps") or format1.run_length(run.path, step, tokens)
    # The first row after each start includes compile time, so it is left out of the speed.
    first_steps = {
        next((row["step"] for row in rows if row["step"] > start["step"]), 0) for start in starts[-RECENT_ROWS:]
    }
    training_rows = [row for row in rows[-RECENT_ROWS:] if row["step"] > 0]  # Step 0 is only an evaluation.
    speed_rows = [row for row in training_rows if row["step"] not in first_steps] or training_rows[-1:]
    speed = harmonic_mean([row["perf/tokens_per_s"] for row in speed_rows]) if speed_rows else None
    seconds_left = max(0, steps - step) * _tokens_per_step(rows) / speed if steps and speed else None
    return Status(
        state=state,
        reason=reason,
        step=step,
        steps=steps,
        tokens=tokens,
        loss=_last(rows[-1:], "train/loss"),
        val_loss=next((row["val/loss"] for row in chain(rows[::-1], older_rows) if "val/loss" in row), None),
        tokens_per_s=speed,
        seconds_left=seconds_left if state != "failed" else None,
        last_checkpoint=str(checkpoints[-1]) if checkpoints else None,
        history=lineage.current.id if (lineage := run.lineage()) else None,
        set_aside=list_superseded(run),
    )


def _last(rows: list[dict[str, Any]], key: str) -> Any:
    return next((row[key] for row in reversed(rows) if key in row), None)


def _tokens_per_step(rows: list[dict[str, Any]]) -> float:
    before, last = [{"step": 0, "tokens": 0}, *rows][-2:]
    return float(last["tokens"] - before["tokens"]) / max(1, int(last["step"] - before["step"]))
