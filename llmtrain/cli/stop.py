"""Tell a run to save and stop, from any machine that can write to its folder. Its Slurm job is not requeued."""

import argparse
import time
from pathlib import Path

from llmtrain.errors import UserError
from llmtrain.runs.flags import Flags
from llmtrain.runs.status import is_live, open_run, read_status
from llmtrain.slurm.queue import Submission, cancel

POLL_S = 1.0


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN", help="the run's folder")
    parser.add_argument("--wait", action="store_true", help="wait until the run has stopped")


def run(args: argparse.Namespace) -> None:
    run = open_run(args.folder)
    submission = Submission(run.path)
    live = is_live(run)
    if live or submission.id_file.exists():  # Check the file, since this machine may have no access to Slurm.
        try:
            Flags(run.path).stop.touch()
        except OSError as error:
            raise UserError(f"Cannot write to {run.path}: {error.strerror}. Only its owner can stop a run.") from None
    if live:
        print("The run will save and stop after the current step.", flush=True)
    elif job := submission.job():
        cancel(job)
        print(f"Cancelled job {job.id}, which was not training.", flush=True)
    else:
        print("The run is not training.")
    if args.wait:
        while is_live(run) or submission.job():
            time.sleep(POLL_S)
        status = read_status(run)
        print(f"At step {status.step}: {status.state}.")
