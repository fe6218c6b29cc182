"""Show a run's state, step, loss, speed, time left, last checkpoint, and earlier histories to return to."""

import argparse
import json
import shlex
from dataclasses import asdict, replace
from pathlib import Path

from rich.filesize import decimal

from llmtrain.config.describe import counted
from llmtrain.monitor.console import duration, printable
from llmtrain.runs.status import Status, open_run, read_status
from llmtrain.runs.superseded import Superseded
from llmtrain.slurm.queue import QueuedJob, Submission

STATE_BY_SLURM_STATE = {"PENDING": "queued", "CONFIGURING": "starting", "RUNNING": "starting"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN", help="the run's folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    run = open_run(args.folder)
    status, job = read_status(run), Submission(run.path).job()
    if job and job.state in STATE_BY_SLURM_STATE and status.state not in ("running", "stopping"):
        is_exiting = job.state == "RUNNING" and status.state == "finished"
        status = status if is_exiting else replace(status, state=STATE_BY_SLURM_STATE[job.state], reason=None)
    if args.json:
        print(json.dumps(asdict(status) | {"slurm": job and asdict(job)}))
        return
    for label, line in _lines(status, job).items():
        if line:
            print(f"{label:<11} {printable(line)}")
    for history in status.set_aside:
        print(f"{'set aside':<11} {printable(_describe(history))}")
    if any(history.reason for history in status.set_aside):
        print(f"\nTo return to one: llmtrain train {shlex.quote(f'run.dir={run.path}')} checkpoint.history=ID")


def _describe(history: Superseded) -> str:
    names = [Path(path).name for path in history.checkpoints]
    parts = [
        f"a run of {counted(history.steps, 'step')}" if history.steps else None,
        f"{counted(len(names), 'checkpoint')} up to {names[-1]}" if names else "no checkpoint of its own",
        decimal(history.bytes),
    ]
    return history.id + (f" ({history.reason})" if history.reason else "") + ": " + ", ".join(filter(None, parts))


def _lines(status: Status, job: QueuedJob | None) -> dict[str, str | None]:
    losses = {"{:.3f}": status.loss, "validation {:.3f}": status.val_loss}
    return {
        "state": status.state + (f": {status.reason}" if status.reason else ""),
        "slurm": f"job {job.id}, {job.state.lower()} ({job.reason})".removesuffix(" (None)") if job else None,
        "step": f"{status.step:,}" + (f" of {status.steps:,}" if status.steps else "") + f", {status.tokens:,} tokens",
        "loss": ", ".join(form.format(loss) for form, loss in losses.items() if loss is not None),
        "speed": f"{status.tokens_per_s:,.0f} tokens/s" if status.tokens_per_s else None,
        "time left": duration(status.seconds_left) if status.seconds_left else None,
        "checkpoint": status.last_checkpoint or "none",
        "history": status.history if status.set_aside else None,
    }
