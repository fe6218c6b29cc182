"""Build the plan that `llmtrain plan` prints. The fields of `RunPlan` and `LayoutPlan` are the keys of `--json`."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

import torch

from llmtrain.config.describe import describe_shape
from llmtrain.config.parallel import ParallelConfig, layout_of, valid_layouts
from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.memory.auto_batch import GIB, EstimateFailed, Machine, host_bytes_per_node, rows_per_rank, uses_fsdp
from llmtrain.memory.tracker import CATEGORIES, PEAK
from llmtrain.model.size import size_of, state_bytes
from llmtrain.plan.inputs import complete_config
from llmtrain.plan.layouts import AXES, Candidate, best_for_layout, fastest_layout
from llmtrain.plan.speed import flops_per_second, flops_per_token, gpus_per_node

log = logging.getLogger(__name__)

NARROW_WIDTH = 768  # A narrower model cannot keep a GPU busy.
LOW_UTILISATION = 0.95  # Below this, the plan mentions idle GPUs.


@dataclass(frozen=True)
class LayoutPlan:
    fits: bool
    layout: str
    overrides: list[str]
    recomputation: str  # Activation checkpointing.
    micro_batch_size: int
    zero_stage: int | None  # None without FSDP.
    memory_gib: dict[str, float]  # Per GPU. The categories peak at different times.
    peak_gib: float
    host_gib: float  # Per node, for saving and for CPU offload.


@dataclass(frozen=True)
class RunPlan:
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
    best: LayoutPlan
    as_set: LayoutPlan | None  # The layout from a recipe or a config file, if it is not the best one.
    assumed: list[str]  # Notes for the user.


def plan_run(requested: Config, fixed: Collection[str] = ()) -> RunPlan:
    """Plan a run. `fixed` names the keys of `parallel` that the planner must not change."""
    config, steps, assumed = complete_config(requested)
    machine, vocab_size = planned_machine(config), config.tokenizer.vocab_size
    gpus = machine.ranks
    if config.model.dim < NARROW_WIDTH:
        assumed.append("A model this narrow reaches a far lower MFU. Set plan.mfu to perf/mfu of a short run.")
    log.info("Estimating memory to find a layout. This takes a few seconds per layout.")
    try:
        best = fastest_layout(config, machine, fixed)
    except EstimateFailed as error:
        raise UserError(
            f"The memory estimate failed: {error}. For a rough plan, select built-in layers and losses instead. "
            "`llmtrain train` works without the estimate."
        ) from error
    layouts = [layout.applied_to(config.parallel) for layout in valid_layouts(config.model, gpus)]
    differs = _axes(config.parallel) not in (_axes(best.config.parallel), _axes(ParallelConfig()))
    as_set = best_for_layout(config, machine) if differs and config.parallel in layouts else None
    rows = config.train.batch_tokens // config.data.seq_len
    data_ranks = layout_of(best.config.parallel, gpus).data_ranks
    busy_fraction = rows / (data_ranks * rows_per_rank(best.config, gpus))
    if busy_fraction < LOW_UTILISATION:
        assumed.append(
            f"The GPUs wait {1 - busy_fraction:.0%} of the time: a step's {rows:,} sequences are split among "
            f"{data_ranks:,} data-parallel ranks. The time includes that. Use fewer GPUs, or make train.batch_tokens "
            f"a multiple of {data_ranks * config.data.seq_len:,}."
        )
    if best.config.parallel.offload or best.checkpointing == "full":
        assumed.append("CPU offload and full activation checkpointing lower the MFU. The time ignores that.")
    tokens, speed = (
        steps * config.train.batch_tokens,
        busy_fraction * gpus * flops_per_second(config) / flops_per_token(config),
    )
    return RunPlan(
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
        gpus_a_node=gpus_per_node(config, gpus),
        gpu_memory_gib=machine.memory / GIB,
        usable_gib=machine.usable / GIB,
        mfu=config.plan.mfu,
        tokens_per_s=speed,
        hours=tokens / speed / 3600,
        gpu_hours=tokens / speed / 3600 * gpus,
        best=_describe(best, config, machine),
        as_set=_describe(as_set, config, machine) if as_set else None,
        assumed=assumed,
    )


def planned_machine(config: Config) -> Machine:
    plan, train = config.plan, config.train
    if config.parallel.fp8 and not plan.gpu_spec.fp8:
        raise UserError(f"parallel.fp8: the {plan.gpu} has no FP8. Set it to false, or choose another plan.gpu.")
    memory = int(GIB * plan.gpu_spec.memory_gib)
    dtype = torch.float32 if train.precision == "fp32" else torch.bfloat16
    return Machine("cuda", plan.gpus or config.slurm.ranks, memory, dtype, train.compile is not False)


def _axes(parallel: ParallelConfig) -> list[int]:
    return [getattr(parallel, key) for key in (*AXES, "offload")]


def _describe(candidate: Candidate, requested: Config, machine: Machine) -> LayoutPlan:
    parallel, usage = candidate.config.parallel, candidate.usage
    layout, node_gpus = layout_of(parallel, machine.ranks), gpus_per_node(requested, machine.ranks)
    overrides = layout.overrides()
    if parallel.offload or requested.parallel.offload:
        overrides.append(f"parallel.offload={str(parallel.offload).lower()}")
    zero_stage = candidate.zero_stage if uses_fsdp(candidate.config, machine.ranks) else None
    if zero_stage:
        overrides.append(f"parallel.zero_stage={zero_stage}")
    overrides.append(f"parallel.activation_checkpointing={candidate.checkpointing}")
    overrides.append(f"train.micro_batch_size={candidate.micro_batch_size}")
    if machine.ranks != requested.slurm.ranks:
        overrides += [f"slurm.nodes={machine.ranks // node_gpus}", f"slurm.gpus_per_node={node_gpus}"]
    return LayoutPlan(
        fits=candidate.fits,
        layout=f"{layout}{', offloaded' * parallel.offload}",
        overrides=overrides if candidate.fits else [],
        recomputation=candidate.checkpointing,
        micro_batch_size=candidate.micro_batch_size,
        zero_stage=zero_stage,
        memory_gib={category: usage[category] / GIB for category in CATEGORIES},
        peak_gib=usage[PEAK] / GIB,
        host_gib=host_bytes_per_node(candidate.config, machine.ranks, node_gpus) / GIB,
    )
