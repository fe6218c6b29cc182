"""The settings of a command: its overrides, over the user's file or else the run's own."""

import shlex
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from llmtrain.config.compose import PRESETS, compose_jobs
from llmtrain.config.fields import walk
from llmtrain.config.overrides import parse_override
from llmtrain.config.own_file import find_yaml
from llmtrain.config.plugins import load_optimizer, load_plugins, optimizer_class
from llmtrain.config.resume import changes_between, missing_plugins, to_saved
from llmtrain.config.schema import Config
from llmtrain.config.validate import refuse
from llmtrain.data.sources.discovery import require_readers
from llmtrain.errors import UserError
from llmtrain.launch.real_urls import with_real_urls
from llmtrain.runs.folder import RunFolder
from llmtrain.runs.naming import kept_apart
from llmtrain.runs.superseded import files_of, logs_of
from llmtrain.slurm.queue import Submission

# A run's own settings file has these too, but they come only from the command.
OF_ONE_START = ("job.minutes=null", "train.stop_at=null", "data.accept_changes=null")
SLURM_CODE = ("slurm.setup", "slurm.python", "slurm.container", "slurm.mounts", "slurm.directives")
LAYOUT = ("parallel.replicate=1", "parallel.tensor=1", "parallel.context=1")


def read_jobs(
    overrides: list[str],
    named: Path | None,
    folder: Path | None = None,
    *,
    multirun: bool = False,
    submitting: bool = False,
) -> dict[str, Config]:
    """Each run of a sweep, by what it sweeps. `named` is the user's file, and `folder` has their presets.

    `submitting` takes the layout from the run's own settings, since its number of ranks comes from there too.
    """
    if named is None:
        file, settings = _implied_file(overrides)
        settings = [*OF_ONE_START, *(() if submitting else LAYOUT), *settings] if file else settings
    elif file := find_yaml(path := (folder or Path()) / named.expanduser()):
        settings = overrides
    else:
        raise UserError(f"There is no file {path} to read the settings from.")
    if file is None:
        return _with_code_loaded(compose_jobs(settings, None, folder, multirun=multirun))

    # A run may be someone else's, so its files name no code and bring no presets.
    run = RunFolder.around(file.parent)
    of_a_run = not named or (file.name == run.config_file.name and run.identity_file.exists())
    foreign = not named and not run.is_ours()
    resets = ["run.plugins=null"] * of_a_run + [f"{key}=null" for key in SLURM_CODE if foreign and not submitting]
    jobs = compose_jobs([*resets, *settings], file, folder or (PRESETS if of_a_run else None), multirun=multirun)
    for swept, job in jobs.items():
        is_own = not named and job.run.dir and Path(job.run.dir).expanduser().resolve() == run.path.resolve()
        if is_own and (lineage := run.lineage()):
            refuse(missing_plugins(job, lineage.current.settings))
        if foreign:
            _refuse_slurm_code(job, file, overrides)
        given = _asked_for(job, run, overrides) if is_own else job.given_keys()
        jobs[swept] = replace(with_real_urls(job, run.path), given=given)
    return _with_code_loaded(jobs, _typed_optimizers(overrides, multirun) if of_a_run else None)


def _with_code_loaded(jobs: dict[str, Config], optimizers: Container[str] | None = None) -> dict[str, Config]:
    """If `optimizers` is given, no other may be imported from outside torch."""
    for job in jobs.values():
        load_plugins(job)
        if optimizers is None or job.optim.name in optimizers:
            load_optimizer(job.optim.name)
        elif "." in job.optim.name:
            optimizer_class(job.optim.name)
        require_readers(job.data)
    return kept_apart(jobs)


def _refuse_slurm_code(job: Config, file: Path, overrides: list[str]) -> None:
    typed = _typed_keys(overrides)
    if found := [f"{key}={value!r}" for key, _, value in walk(job) if key in SLURM_CODE and value and key not in typed]:
        raise UserError(
            f"{file} was not written here by you, and would have the job run {', '.join(found)}. "
            f"If you trust that, add --config {shlex.quote(str(file))}. Otherwise set those keys yourself, or to null."
        )


def _typed_keys(overrides: list[str]) -> list[str]:
    return [override.lstrip("+~").partition("=")[0] for override in overrides]


def _typed_optimizers(overrides: list[str], multirun: bool) -> list[str]:
    assignments = (parse_override(each, multirun) for each in overrides)
    return [name for each in assignments if each.key == "optim.name" for name in each.values]


def _asked_for(job: Config, run: RunFolder, settings: list[str]) -> frozenset[str]:
    """What is typed, or edited in the run's own file. The rest of that file is stale if the remote is ahead."""
    if (lineage := run.lineage()) is None:
        return job.given_keys()
    named = _typed_keys(settings)
    named += [change.key for change in changes_between(lineage.current.settings, to_saved(job))]
    related = (key for key in job.given_keys() for name in named if _is_within(key, name) or _is_within(name, key))
    return frozenset(related)


def _is_within(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")


def _implied_file(settings: list[str]) -> tuple[Path | None, list[str]]:
    """Without `data.train`, a named run takes its own settings, and a branch takes its parent's."""
    given = {key.lstrip("+"): value for key, _, value in (setting.partition("=") for setting in settings)}
    if given.keys() & {"data.train", "experiment"}:
        return None, settings
    if "run.dir" in given:
        run = RunFolder(Path(given["run.dir"]).expanduser())
        if (history := given.get("checkpoint.history")) and (file := files_of(run, history).config_file).exists():
            return file, settings
        started, submitted = run.latest_config_file(), Submission(run.path).config_file
        for file in (started, submitted) if run.has_begun() else (submitted, started):
            if file.exists() and (run.identity_file.exists() or run.has_begun()):
                return file, settings
        if (remote := given.get("checkpoint.remote", "null").strip("'\"")) != "null":
            from llmtrain.checkpoint.remote import config_of

            if copy := config_of(remote, run.path, history):
                return copy, settings
    if (parent := given.get("train.branch_from")) and (file := logs_of(Path(parent)).config_file).exists():
        return file, ["train.init_from=null", *settings]
    return None, settings
