"""All that `llmtrain plan` says."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

import torch

from llmtrain.config.describe import describe_shape
from llmtrain.config.parallel import ParallelConfig, layout_of, valid_layouts
from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.memory.auto_batch import GIB, Machine, host_bytes_per_node, rows_per_group
from llmtrain.memory.tracker import PARTS, PEAK
from llmtrain.model.size import size_of, state_bytes
from llmtrain.plan.inputs import complete
from llmtrain.plan.layouts import AXES, Trial, as_set, fastest
from llmtrain.plan.speed import flops_a_second, flops_a_token, gpus_a_node

log = logging.getLogger(__name__)

WIDTH_TO_FILL_A_CARD = 768
MOSTLY_BUSY = 0.95


@dataclass(frozen=True)
class Arrangement:
    fits: bool
    layout: str
    overrides: list[str]
    recomputation: str
    micro_batch_size: int
    memory_gib: dict[str, float]  # On one GPU, each part at its largest. They are not all so at once.
    peak_gib: float
    host_gib: float  # On one node, for saving and for offloading.


@dataclass(frozen=True)
class Estimate:
    parameters: int
    active_parameters: int
    shape: str
    vocab_size: int
    seq_len: int
    steps: int
    batch_tokens: int
    tokens: int
    checkpoint_bytes: int
    gpu: str
    gpus: int
    gpus_a_node: int
    gpu_memory_gib: float
    usable_gib: float
    mfu: float
    tokens_per_s: float
    hours: float
    gpu_hours: float
    best: Arrangement
    as_set: Arrangement | None  # The layout of a recipe or a file, if it is another.
    assumed: list[str]


def estimate(asked: Config, held: Collection[str] = ()) -> Estimate:
    config, steps, assumed = complete(asked)
    machine, vocab_size = machine_of(config), config.tokenizer.vocab_size
    gpus = machine.ranks
    if config.model.dim < WIDTH_TO_FILL_A_CARD:
        assumed.append("A model this narrow reaches a far lower MFU. Take plan.mfu from perf/mfu of a short run.")
    log.info("Rehearsing steps to find a layout. This takes some seconds for each that is tried.")
    best = fastest(config, machine, held)
    layouts = [layout.applied_to(config.parallel) for layout in valid_layouts(config.model, gpus)]
    own = _arrangement(config.parallel) not in (_arrangement(best.config.parallel), _arrangement(ParallelConfig()))
    rows, groups = config.train.batch_tokens // config.data.seq_len, layout_of(best.config.parallel, gpus).data_ranks
    busy = rows / (groups * rows_per_group(best.config, gpus))
    if busy < MOSTLY_BUSY:
        assumed.append(
            f"The GPUs wait {1 - busy:.0%} of the time, because a step's {rows:,} sequences go to {groups:,} groups of "
            f"them. The time allows for it. Use fewer GPUs, or a multiple of {groups * config.data.seq_len:,} "
            "for train.batch_tokens."
        )
    if best.config.parallel.offload or best.recomputation == "full":
        assumed.append("Offloading and full recomputation lower the MFU, and the time does not allow for that.")
    tokens, speed = steps * config.train.batch_tokens, busy * gpus * flops_a_second(config) / flops_a_token(config)
    return Estimate(
        parameters=size_of(config).parameters,
        active_parameters=size_of(config).active_parameters,
        shape=describe_shape(config.model),
        vocab_size=vocab_size,
        seq_len=config.data.seq_len,
        steps=steps,
        batch_tokens=config.train.batch_tokens,
        tokens=tokens,
        checkpoint_bytes=state_bytes(config),
        gpu=config.plan.gpu.lower(),
        gpus=gpus,
        gpus_a_node=gpus_a_node(config, gpus),
        gpu_memory_gib=machine.memory / GIB,
        usable_gib=machine.usable / GIB,
        mfu=config.plan.mfu,
        tokens_per_s=speed,
        hours=tokens / speed / 3600,
        gpu_hours=tokens / speed / 3600 * gpus,
        best=_describe(best, config, machine),
        as_set=_describe(as_set(config, machine), config, machine) if own and config.parallel in layouts else None,
        assumed=assumed,
    )


def machine_of(config: Config) -> Machine:
    plan, train = config.plan, config.train
    if config.parallel.fp8 and not plan.card.fp8:
        raise UserError(f"parallel.fp8: the {plan.gpu} has no FP8. Leave it off, or plan for another plan.gpu.")
    memory = int(GIB * plan.card.memory_gib)
    dtype = torch.float32 if train.precision == "fp32" else torch.bfloat16
    return Machine("cuda", plan.gpus or config.slurm.ranks, memory, dtype, train.compile is not False)


def _arrangement(parallel: ParallelConfig) -> list[int]:
    return [getattr(parallel, key) for key in (*AXES, "offload")]


def _describe(trial: Trial, asked: Config, machine: Machine) -> Arrangement:
    parallel, usage = trial.config.parallel, trial.usage
    layout, node = layout_of(parallel, machine.ranks), gpus_a_node(asked, machine.ranks)
    nodes = [f"slurm.nodes={machine.ranks // node}", f"slurm.gpus_per_node={node}"] * (
        machine.ranks != asked.slurm.ranks
    )
    offload = [f"parallel.offload={str(parallel.offload).lower()}"] * (parallel.offload or asked.parallel.offload)
    fitted = (
        f"parallel.activation_checkpointing={trial.recomputation}",
        f"train.micro_batch_size={trial.micro_batch_size}",
    )
    return Arrangement(
        fits=trial.fits,
        layout=f"{layout}{', offloaded' * parallel.offload}",
        overrides=[*layout.overrides(), *offload, *fitted, *nodes] if trial.fits else [],
        recomputation=trial.recomputation,
        micro_batch_size=trial.micro_batch_size,
        memory_gib={part: usage[part] / GIB for part in PARTS},
        peak_gib=usage[PEAK] / GIB,
        host_gib=host_bytes_per_node(trial.config, machine.ranks, node) / GIB,
    )
