"""Estimate a run's size, memory and time, and find the fastest layout that fits. No GPU is needed."""

import argparse
import json
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from llmtrain.cli.settings import add_settings, read_config
from llmtrain.config.describe import counted
from llmtrain.config.schema import Config
from llmtrain.runtime.imports import large_imports

if TYPE_CHECKING:
    from llmtrain.plan.planner import LayoutPlan, RunPlan


def configure(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.epilog = "For example: llmtrain plan model=llama3_8b plan.gpu=h100 plan.gpus=64 train.tokens=3e11"


def run(args: argparse.Namespace) -> None:
    config = _read_config_without_demo(args)
    on_command_line = {setting.lstrip("+").partition("=")[0] for setting in args.settings}

    with large_imports():
        from llmtrain.plan.planner import plan_run

    plan = plan_run(config, fixed={key.removeprefix("parallel.") for key in on_command_line})
    if args.json:
        fields = asdict(plan)
        print(json.dumps(fields.pop("best") | fields))
    else:
        print(_text(plan))


def _read_config_without_demo(args: argparse.Namespace) -> Config:
    """If the settings name a model but no data, ignore the demo's length and context, and assume a large corpus."""
    config = read_config(args)
    if config.data.train != "demo:shakespeare":
        return config
    no_demo = read_config(argparse.Namespace(**vars(args) | {"settings": [*args.settings, "data.train=unread"]}))
    return replace(no_demo, data=replace(no_demo.data, train=None)) if no_demo.model.dim else config


def _text(plan: "RunPlan") -> str:
    from rich.filesize import decimal

    best = plan.best
    active = f" ({plan.active_parameters:,} active per token)" * (plan.active_parameters < plan.parameters)
    categories = ", ".join(f"{category} {size:.2f}" for category, size in best.memory_gib.items())
    lines = {
        "model": f"{plan.parameters:,} parameters{active}: {plan.shape}, "
        f"vocabulary {plan.vocab_size:,}, context {plan.seq_len:,}",
        "length": f"{plan.steps:,} steps of {plan.batch_tokens:,} tokens = {plan.tokens:,}",
        "disk": f"{decimal(plan.checkpoint_bytes)} per checkpoint",
        "GPUs": f"{plan.gpus:,} x {plan.gpu} (plan.gpus, plan.gpu), each with {plan.gpu_memory_gib:g} GiB, "
        f"of which {plan.usable_gib:.1f} are usable",
        "time": f"{_duration(plan.hours)} and {_rounded(plan.gpu_hours)} GPU-hours "
        f"at an assumed MFU of {100 * plan.mfu:g}% (plan.mfu): {_rounded(plan.tokens_per_s)} tokens/s",
        "layout": _layout(best),
        "memory": f"{categories} GiB, each at its own peak",
        "host": f"at least {_rounded(best.host_gib)} GiB of CPU memory per node of {counted(plan.gpus_a_node, 'GPU')}",
    }
    if plan.as_set:
        lines["as set"] = _layout(plan.as_set)
    verdict = (
        f"The fastest layout that fits, for {_launchers(plan)}:\n  {' '.join(best.overrides)}"
        if best.fits
        else "No layout fits. Plan for more GPUs (plan.gpus) or larger ones (plan.gpu), or for a shorter data.seq_len."
    )
    return "\n".join([*(f"{label:<8} {line}" for label, line in lines.items()), *plan.assumed, "", verdict])


def _launchers(plan: "RunPlan") -> str:
    if plan.gpus > plan.gpus_a_node:
        return "`llmtrain submit`"
    launcher = "llmtrain" if plan.gpus == 1 else f"torchrun --nproc-per-node {plan.gpus} -m llmtrain"
    return f"`{launcher} train` or `llmtrain submit`"


def _layout(plan: "LayoutPlan") -> str:
    zero_stage = f", ZeRO stage {plan.zero_stage}" if plan.zero_stage else ""
    return (
        f"{plan.layout}{zero_stage}, micro-batch {plan.micro_batch_size}, "
        f"{plan.recomputation.replace('none', 'no')} activation checkpointing: "
        f"a peak of {plan.peak_gib:.2f} GiB per GPU" + ("" if plan.fits else ", which does not fit")
    )


def _duration(hours: float) -> str:
    units = {"days": hours / 24, "hours": hours, "minutes": 60 * hours}
    return next(
        (f"{_rounded(count)} {unit}" for unit, count in units.items() if count >= 2), f"{3600 * hours:.1f} seconds"
    )


def _rounded(number: float) -> str:
    return f"{float(f'{number:.3g}'):,.15g}"
