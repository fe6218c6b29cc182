"""Work out a run's size, memory and time, and the fastest layout that fits. No GPU is needed."""

import argparse
import json
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from llmtrain.cli.settings import add_settings, read_config
from llmtrain.config.schema import Config
from llmtrain.runtime.imports import large_imports

if TYPE_CHECKING:
    from llmtrain.plan.estimate import Arrangement, Estimate


def configure(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.epilog = "For example: llmtrain plan model=llama3_8b plan.gpu=h100 plan.gpus=64 train.tokens=3e11"


def run(args: argparse.Namespace) -> None:
    config = _without_the_demo(args)
    typed = {setting.lstrip("+").partition("=")[0] for setting in args.settings}

    with large_imports():
        from llmtrain.plan.estimate import estimate

    found = estimate(config, held={key.removeprefix("parallel.") for key in typed})
    if args.json:
        facts = asdict(found)
        print(json.dumps(facts.pop("best") | facts))
    else:
        print(_text(found))


def _without_the_demo(args: argparse.Namespace) -> Config:
    """A model named with no data is to be planned for a real corpus, not with the demo's length and context."""
    config = read_config(args)
    if config.data.train != "demo:shakespeare":
        return config
    own = read_config(argparse.Namespace(**vars(args) | {"settings": [*args.settings, "data.train=unread"]}))
    return replace(own, data=replace(own.data, train=None)) if own.model.dim else config


def _text(found: "Estimate") -> str:
    from rich.filesize import decimal

    best = found.best
    active = f" ({found.active_parameters:,} for a token)" * (found.active_parameters < found.parameters)
    parts = ", ".join(f"{part} {size:.2f}" for part, size in best.memory_gib.items())
    lines = {
        "model": f"{found.parameters:,} parameters{active}: {found.shape}, "
        f"vocabulary {found.vocab_size:,}, context {found.seq_len:,}",
        "length": f"{found.steps:,} steps of {found.batch_tokens:,} tokens = {found.tokens:,}",
        "disk": f"{decimal(found.checkpoint_bytes)} a checkpoint",
        "GPUs": f"{found.gpus:,} x {found.gpu} (plan.gpus, plan.gpu), each with {found.gpu_memory_gib:g} GiB, "
        f"of which {found.usable_gib:.1f} are counted on",
        "time": f"{_duration(found.hours)} and {_rounded(found.gpu_hours)} GPU-hours "
        f"at an assumed MFU of {100 * found.mfu:g}% (plan.mfu): {_rounded(found.tokens_per_s)} tokens/s",
        "layout": _layout(best),
        "parts": f"{parts} GiB, each at its largest",
        "host": f"at least {_rounded(best.host_gib)} GiB of memory on a node of {found.gpus_a_node}",
    }
    if found.as_set:
        lines["as set"] = _layout(found.as_set)
    verdict = (
        f"The fastest layout that fits, for {_launchers(found)}:\n  {' '.join(best.overrides)}"
        if best.fits
        else "No layout fits. Plan for more GPUs (plan.gpus) or larger ones (plan.gpu), or for a shorter data.seq_len."
    )
    return "\n".join([*(f"{label:<8} {line}" for label, line in lines.items()), *found.assumed, "", verdict])


def _launchers(found: "Estimate") -> str:
    if found.gpus > found.gpus_a_node:
        return "`llmtrain submit`"
    here = "llmtrain" if found.gpus == 1 else f"torchrun --nproc-per-node {found.gpus} -m llmtrain"
    return f"`{here} train` or `llmtrain submit`"


def _layout(chosen: "Arrangement") -> str:
    return (
        f"{chosen.layout}, micro-batch {chosen.micro_batch_size}, {chosen.recomputation.replace('none', 'no')} "
        f"recomputation: a peak of {chosen.peak_gib:.2f} GiB a GPU{', which is too much' * (not chosen.fits)}"
    )


def _duration(hours: float) -> str:
    units = {"days": hours / 24, "hours": hours, "minutes": 60 * hours}
    return next(
        (f"{_rounded(count)} {unit}" for unit, count in units.items() if count >= 2), f"{3600 * hours:.1f} seconds"
    )


def _rounded(number: float) -> str:
    return f"{float(f'{number:.3g}'):,.15g}"
