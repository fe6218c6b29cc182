"""The arguments of every command that takes settings."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from llmtrain.config.schema import Config
from llmtrain.errors import UserError

if TYPE_CHECKING:
    from llmtrain.runs.folder import RunFolder

# A run's own settings file has these too, but they come only from the command.
OF_ONE_START = ("job.minutes=null", "train.stop_at=null", "data.accept_changes=null")
LAYOUT = ("parallel.replicate=1", "parallel.tensor=1", "parallel.context=1")


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="such as data.train=FOLDER or model=125m")
    parser.add_argument(
        "--config", "--config-name", "-cn", action="append", metavar="FILE", help="your own YAML file of settings"
    )
    parser.add_argument(
        "--config-dir", "--config-path", "-cd", "-cp", metavar="FOLDER", help="where that file and your presets are"
    )


def read_config(args: argparse.Namespace, *, keep_layout: bool = False) -> Config:
    return read_configs(args, multirun=False, keep_layout=keep_layout)[""]


def read_configs(args: argparse.Namespace, *, multirun: bool, keep_layout: bool = False) -> dict[str, Config]:
    """`keep_layout` is for a command that also takes its number of ranks from the run's own settings."""
    from llmtrain.cli.real_urls import with_real_urls
    from llmtrain.config.compose import compose_jobs
    from llmtrain.config.own_file import find_yaml
    from llmtrain.runs.folder import RunFolder
    from llmtrain.runs.naming import kept_apart

    folder = Path(args.config_dir).expanduser() if args.config_dir else None
    if folder and not folder.is_dir():
        raise UserError(f"--config-dir: there is no folder {folder}.")
    settings = args.settings
    if not args.config:
        file, settings = _implied_file(settings)
        if file:
            settings = [*OF_ONE_START, *(() if keep_layout else LAYOUT), *settings]
    elif len(args.config) > 1:
        raise UserError("--config: give one file. Its `defaults` list can name others.")
    else:
        named = (folder or Path()) / Path(args.config[0]).expanduser()
        if (file := find_yaml(named)) is None:
            raise UserError(f"--config: there is no file {named}.")
    jobs = compose_jobs(settings, file, folder, multirun=multirun)
    if file:
        run = RunFolder.around(file.parent)
        for swept, job in jobs.items():
            is_own = not args.config and job.run.dir and Path(job.run.dir).expanduser().resolve() == run.path.resolve()
            given = _asked_for(job, run, args.settings) if is_own else job.given_keys()
            jobs[swept] = replace(with_real_urls(job, run.path), given=given)
    return kept_apart(jobs)


def _asked_for(job: Config, run: "RunFolder", settings: list[str]) -> frozenset[str]:
    """What is typed, or edited in the run's own file. The rest of that file is stale if the remote is ahead."""
    from llmtrain.config.resume import changes_between, to_saved

    if (lineage := run.lineage()) is None:
        return job.given_keys()
    named = [setting.lstrip("+~").partition("=")[0] for setting in settings]
    named += [change.key for change in changes_between(lineage.current.settings, to_saved(job))]
    related = (key for key in job.given_keys() for name in named if _is_within(key, name) or _is_within(name, key))
    return frozenset(related)


def _is_within(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")


def _implied_file(settings: list[str]) -> tuple[Path | None, list[str]]:
    """Without `data.train`, a named run takes its own settings, and a branch takes its parent's."""
    from llmtrain.runs.folder import RunFolder
    from llmtrain.runs.superseded import files_of, logs_of
    from llmtrain.slurm.queue import Submission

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
