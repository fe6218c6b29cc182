"""Train as a Slurm job, which requeues itself until the run is done."""

import argparse
import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from llmtrain.cli.settings import add_settings, read_config
from llmtrain.config.parallel import layout_of
from llmtrain.config.resume import with_resumed_values
from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.recipe import derive_shape
from llmtrain.runs.flags import Flags
from llmtrain.runs.folder import RunFolder
from llmtrain.runs.naming import run_path
from llmtrain.slurm.queue import Submission, check

if TYPE_CHECKING:
    from llmtrain.training.resume.start_point import StartPlan

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the script; read no data and write nothing")


def run(args: argparse.Namespace) -> None:
    from llmtrain.checkpoint.remote import find_run_folder
    from llmtrain.slurm.script import write_script

    config = read_config(args, submitting=True)
    layout_of(config.parallel, config.slurm.ranks, (derive_shape(config, 0) if config.model.dim else config).model)
    run = RunFolder((run_path(config) if args.dry_run else find_run_folder(config)).absolute())
    config = replace(config, run=replace(config.run, dir=str(run.path)))
    script = write_script(config, run.path)
    _describe(config, run)
    if args.dry_run:
        print(script, end="")
        return

    submission, flags, folder = Submission(run.path), Flags(run.path), shlex.quote(str(run.path))
    if job := submission.job():
        raise UserError(f"run.dir: job {job.id} of this run is {job.state.lower()}. To end it: llmtrain stop {folder}")
    check(script)

    with _preflight(config, run) as plan:
        if plan.has_nothing_to_do:
            print(f"The run in {folder} has already finished, at step {plan.state.step}.")
            return
        flags.clear()
        flags.pin(config)
        job_id = submission.submit(script, with_resumed_values(config, plan.inputs.config))
    print(
        f"Submitted job {job_id}, for a run of {plan.inputs.steps:,} steps.\n"
        f"  llmtrain status {folder}\n"
        f"  tail -F {shlex.quote(str(submission.folder / f'{job_id}.log'))}\n"
        f"  llmtrain stop {folder}"
    )


def _describe(config: Config, run: RunFolder) -> None:
    """Print the requested resources, so that the user notices a mistake before the job waits in the queue."""
    slurm, limit = config.slurm, config.slurm.limit_minutes
    ranks = f"{slurm.nodes} x {slurm.gpus_per_node} GPUs" if slurm.gpus_per_node else f"{slurm.nodes} x 1 CPU rank"
    time = f", for {limit // 60:.0f} h {limit % 60:.3g} min at a time" if limit else ""
    log.info("%s run in %s, on %s%s.", "The" if run.has_begun() else "A new", run.path, ranks, time)
    if config.data.train == "demo:shakespeare":
        log.warning("The job trains on the demo text. To use your own, set data.train.")


@contextmanager
def _preflight(config: Config, run: RunFolder) -> Iterator["StartPlan"]:
    """Run the start-up checks that need no compute nodes: the remote, the corpus, the tokenizer and the disk."""
    from llmtrain.checkpoint.models import SINGLE_PROCESS
    from llmtrain.training.resume.leases import acquire_run
    from llmtrain.training.resume.start_point import plan_start
    from llmtrain.training.save_schedule import SaveSchedule
    from llmtrain.training.saver import check_space

    with acquire_run(config, run, SINGLE_PROCESS, verify_tensors=False) as (manager, _claim):
        Flags(run.path).unpin()
        plan, _ = plan_start(config, manager, config.slurm.ranks)
        check_space(plan.inputs.config, SaveSchedule(plan.inputs.config, plan.inputs.steps), plan.state, run)
        yield plan
