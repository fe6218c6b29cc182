"""Decide the settings that were left on `auto`, for this machine. All ranks get the same result."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

import torch

from llmtrain.config.model import ModelConfig
from llmtrain.config.parallel import ParallelConfig
from llmtrain.config.schema import Config
from llmtrain.data.rows import Row
from llmtrain.errors import UserError
from llmtrain.kernels.attention.backends import BACKENDS
from llmtrain.kernels.attention.probe import why_unusable
from llmtrain.kernels.attention.timing import fastest, time_backend
from llmtrain.memory.auto_batch import GIB, Machine, check_host_memory, choose_micro_batch, rows_per_rank
from llmtrain.model.plugins import has_plugins
from llmtrain.model.size import size_of, state_bytes
from llmtrain.objectives import make_batch
from llmtrain.optim.elementwise import needs_unsharded_matrices
from llmtrain.optim.trial import try_optimizer
from llmtrain.parallel.compilation import why_no_compiler
from llmtrain.runtime.device import compute_dtype, free_memory_bytes, is_cpu, memory_bytes
from llmtrain.runtime.world import World
from llmtrain.step.settings import AutoSettings, RuntimeSettings

log = logging.getLogger(__name__)

CPU_FLOPS_WORTH_COMPILING = 2e13  # About three minutes on two cores.
LAUNCH_BOUND_FLOPS = 2e13  # In a smaller step, a GPU finishes kernels faster than Python can launch them.
CUDA_GRAPH_FLOPS = 1e14  # In a larger micro-batch, the gaps between kernels are negligible.
CUDA_GRAPH_MEMORY = 0.5  # The fraction of free memory that CUDA graphs may reserve.
SAME_MEMORY = 0.95  # A resume chooses new settings if free memory is below this fraction of the saved value.


def choose_runtime_settings(
    config: Config, steps: int, world: World, earlier: AutoSettings | None = None, rows: Sequence[Row] = ()
) -> RuntimeSettings:
    """Choose the precision, compilation, attention backend, micro-batch size, ZeRO stage and CUDA graphs.

    `earlier` holds the choices in the checkpoint that the run resumes from. `rows` is a sample of the data.
    """
    if config.optim.is_custom:
        world.on_all_ranks(lambda: _check_optimizer(config, world))
    dtype = compute_dtype(config.train.precision, world.device)
    if world.any(dtype == torch.float32):
        dtype = torch.float32
    step_flops = size_of(config).flops_per_token * config.train.batch_tokens
    compiled = _should_compile(config.train.compile, steps * step_flops / world.size, world)
    if world.device.type == "cuda":
        world.on_all_ranks(lambda: check_host_memory(config, world.size))
    machine = Machine(world.device.type, world.size, _free_memory(config, world), dtype, compiled)
    layout = _layout_key(config, machine, installed=int(world.min(memory_bytes(world.device))))
    earlier = earlier if earlier and earlier.layout == layout else None
    attention = choose_attention(config.model, dtype, world, earlier.attention if earlier else None)

    if earlier and machine.memory >= SAME_MEMORY * (earlier.memory or 0):
        chosen = replace(earlier, attention=attention)
    else:
        checkpointing, size, peak, stage = world.on_rank_zero(lambda: choose_micro_batch(config, machine))
        chosen = AutoSettings(
            layout, attention, checkpointing, size, zero_stage=stage, memory=machine.memory, peak=peak
        )
    keeps_attention = config.model.attention != "auto" or (earlier and earlier.attention == attention)
    if not (keeps_attention or config.run.deterministic or is_cpu(world.device)):
        chosen = replace(chosen, attention=_fastest_attention(config, chosen, rows, dtype, world))
    accumulation_steps = math.ceil(rows_per_rank(config, world.size) / chosen.micro_batch_size)
    cuda_graphs = _wants_cuda_graphs(config, chosen, accumulation_steps) and _supports_cuda_graphs(
        config, world, chosen.attention
    )
    return RuntimeSettings(
        **vars(chosen), dtype=dtype, compile=compiled, accumulation_steps=accumulation_steps, cuda_graphs=cuda_graphs
    )


def _wants_cuda_graphs(config: Config, chosen: AutoSettings, accumulation_steps: int) -> bool:
    if not config.train.cuda_graphs or chosen.recomputation != "none":
        return False
    flops = size_of(config).flops_per_token * config.train.batch_tokens / accumulation_steps
    if accumulation_steps == 1 and flops < LAUNCH_BOUND_FLOPS:
        return True
    # The graphs keep a step's memory reserved, so evaluation and sampling need additional memory.
    has_room = chosen.peak is not None and chosen.peak <= CUDA_GRAPH_MEMORY * (chosen.memory or 0)
    return has_room and flops < CUDA_GRAPH_FLOPS


def _supports_cuda_graphs(config: Config, world: World, attention: str) -> bool:
    model = config.model
    if world.control is not None or config.parallel.offload or BACKENDS[attention].fused_on is None:
        return False
    if config.optim.is_custom or has_plugins(config):  # A graph would replay their kernels, but not their Python code.
        return False
    return not (model.encoder_layers or model.experts.count or model.dropout or model.attention_dropout)


def _check_optimizer(config: Config, world: World) -> None:
    reason = try_optimizer(config.optim, "cpu" if config.parallel.offload else world.device).why_not_sharded
    if reason and config.parallel.replicate < world.size:
        raise needs_unsharded_matrices(config.optim.name, reason, world.size)


def _free_memory(config: Config, world: World) -> int:
    """Free bytes per rank: the minimum over all ranks, capped at `plan.memory_gib`."""
    free = free_memory_bytes(world.device)
    if world.device.type == "cpu":  # A background save holds a copy of the rank's state.
        free = max(0, free - state_bytes(config) * config.parallel.replicate // world.size)
    return int(world.min(min(free, (config.plan.memory_gib or math.inf) * GIB)))


def _layout_key(config: Config, machine: Machine, installed: int) -> str:
    """A string of all inputs that the automatic choices depend on.

    Checkpoints store it. To keep old keys valid, a newly added setting must appear only if it is not at its default.
    """
    parallel, rows = config.parallel, rows_per_rank(config, machine.ranks)
    detected = machine.ranks, machine.device_type, f"{installed >> 30}GiB", machine.dtype, machine.compiled, rows
    requested = parallel.replicate, parallel.activation_checkpointing, config.train.micro_batch_size
    optional = {key: getattr(parallel, key) for key in ("tensor", "context", "offload", "fp8", "zero_stage")}
    non_default = [f"{key}={value}" for key, value in optional.items() if value != getattr(ParallelConfig, key)]
    limit = [f"memory_gib={config.plan.memory_gib}"] if config.plan.memory_gib else []
    return " ".join(map(str, (*detected, *requested, *non_default, *limit)))


def choose_attention(model: ModelConfig, dtype: torch.dtype, world: World, preferred: str | None = None) -> str:
    """Return the first backend that matches the float64 reference on every rank. `preferred` is tried first."""
    candidates = [name for name, backend in BACKENDS.items() if world.device.type in backend.devices]
    candidates.sort(key=lambda name: name != preferred)
    skipped: list[str] = []
    for name in candidates if model.attention == "auto" else [model.attention]:
        reason = world.first_error(why_unusable(name, model, dtype, world.device))
        if reason is None:
            if skipped:
                log.info("Attention: %s, because %s.", name, "; ".join(skipped))
            return name
        skipped.append(f"{name} {reason}")
    raise UserError(f"model.attention: {'; '.join(skipped)}. `llmtrain doctor` shows which backends work here.")


def _fastest_attention(
    config: Config, chosen: AutoSettings, rows: Sequence[Row], dtype: torch.dtype, world: World
) -> str:
    """Time the usable fused backends, and return the fastest.

    The other backends are left out because they cause graph breaks, whose cost this timing would miss.
    """
    model, parallel, size = config.model, config.parallel, chosen.micro_batch_size
    fused = [name for name, backend in BACKENDS.items() if backend.fused_on is not None]
    usable = [name for name in fused if not world.first_error(why_unusable(name, model, dtype, world.device))]
    if len(usable) < 2:
        return chosen.attention
    # A rank attends over all tokens of a micro-batch, with its own share of the heads.
    spans = make_batch(list(islice(cycle(rows), size)), size, config, bos_id=0).spans
    kv_heads = model.kv_heads // parallel.tensor
    rank_model = replace(
        model,
        heads=model.heads // (parallel.tensor * parallel.context),
        kv_heads=kv_heads // math.gcd(kv_heads, parallel.context),
    )
    seconds = {name: world.max(time_backend(name, rank_model, spans, dtype, world.device)) for name in usable}
    times = (
        f"{name} {1000 * time:.3g} ms" if math.isfinite(time) else f"{name} failed" for name, time in seconds.items()
    )
    log.info("Attention timings: %s. Using %s.", ", ".join(times), fastest(seconds))
    return fastest(seconds)


def _should_compile(setting: str | bool, flops: float, world: World) -> bool:
    if setting is False:
        return False
    reason = world.first_error(why_no_compiler(world.device))
    if setting is True and reason:
        raise UserError(f"train.compile: {reason}. Or set train.compile=false.")
    if setting == "auto" and not reason and world.device.type == "cpu" and flops < CPU_FLOPS_WORTH_COMPILING:
        reason = "the run is too short to benefit (train.compile=true forces it)"
    if reason:
        log.info("Not compiling: %s.", reason)
    return reason is None
