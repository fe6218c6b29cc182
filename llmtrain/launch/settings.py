"""Read a command's settings, and import the plug-ins and the optimizer that they name.

The overrides apply on top of the user's file. If there is no file and no `data.train`, they apply on top of the stored
config of the run that the command resumes or branches from.

A run folder is untrusted input. Code that its stored config names is imported only if the command names it too.
"""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llmtrain.config.compose import PRESETS, compose_jobs
from llmtrain.config.data import require_readers
from llmtrain.config.fields import walk
from llmtrain.config.overrides import parse_override
from llmtrain.config.plugins import load_optimizer, load_plugins, optimizer_class
from llmtrain.config.resume import Settings, changes_between, missing_plugins, to_saved
from llmtrain.config.schema import Config
from llmtrain.config.user_file import find_yaml
from llmtrain.config.validate import raise_problems
from llmtrain.errors import UserError
from llmtrain.launch.unredact import unredact_urls
from llmtrain.runs.folder import RunFolder
from llmtrain.runs.naming import separate_sweep_jobs
from llmtrain.runs.superseded import files_of, logs_of
from llmtrain.slurm.queue import Submission

# These settings apply to a single start, so their values in a stored config are ignored.
RESET_PER_START = ("job.minutes=null", "train.stop_at=null", "data.accept_changes=null")
RESET_PARALLELISM = ("parallel.replicate=1", "parallel.tensor=1", "parallel.context=1")
EXECUTED_BY_SLURM = ("slurm.setup", "slurm.python", "slurm.container", "slurm.mounts", "slurm.directives")

Jobs = dict[str, Config]


@dataclass(frozen=True)
class Command:
    overrides: list[str]
    preset_folder: Path | None
    multirun: bool
    submitting: bool

    def values(self) -> dict[str, list[Any]]:
        return dict(parse_override(override, self.multirun) for override in self.overrides)

    def compose(self, file: Path | None) -> Jobs:
        jobs = compose_jobs(self.overrides, file, self.preset_folder, multirun=self.multirun)
        if file is None:
            return jobs
        return {label: unredact_urls(job, RunFolder.containing(file.parent).path) for label, job in jobs.items()}

    def compose_untrusted(self, file: Path, *resets: str) -> Jobs:
        """Ignore the plug-ins that a run's config names, and any presets in the run's folder."""
        overrides = ["run.plugins=null", *resets, *self.overrides]
        return replace(self, overrides=overrides, preset_folder=self.preset_folder or PRESETS).compose(file)


def read_jobs(
    overrides: list[str],
    config_file: Path | None,
    preset_folder: Path | None = None,
    *,
    multirun: bool = False,
    submitting: bool = False,
) -> Jobs:
    """Return the settings of each run, keyed as in `compose_jobs`. `submitting` is true for a Slurm submission."""
    command = Command(overrides, preset_folder, multirun, submitting)
    raw_values = {key.lstrip("+"): value for key, _, value in (override.partition("=") for override in overrides)}
    sets_data = "data.train" in raw_values or "experiment" in raw_values
    if config_file:
        if not (file := find_yaml(path := (preset_folder or Path()) / config_file.expanduser())):
            raise UserError(f"There is no file {path} to read the settings from.")
        run = RunFolder.containing(file.parent)
        trusted = not (file.name == run.config_file.name and run.identity_file.exists())
        jobs = command.compose(file) if trusted else command.compose_untrusted(file)
    elif not sets_data and (file := _config_of_run_dir(raw_values)):
        trusted, jobs = False, _compose_from_stored_config(command, file)
    elif not sets_data and (file := _config_of_parent_run(raw_values)):
        trusted, jobs = False, _compose_from_stored_config(command, file, "train.init_from=null")
    else:
        trusted, jobs = True, command.compose(None)

    for job in jobs.values():
        load_plugins(job)
        if trusted or job.optim.name in command.values().get("optim.name", ()):
            load_optimizer(job.optim.name)
        elif "." in job.optim.name:
            optimizer_class(job.optim.name)  # Refuses an import path outside torch.optim.
        require_readers(job.data)
    return separate_sweep_jobs(jobs)


def _config_of_run_dir(raw_values: dict[str, str]) -> Path | None:
    """The stored config of the run that `run.dir` names, from its folder or else from its remote."""
    if "run.dir" not in raw_values:
        return None
    run = RunFolder(Path(raw_values["run.dir"]).expanduser())
    if (history := raw_values.get("checkpoint.history")) and (file := files_of(run, history).config_file).exists():
        return file
    run_config, submitted_config = run.latest_config_file(), Submission(run.path).config_file
    for file in (run_config, submitted_config) if run.has_begun() else (submitted_config, run_config):
        if file.exists() and (run.identity_file.exists() or run.has_begun()):
            return file
    if (remote := raw_values.get("checkpoint.remote", "null").strip("'\"")) == "null":
        return None
    from llmtrain.checkpoint.remote import download_config

    return download_config(remote, run.path, history)


def _config_of_parent_run(raw_values: dict[str, str]) -> Path | None:
    parent = raw_values.get("train.branch_from")
    return file if parent and (file := logs_of(Path(parent)).config_file).exists() else None


def _compose_from_stored_config(command: Command, file: Path, *resets: str) -> Jobs:
    """Apply the overrides to a run's stored config. It is untrusted, because the user did not name `file`."""
    run = RunFolder.containing(file.parent)
    resets += RESET_PER_START
    if not command.submitting:  # A submission reuses the stored number of GPUs, and so the stored parallelism too.
        resets += RESET_PARALLELISM
        # Training in someone else's run, or in a copy, can mark the run as made by this user. A later submission would
        # then trust the stored shell commands, so drop them now.
        if not run.made_by_this_user():
            resets += tuple(f"{key}=null" for key in EXECUTED_BY_SLURM)
    jobs = command.compose_untrusted(file, *resets)
    for label, job in jobs.items():
        resuming = job.run.dir and Path(job.run.dir).expanduser().resolve() == run.path.resolve()
        if resuming and (lineage := run.lineage()):
            raise_problems(missing_plugins(job, lineage.current.settings))
            jobs[label] = replace(job, given=_keys_set_by_user(job, lineage.current.settings, command))
        if not run.made_by_this_user():
            _refuse_stored_slurm_code(job, file, command)
    return jobs


def _keys_set_by_user(job: Config, saved: Settings, command: Command) -> frozenset[str]:
    """Return the keys that are on the command line, or that the user edited in the run's config.

    The config's other values do not count as set. The remote may have a newer checkpoint with different settings, and
    these older values must not override them.
    """
    changed = [*command.values(), *(change.key for change in changes_between(saved, to_saved(job)))]
    return frozenset(key for key in job.given_keys() if any(_overlap(key, other) for other in changed))


def _overlap(key: str, other: str) -> bool:
    """Whether two keys are equal, or one is inside the other."""
    return f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.")


def _refuse_stored_slurm_code(job: Config, file: Path, command: Command) -> None:
    not_given = set(EXECUTED_BY_SLURM) - command.values().keys()
    if untrusted := [f"{key}={value!r}" for key, _, value in walk(job) if key in not_given and value]:
        raise UserError(
            f"{file} is a copy, or belongs to someone else, and would make the job run {', '.join(untrusted)}. "
            f"If you trust that, add --config {shlex.quote(str(file))}. Otherwise set those keys yourself, or to null."
        )
