"""The arguments of every command that takes settings."""

import argparse
from pathlib import Path

from llmtrain.config.schema import Config
from llmtrain.errors import UserError

YAML = (".yaml", ".yml")


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="such as data.train=FOLDER or model=125m")
    parser.add_argument("--config", "--config-name", "-cn", metavar="FILE", help="your own YAML file of settings")
    parser.add_argument(
        "--config-dir", "--config-path", "-cd", "-cp", metavar="FOLDER", help="where that file and your presets are"
    )


def read_config(args: argparse.Namespace) -> Config:
    return read_configs(args, multirun=False)[0]


def read_configs(args: argparse.Namespace, *, multirun: bool) -> list[Config]:
    from llmtrain.config.compose import compose_jobs
    from llmtrain.runs.naming import kept_apart

    folder = Path(args.config_dir).expanduser() if args.config_dir else None
    if folder and not folder.is_dir():
        raise UserError(f"--config-dir: there is no folder {folder}.")
    file = None
    if args.config:
        named = (folder or Path()) / Path(args.config).expanduser()
        file = next((path for path in (named, *(Path(f"{named}{end}") for end in YAML)) if path.is_file()), None)
        if file is None:
            raise UserError(f"--config: there is no file {named}.")
    return kept_apart(compose_jobs(args.settings, file, folder, multirun=multirun))
