"""The settings left on `auto`, decided for this machine and alike on all ranks."""

import logging
import math
from dataclasses import dataclass

import torch

from llmtrain.config.schema import Config, ModelConfig, Recomputation
from llmtrain.config.size import training_flops
from llmtrain.errors import UserError
from llmtrain.kernels.attention.backends import BACKENDS
from llmtrain.kernels.attention.probe import obstacle
from llmtrain.parallel.compilation import compiler_obstacle
from llmtrain.runtime.device import compute_dtype, memory_bytes
from llmtrain.runtime.world import World
from llmtrain.training.fit import fit

log = logging.getLogger(__name__)

CPU_FLOPS_WORTH_COMPILING = 2e13  # About three minutes on two cores.
LAUNCH_BOUND_FLOPS = 2e13  # In a smaller step, a GPU finishes kernels faster than Python can launch them.


@dataclass(frozen=True)
class Choices:
    dtype: torch.dtype
    attention: str
    compile: bool
    recomputation: Recomputation
    micro_batch_size: int
    passes: int
    cuda_graphs: bool


def choose(config: Config, steps: int, world: World) -> Choices:
    dtype = compute_dtype(config.train.precision, world.device)
    if world.any(dtype == torch.float32):
        dtype = torch.float32
    attention = choose_attention(config.model, dtype, world)
    step_flops = training_flops(config.model, config.tokenizer.vocab_size, config.train.batch_tokens)
    compiled = _should_compile(config.train.compile, steps * step_flops / world.size, world)

    rows = math.ceil(config.train.batch_tokens / config.data.seq_len / world.size)
    memory = min(world.gather(memory_bytes(world.device)))
    recomputation, size = fit(config, rows, world.size, memory, world.device, dtype, compiled)
    passes = math.ceil(rows / size)
    one_fused_pass = world.control is None and passes == 1 and BACKENDS[attention].fused_on is not None
    cuda_graphs = one_fused_pass and recomputation == "none" and step_flops < LAUNCH_BOUND_FLOPS
    return Choices(dtype, attention, compiled, recomputation, size, passes, cuda_graphs)


def choose_attention(model: ModelConfig, dtype: torch.dtype, world: World) -> str:
    """The first backend that passes its probe on every rank."""
    suited = [name for name, backend in BACKENDS.items() if world.device.type in backend.devices]
    passed_over: list[str] = []
    for name in suited if model.attention == "auto" else [model.attention]:
        reason = next(filter(None, world.gather(obstacle(name, model, dtype, world.device))), None)
        if reason is None:
            if passed_over:
                log.info("Attention: %s, because %s.", name, "; ".join(passed_over))
            return name
        passed_over.append(f"{name} {reason}")
    raise UserError(f"model.attention: {'; '.join(passed_over)}. `llmtrain doctor` shows which backends work here.")


def _should_compile(setting: str | bool, flops: float, world: World) -> bool:
    if setting is False:
        return False
    reason = next(filter(None, world.gather(compiler_obstacle(world.device))), None)
    if setting is True and reason:
        raise UserError(f"train.compile: {reason}. Or set train.compile=false.")
    if setting == "auto" and not reason and world.device.type == "cpu" and flops < CPU_FLOPS_WORTH_COMPILING:
        reason = "the run is too short to repay it (train.compile=true insists)"
    if reason:
        log.info("Not compiling: %s.", reason)
    return reason is None
