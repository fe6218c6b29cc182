"""Train a model, or resume the run that has these settings. With no settings, run the demo."""

import argparse
import shlex
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from llmtrain.cli.settings import add_settings, read_configs
from llmtrain.config.fields import as_list
from llmtrain.config.plugins import plugins_needed_by
from llmtrain.config.schema import Config
from llmtrain.monitor.console import printable
from llmtrain.runs.folder import RunFolder
from llmtrain.runtime.imports import large_imports
from llmtrain.storage.redaction import scrub
from llmtrain.training.stopping import handling_signals

if TYPE_CHECKING:
    from llmtrain.training.loop import TrainResult

AFTER_THE_DEMO = """\
  llmtrain train data.train=FOLDER                 # your own text
  llmtrain train data.train=FOLDER model=125m      # a size of your choice
  torchrun --nproc-per-node 8 -m llmtrain train data.train=FOLDER model=1b
  llmtrain train --cfg job                         # every setting
  llmtrain doctor                                  # what this machine can do"""


def configure(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument("--multirun", "-m", action="store_true", help="train once for each value in KEY=A,B,C")
    parser.add_argument(
        "--cfg", "-c", choices=["job"], help="print the settings and exit; derived settings show as null"
    )
    parser.add_argument("--resolve", action="store_true", help="has no effect: --cfg always resolves interpolations")


def run(args: argparse.Namespace) -> None:
    configs = read_configs(args, multirun=args.multirun)
    if args.cfg:
        from llmtrain.config.dump import to_yaml

        print("---\n".join(map(to_yaml, configs.values())), end="")
        return
    with handling_signals(then_exit=True):
        _train_each(configs)


def _train_each(configs: dict[str, Config]) -> None:
    with large_imports():
        from llmtrain.launch.train import process_group, train_with_watchdog

    with process_group(configs.values()) as world:
        for label, config in configs.items():
            if label and world.is_rank_zero:
                print(f"\n=== {scrub(label)}", flush=True)
            result = train_with_watchdog(config, world)
            if world.is_rank_zero:
                print(_summary(result), flush=True)
            if result.interrupted:
                return
        if world.is_rank_zero and result.step >= result.steps and (commands := _next_commands(config, result.folder)):
            print("\nNext, try:", *commands, sep="\n")


def _next_commands(config: Config, folder: Path) -> list[str]:
    """The commands to suggest after a run that has plug-in layers or that trained on the demo's text."""
    from llmtrain.config.compose import PRESETS, compose

    commands = []
    if plugins := as_list(config.run.plugins):
        # The stored config also has the layers that the run inherited from another model.
        model = compose(file=RunFolder(folder).config_file, folder=PRESETS).model
        if options := [word for plugin in plugins_needed_by(model, plugins) for word in ("--plugin", plugin)]:
            commands = [f"  llmtrain {name} {shlex.join([str(folder), *options])}" for name in ("generate", "report")]
    return [*commands, AFTER_THE_DEMO] if config.data.train == "demo:shakespeare" else commands


def _summary(result: "TrainResult") -> str:
    folder, metrics = shlex.quote(str(result.folder)), result.metrics
    if result.step >= result.steps:
        lines = [f"Finished at step {result.step}. The run is in {folder}"]
        lines += [] if result.trained else ["It had already finished. To train again, give a new run.dir."]
    else:
        how = "The same command resumes it." if result.stop_reason else "To resume it, leave out train.stop_at."
        lines = [f"Stopped after step {result.step} of {result.steps}, and saved in {folder}", how]
    if (loss := metrics.get("val/loss")) is not None:
        bits = metrics.get("val/bits_per_byte")
        lines.append(f"Validation loss {loss:.3f}" + (f" ({bits:.3f} bits per byte)" if bits else ""))
    if result.sample:
        lines.append("\nSample:\n" + textwrap.indent(printable(result.sample).strip(), "    "))
    return "\n".join(lines)
