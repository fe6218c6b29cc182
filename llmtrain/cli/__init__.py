"""The command line. Each command is a module with `configure` and `run`, and imports torch only inside `run`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from llmtrain.errors import UserError

COMMANDS = ("train", "prepare", "tokenizer", "doctor")


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser("llmtrain", description="Pretrain LLaMA-style language models from raw text.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in argv[:1] if argv[:1] and argv[0] in COMMANDS else COMMANDS:
        module = importlib.import_module(f"llmtrain.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.set_defaults(run=module.run)
        module.configure(command)
    if not argv or argv[0] not in COMMANDS:
        parser.parse_args(argv or ["--help"])
    # Only the command's own parser can take options between its KEY=VALUE arguments.
    args = commands.choices[argv[0]].parse_intermixed_args(argv[1:])

    from llmtrain.monitor.console import show_log

    try:
        with show_log():
            args.run(args)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
