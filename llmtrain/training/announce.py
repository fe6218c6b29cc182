"""The start-up banner, and the other messages before a run's first step."""

import logging
import shlex
from dataclasses import replace

from rich.filesize import decimal

from llmtrain.checkpoint.manager import CheckpointManager
from llmtrain.config.describe import counted, describe_shape
from llmtrain.config.parallel import layout_of
from llmtrain.config.plugins import warn_about_unused_plugins
from llmtrain.config.schema import Config
from llmtrain.data import Stream
from llmtrain.data.sources.paths import DEMO
from llmtrain.hf.config import exports_as
from llmtrain.memory.auto_batch import uses_fsdp
from llmtrain.model.size import size_of, state_bytes
from llmtrain.optim.schedule import lr_multiplier
from llmtrain.runs.folder import RunFolder
from llmtrain.runs.naming import siblings
from llmtrain.runtime.device import device_name
from llmtrain.step.settings import RuntimeSettings
from llmtrain.training.resume.start_point import StartPlan

log = logging.getLogger(__name__)

SCHEDULE_KEYS = ("lr", "schedule", "warmup_steps", "decay_fraction", "final_lr_fraction")
MAX_LR_JUMP = 2  # Warn if the learning rate rises by more than this factor.


def announce(plan: StartPlan, stream: Stream, runtime: RuntimeSettings, manager: CheckpointManager) -> None:
    run, world = manager.run, manager.world
    config, state, model = plan.inputs.config, plan.state, plan.inputs.config.model
    vocab_size, batch = config.tokenizer.vocab_size, config.train.batch_tokens
    remaining_tokens = (plan.inputs.steps - state.step) * batch
    tokens, tokens_by_source = state.tokens + remaining_tokens, stream.tokens_after(remaining_tokens)
    sources = [
        f"{name}: {_abbreviate(size)} tokens, {tokens_by_source[name] / size:.3g} epochs"
        + (f", {tokens_by_source[name] / tokens:.0%} of the run" if len(tokens_by_source) > 1 else "")
        for name, size in plan.inputs.epoch_tokens.items()
    ]
    ranks = f"{world.size} ranks ({layout_of(config.parallel, world.size)}) on " if world.size > 1 else ""
    origin = f", resuming after step {state.step}" if plan.history else f", branching from {plan.checkpoint}"
    compute = [
        str(runtime.dtype).removeprefix("torch."),
        f"`{runtime.attention}` attention backend",
        "compiled" if runtime.compile else "eager",
        *(["CUDA graphs"] if runtime.cuda_graphs else []),
        *([f"{runtime.recomputation} activation checkpointing"] if runtime.recomputation != "none" else []),
        *(["FP8"] if config.parallel.fp8 else []),
        *(["CPU offload"] if config.parallel.offload else []),
    ]
    lines = {
        "run": f"{run.path}" + (origin if state.step else ""),
        "model": f"{_abbreviate(size_of(config).parameters)} parameters: {describe_shape(model)}, "
        f"vocabulary {vocab_size:,}, context {config.data.seq_len:,}",
        "length": f"{counted(plan.inputs.steps, 'step')} of {batch:,} tokens = {_abbreviate(tokens)}",
        "recipe": f"{config.optim.name} with learning rate {config.optim.lr:g}, {config.optim.schedule} schedule",
        "data": "; ".join(sources),
        "layout": f"{ranks}{device_name(world.device)}, micro-batch {runtime.micro_batch_size}, "
        + counted(runtime.accumulation_steps, "accumulation step")
        + (f", ZeRO stage {runtime.zero_stage}" if uses_fsdp(config, world.size) else ""),
        "compute": ", ".join(compute),
        "export": exports_as(model),
        "disk": f"{decimal(state_bytes(config))} per checkpoint, {decimal(run.free_bytes())} free",
    }
    if config.data.train == DEMO:
        lines["data"] += " of the demo's text. To use your own, set data.train."
    if manager.remote:
        lines["remote"] = manager.remote.display_url
    if plan.changes:
        lines["changed"] = "; ".join(map(str, plan.changes)) + f" (since step {state.step})"
    for label, line in lines.items():
        log.info("%-8s %s", label, line)
    warn_about_unused_plugins(config)
    _warn_if_learning_rate_jumps(plan)
    if runtime.compile and state.step < plan.inputs.steps:
        log.info("The first step compiles, which can take a minute.")


def _warn_if_learning_rate_jumps(plan: StartPlan) -> None:
    """The learning rate jumps when a run continues from a checkpoint that was saved after the decay began."""
    saved, step, optim = plan.saved, plan.state.step, plan.inputs.config.optim
    if not (saved and saved.steps and (optim.warmup_steps or 0) < step < plan.inputs.steps):
        return
    saved_optim = replace(optim, **{key: saved.settings[f"optim.{key}"] for key in SCHEDULE_KEYS})
    old_lr = saved_optim.lr * lr_multiplier(saved_optim, step, saved.steps)
    if (new_lr := optim.lr * lr_multiplier(optim, step + 1, plan.inputs.steps)) > MAX_LR_JUMP * old_lr:
        advice = "To avoid that, start from a checkpoint before the decay, or lower optim.lr."
        log.warning(
            "The learning rate climbs from %.2g to %.2g, which can raise the loss at first. %s", old_lr, new_lr, advice
        )


def mention_similar_run(user_config: Config) -> None:
    """Tell the user about an earlier run with similar settings, in case they meant to resume it."""
    if earlier_runs := [path for path in siblings(user_config) if RunFolder(path).has_begun()]:
        log.info(
            "This is a new run. To continue the earlier one instead, add %s", shlex.quote(f"run.dir={earlier_runs[0]}")
        )


def _abbreviate(number: float) -> str:
    unit, name = next(pair for pair in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"), (0, "")) if number >= pair[0])
    return f"{number / (unit or 1):.3g}{name}"
