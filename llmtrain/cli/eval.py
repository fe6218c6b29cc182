"""Measure a model's loss, perplexity and bits per byte on data.val, or else on its run's validation set."""

import argparse
from typing import TYPE_CHECKING

import msgspec

from llmtrain.cli.settings import add_plugin_option, add_settings, load_plugin_option, read_config
from llmtrain.errors import UserError
from llmtrain.runtime.imports import large_imports

if TYPE_CHECKING:
    from llmtrain.training.evaluate import Score

PLACEHOLDER = "unused"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder, a checkpoint, a Hugging Face folder or Hub name")
    add_settings(parser)
    add_plugin_option(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    # Without data.train, the demo's settings would apply. These placeholders select the defaults for a trained model.
    args.settings[:0] = [f"data.train={PLACEHOLDER}", f"train.init_from={PLACEHOLDER}"]
    config = read_config(args)
    if config.data.train != PLACEHOLDER and not config.data.val:
        raise UserError("data.train: eval reads data.val. Give the text as data.val=FILE.")

    with large_imports():
        from llmtrain.runtime.world import join_world
        from llmtrain.training.evaluate import overall
        from llmtrain.training.evaluate_stored import evaluate_stored

    load_plugin_option(args)
    with join_world() as world:
        scores = evaluate_stored(args.model, config, world)
    if not world.is_rank_zero:
        return
    total = overall(scores)
    if args.json:
        sources = {name: score.as_dict() for name, score in scores.items()}
        print(msgspec.json.encode(total.as_dict() | {"sources": sources}).decode())
        return
    if len(scores) > 1:
        print("\n".join(f"{name}: {_format(score)}" for name, score in scores.items()), end="\nAll: ")
    print(_format(total))


def _format(score: "Score") -> str:
    bits = f", {score.bits_per_byte:.4f} bits per byte" if score.bits_per_byte is not None else ""
    return f"loss {score.loss:.4f}, perplexity {score.perplexity:.2f}{bits}, on {score.targets:,} tokens"
