"""Train a model, or resume the run that these settings name. With no settings, run the demo."""

import argparse
import shlex
import textwrap
from typing import TYPE_CHECKING

from llmtrain.cli.settings import add_settings, read_configs
from llmtrain.config.schema import Config
from llmtrain.runtime.imports import large_imports
from llmtrain.storage.redaction import scrub
from llmtrain.training.stopping import listening

if TYPE_CHECKING:
    from llmtrain.training.loop import Outcome

AFTER_THE_DEMO = """
Next, try:
  llmtrain train data.train=FOLDER                 # your own text
  llmtrain train data.train=FOLDER model=125m      # a size of your choice
  torchrun --nproc-per-node 8 -m llmtrain train data.train=FOLDER model=1b
  llmtrain train --cfg job                         # every setting
  llmtrain doctor                                  # what this machine can do"""


def configure(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument("--multirun", "-m", action="store_true", help="train once for each value in KEY=A,B,C")
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the settings and stop; null ones are derived later")
    parser.add_argument("--resolve", action="store_true", help="accepted as in Hydra; --cfg always resolves")


def run(args: argparse.Namespace) -> None:
    configs = read_configs(args, multirun=args.multirun)
    if args.cfg:
        from llmtrain.config.text import to_yaml

        print("---\n".join(map(to_yaml, configs.values())), end="")
        return
    with listening(then_exit=True):
        _train_each(configs)


def _train_each(configs: dict[str, Config]) -> None:
    with large_imports():
        from llmtrain.launch.train import joined, train_watched

    with joined(configs.values()) as world:
        for swept, config in configs.items():
            if swept and world.is_rank_zero:
                print(f"\n=== {scrub(swept)}", flush=True)
            outcome = train_watched(config, world)
            if world.is_rank_zero:
                print(_summary(outcome), flush=True)
            if outcome.interrupted:
                return
        if world.is_rank_zero and outcome.step >= outcome.steps and config.data.train == "demo:shakespeare":
            print(AFTER_THE_DEMO)


def _summary(outcome: "Outcome") -> str:
    from llmtrain.monitor.console import printable

    folder, metrics = shlex.quote(str(outcome.folder)), outcome.metrics
    if outcome.step >= outcome.steps:
        lines = [f"Finished at step {outcome.step}. The run is in {folder}"]
        lines += [] if outcome.trained else ["It had finished already. To train again, give a new run.dir."]
    else:
        how = (
            "The same command resumes it."
            if outcome.stop_reason
            else "Without train.stop_at, the same command resumes it."
        )
        lines = [f"Stopped after step {outcome.step} of {outcome.steps}, and saved in {folder}", how]
    if (loss := metrics.get("val/loss")) is not None:
        bits = metrics.get("val/bits_per_byte")
        lines.append(f"Validation loss {loss:.3f}" + (f" ({bits:.3f} bits per byte)" if bits else ""))
    if outcome.sample:
        lines.append("\nSample:\n" + textwrap.indent(printable(outcome.sample).strip(), "    "))
    return "\n".join(lines)
