"""The arguments that several commands share."""

import argparse
from pathlib import Path

from llmtrain.config.plugins import import_plugins
from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.runtime.imports import large_imports


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="such as data.train=FOLDER or model=125m")
    parser.add_argument(
        "--config", "--config-name", "-cn", action="append", metavar="FILE", help="your own YAML file of settings"
    )
    parser.add_argument(
        "--config-dir",
        "--config-path",
        "-cd",
        "-cp",
        metavar="FOLDER",
        help="the folder with the --config file and your presets",
    )


def add_plugin_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="FILE",
        help="a Python file or module that registers the model's custom layers; may be repeated",
    )


def load_plugin_option(args: argparse.Namespace) -> None:
    with large_imports():
        import_plugins(args.plugin, "--plugin")


def read_config(args: argparse.Namespace, *, submitting: bool = False) -> Config:
    return read_configs(args, multirun=False, submitting=submitting)[""]


def read_configs(args: argparse.Namespace, *, multirun: bool, submitting: bool = False) -> dict[str, Config]:
    from llmtrain.launch.settings import read_jobs

    folder = Path(args.config_dir).expanduser() if args.config_dir else None
    if folder and not folder.is_dir():
        raise UserError(f"--config-dir: there is no folder {folder}.")
    if len(files := args.config or []) > 1:
        raise UserError("--config: give one file. Its `defaults` list can include others.")
    file = Path(files[0]) if files else None
    return read_jobs(args.settings, file, folder, multirun=multirun, submitting=submitting)
