"""The command line. Each command is a module with `configure` and `run`, and imports torch only inside `run`."""

import argparse
import errno
import importlib
import io
import os
import sys
from collections.abc import Sequence

from llmtrain import __version__
from llmtrain.errors import UserError
from llmtrain.monitor.console import log_to_console, scrub_stderr
from llmtrain.runtime.launcher import set_env_from_srun

COMMANDS = (
    "train",
    "submit",
    "plan",
    "prepare",
    "tokenizer",
    "status",
    "stop",
    "eval",
    "generate",
    "export",
    "report",
    "doctor",
)
PLUGIN_OPTION_HINT = "This command takes a plug-in as --plugin FILE."
PLUGIN_SETTING_HINT = "This command takes a plug-in as run.plugins=FILE."
# Options that users know from other trainers or other commands, and what to write instead.
HINTS_BY_OPTION = {
    "--plugin": PLUGIN_SETTING_HINT,
    "--plugins": PLUGIN_SETTING_HINT,
    "--resume": "To resume, run the same command again, or give run.dir=RUN.",
    "--dry-run": "`llmtrain train --cfg job` prints the settings, and `llmtrain plan` estimates memory and time.",
}

# File system errors that the user can fix. They are shown without a traceback.
FILE_ADVICE: dict[int | None, str] = {
    errno.EACCES: "Ask its owner for access, or use a path of your own.",
    errno.EPERM: "Ask its owner for access, or use a path of your own.",
    errno.EROFS: "Use a path that you can write to.",
    errno.ENOSPC: "Free some space, and run the command again.",
    errno.EDQUOT: "Free some space, and run the command again.",
    errno.ENAMETOOLONG: "Use a shorter name.",
    errno.ELOOP: "Fix the symbolic link.",
    errno.ENOTDIR: "A part of the path is a file, where a folder is needed.",
    errno.EISDIR: "Give a file instead.",
}


def main(argv: Sequence[str] | None = None) -> int:
    scrub_stderr()
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser("llmtrain", description="Pretrain LLaMA-style language models from raw text.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    has_command = bool(argv) and argv[0] in COMMANDS
    for name in argv[:1] if has_command else COMMANDS:  # Importing only one command starts faster.
        module = importlib.import_module(f"llmtrain.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.set_defaults(run=module.run)
        module.configure(command)
    if not has_command:
        parser.parse_args(argv or ["--help"])
    # Options may come between KEY=VALUE arguments. argparse supports that only in a parser with no subcommands.
    args, unknown = commands.choices[argv[0]].parse_known_intermixed_args(argv[1:])
    if message := _misplaced_plugin_setting(argv, args):
        commands.choices[argv[0]].error(message)
    if unknown:
        commands.choices[argv[0]].error(_unknown_argument(unknown[0], args))
    # By default torch's idle threads busy-wait, which halves the speed on a shared CPU.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may be unable to encode a sample.

    set_env_from_srun()
    try:
        with log_to_console():
            args.run(args)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        if error.errno not in FILE_ADVICE:
            raise
        name = f"{error.filename}: " if error.filename else ""
        print(f"error: {name}{error.strerror}. {FILE_ADVICE[error.errno]}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _misplaced_plugin_setting(argv: Sequence[str], args: argparse.Namespace) -> str | None:
    """Return advice if `run.plugins=` is given to a command without settings, which could mistake it for a path."""
    if "plugin" in args and "settings" not in args:
        for argument in argv:
            if argument.startswith("run.plugins=") and argument != getattr(args, "prompt", None):
                return f"unexpected {argument!r}. {PLUGIN_OPTION_HINT}"
    return None


def _unknown_argument(argument: str, args: argparse.Namespace) -> str:
    if not argument.startswith("-"):
        return f"unexpected {argument!r}." + (" Give a prompt as --prompt TEXT." if "prompt" in args else "")
    option = argument.partition("=")[0]
    if option == "--plugins" and "plugin" in args:
        return f"no option {argument}. {PLUGIN_OPTION_HINT}"
    hint = HINTS_BY_OPTION.get(option, "A setting is written KEY=VALUE, without dashes.")
    return f"no option {argument}." + (f" {hint}" if "settings" in args else "")
