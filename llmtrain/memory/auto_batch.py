"""Choose the least activation checkpointing, the largest micro-batch and the lowest ZeRO stage that fit in memory."""

import logging
import math
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, get_args

import dill
import torch

from llmtrain.config.parallel import ActivationCheckpointing, ZeroStage, layout_of
from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.model.plugins import MODULE_KINDS, has_plugins, plugins_of
from llmtrain.model.size import size_of, state_bytes
from llmtrain.optim.trial import try_optimizer
from llmtrain.registry import registered
from llmtrain.runtime.host import free_host_bytes, local_world_size

log = logging.getLogger(__name__)

GIB = 2**30
USABLE_MEMORY = 0.85  # The rest is left for fragmentation, NCCL and kernel workspaces.
MAX_MICRO_BATCH_TOKENS = {"cpu": 4096, "cuda": 65536}  # Per rank. A larger micro-batch is no faster.
MICRO_BATCH_OVERHEAD = 1 / 16  # The fixed time per micro-batch, as a fraction of a maximum-size micro-batch's time.
SET_BOTH = "set both train.micro_batch_size and parallel.activation_checkpointing"


@dataclass(frozen=True)
class Machine:
    device_type: str
    ranks: int
    memory: int  # Free bytes per rank.
    dtype: torch.dtype
    compiled: bool

    @property
    def usable(self) -> float:
        return USABLE_MEMORY * self.memory


class Choice(NamedTuple):
    checkpointing: ActivationCheckpointing
    micro_batch_size: int
    peak: int  # Bytes.
    zero_stage: ZeroStage = 3


class EstimateFailed(UserError):
    """The memory estimate could not be made. The message says why."""


def choose_micro_batch(config: Config, machine: Machine) -> Choice:
    """Choose the settings, or raise if the run cannot fit. Without a memory estimate, `peak` is a loose upper bound."""
    modes, sizes = checkpointing_modes(config), micro_batch_sizes(config, machine)
    stages, bound = zero_stages(config, machine.ranks), math.ceil(upper_bound(config, sizes[-1]))
    if bound <= machine.usable or (_user_set_both(config) and len(stages) == 1):
        return Choice(modes[0], sizes[-1], bound, stages[0])
    try:
        choice = search_in_subprocess(config, machine)
    except EstimateFailed as error:
        if _user_set_both(config):
            log.info("%s Using ZeRO stage %d.", error, stages[-1])
        elif has_plugins(config):
            fallback = describe_choice(modes[0], sizes[0])
            log.warning("%s Using %s. To choose for yourself, %s.", error, fallback, SET_BOTH)
        else:
            raise UserError(f"{error} To train without the estimate, {SET_BOTH}.") from None
        return Choice(modes[0], sizes[0], bound, stages[-1])
    if _user_set_both(config):  # The estimate only chose the ZeRO stage.
        return choice
    mode, size, peak, _ = choice
    summary = f"{describe_choice(mode, size)} needs {peak / GIB:.3g} of {machine.memory / GIB:.3g} GiB per rank"
    if peak > machine.memory:
        raise UserError(
            f"The run does not fit in memory: even {summary}. Run `llmtrain plan` with the same settings to find a "
            f"layout that fits. To skip this check, {SET_BOTH}."
        )
    if peak > machine.usable:
        log.warning("Memory is tight: %s. `llmtrain plan` may find a better layout.", summary)
    else:
        log.info("Memory estimate: %s.", summary)
    return choice


def describe_choice(mode: str, size: int) -> str:
    return f"micro-batch {size} with {mode.replace('none', 'no')} activation checkpointing"


def _user_set_both(config: Config) -> bool:
    return config.parallel.activation_checkpointing != "auto" and config.train.micro_batch_size is not None


def upper_bound(config: Config, size: int) -> float:
    """A loose upper bound on a step's memory in bytes. A run that fits this bound skips the slower estimate."""
    model, tokens = config.model, size * config.data.seq_len
    # Eight fp32 copies of each parameter, and of each token's output from each matrix.
    shortest_row = min(model.dim, model.ffn_dim, model.heads * model.head_dim)
    bound = 32 * size_of(config).parameters * (1 + tokens / shortest_row)
    if has_plugins(config):
        # Parameters say little about a plug-in's activations. Allow each layer a hidden vector for every pair of
        # tokens, as in unfused attention, and a square matrix for every token, as in an unfused recurrence.
        width = max(model.dim, model.ffn_dim, model.heads * model.head_dim)
        bound += 32 * model.depth * tokens * width * (tokens + width)
    return bound


def checkpointing_modes(config: Config) -> tuple[ActivationCheckpointing, ...]:
    """The modes to try, fastest first."""
    setting = config.parallel.activation_checkpointing
    return get_args(ActivationCheckpointing) if setting == "auto" else (setting,)


def uses_fsdp(config: Config, ranks: int) -> bool:
    return ranks > 1 or config.parallel.offload


def zero_stages(config: Config, ranks: int) -> tuple[ZeroStage, ...]:
    """The stages to try, fastest first."""
    if not uses_fsdp(config, ranks):
        return (3,)  # The stage has no effect.
    setting = config.parallel.zero_stage
    return get_args(ZeroStage) if setting == "auto" else (setting,)


def micro_batch_sizes(config: Config, machine: Machine) -> list[int]:
    """The sizes to try, smallest first. A size is left out if padding would make it slower than a smaller one."""
    rows = rows_per_rank(config, machine.ranks)
    if config.train.micro_batch_size:
        return [min(rows, config.train.micro_batch_size)]
    ranks_per_row = config.parallel.tensor * config.parallel.context
    largest = MAX_MICRO_BATCH_TOKENS[machine.device_type] * ranks_per_row / config.data.seq_len

    def cost(size: int) -> float:
        return math.ceil(rows / size) * (size + MICRO_BATCH_OVERHEAD * largest)

    sizes = [1]
    for size in range(2, min(rows, int(largest)) + 1):
        if cost(size) < cost(sizes[-1]):
            sizes.append(size)
    return sizes


def rows_per_rank(config: Config, ranks: int) -> int:
    """The maximum number of sequences per step on any data-parallel rank."""
    return math.ceil(config.train.batch_tokens / config.data.seq_len / layout_of(config.parallel, ranks).data_ranks)


def search(
    modes: Sequence[ActivationCheckpointing],
    sizes: Sequence[int],
    usable: float,
    peak: Callable[[ActivationCheckpointing, int], int],
) -> Choice:
    """Return the first checkpointing mode in which a size fits, with the largest such size.

    If nothing fits, return the last mode with the smallest size.
    """
    if (fastest := Choice(modes[0], sizes[-1], peak(modes[0], sizes[-1]))).peak <= usable:
        return fastest
    for mode in modes:
        if (low := Choice(mode, sizes[0], peak(mode, sizes[0]))).peak <= usable:
            break
    else:
        return low
    # Memory is nearly linear in the size, so interpolate between a size that fits and one that does not.
    untried, size = sizes[1:], sizes[-1]
    while untried:
        tried = Choice(mode, size, peak(mode, size))
        if tried.peak <= usable:
            low, untried = tried, [candidate for candidate in untried if candidate > size]
        else:
            high, untried = tried, [candidate for candidate in untried if candidate < size]
        if untried:
            fraction = (usable - low.peak) / (high.peak - low.peak)
            guess = low.micro_batch_size + fraction * (high.micro_batch_size - low.micro_batch_size)
            size = max((candidate for candidate in untried if candidate <= guess), default=untried[0])
    return low


def search_with_zero_stages(
    config: Config, machine: Machine, peak: Callable[[ActivationCheckpointing, int, ZeroStage], int]
) -> Choice:
    """Search at the highest ZeRO stage, which needs the least memory. Then take the lowest stage that also fits.

    Stage 1 is accepted even if it fits only at half the micro-batch size, because its communication does not grow with
    the number of micro-batches. Stage 2 must fit at the same size, because twice as many micro-batches would cancel the
    communication that it saves.
    """
    modes, sizes = checkpointing_modes(config), micro_batch_sizes(config, machine)
    stages = zero_stages(config, machine.ranks)

    def search_stage(stage: ZeroStage, modes: Sequence[ActivationCheckpointing], sizes: Sequence[int]) -> Choice:
        return search(modes, sizes, machine.usable, lambda mode, size: peak(mode, size, stage))._replace(
            zero_stage=stage
        )

    fastest = search_stage(stages[0], modes[:1], sizes[-1:])
    if fastest.peak <= machine.usable:
        return fastest
    most_sharded = search_stage(stages[-1], modes, sizes)
    for stage in stages[:-1] if most_sharded.peak <= machine.usable else ():
        largest = most_sharded.micro_batch_size
        smallest = largest / 2 if stage == 1 else largest
        choice = search_stage(
            stage, [most_sharded.checkpointing], [size for size in sizes if smallest <= size <= largest]
        )
        if choice.peak <= machine.usable:
            return choice
    return most_sharded


def search_in_subprocess(config: Config, machine: Machine) -> Choice:
    """Run `search_with_zero_stages` in a subprocess.

    The estimate needs its own default process group, and must not leave fake tensors in torch's caches.
    """
    request = config, machine, optimizer_state_copies(config, machine.device_type), _pickled_plugins(config)
    paths = os.pathsep.join([str(Path(__file__).parents[2]), *map(os.path.abspath, sys.path)])
    process = subprocess.run(
        [sys.executable, "-P", "-m", "llmtrain.memory.estimate"],
        input=pickle.dumps(request),
        capture_output=True,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": paths},
        start_new_session=True,  # Keeps the run's stop signals from reaching the subprocess.
    )
    if process.returncode:
        errors = process.stderr.decode(errors="replace").strip()
        log.debug(errors)
        reason = errors.rpartition("\n")[2] or f"exit status {process.returncode}"
        raise EstimateFailed(f"The memory estimate failed: {reason.rstrip('.')}.")
    return Choice(*pickle.loads(process.stdout))


def _pickled_plugins(config: Config) -> bytes:
    """The plug-ins in use, by kind and name. Unlike pickle, dill can send a class from a script or a notebook."""
    layers = plugins_of(config.model).values()
    used = {
        (kind, name): plugin
        for kind in MODULE_KINDS
        for name, plugin in registered(kind).items()
        if plugin in layers or (kind == "loss" and name in config.loss_weights)
    }
    try:
        return bytes(dill.dumps(used, recurse=True))
    except (pickle.PicklingError, TypeError, RecursionError) as error:
        raise EstimateFailed(f"The memory estimate failed, because a plug-in cannot be pickled: {error}.") from None


def optimizer_state_copies(config: Config, device: str) -> float:
    """The size of a custom optimizer's state, in multiples of the size of the matrices that it updates."""
    if not config.optim.is_custom:
        return 0.0
    return try_optimizer(config.optim, "cpu" if config.parallel.offload else device).state_copies


def check_host_memory(config: Config, ranks: int) -> None:
    """Refuse a GPU run if the host has too little memory. It would otherwise be killed at its first save."""
    needed, free = host_bytes_per_node(config, ranks, local_world_size()), free_host_bytes() * local_world_size()
    if needed > free and not _user_set_both(config):
        purpose = "parallel.offload and for saving" if config.parallel.offload else "saving"
        raise UserError(
            f"A node needs {needed / GIB:.3g} GiB of host memory for {purpose}, and has {free / GIB:.3g}. "
            f"Give it more (under Slurm, slurm.directives=--mem={math.ceil(2 * needed / GIB)}G), "
            f"or use more nodes. To skip this check, {SET_BOTH}."
        )


def host_bytes_per_node(config: Config, ranks: int, local_ranks: int) -> int:
    """The host memory that a node needs in a GPU run."""
    state, weights = state_bytes(config), 4 * size_of(config).parameters
    shards = ranks // config.parallel.replicate
    for_saving = state * min(local_ranks, shards)  # Only the first replica saves.
    for_rollback = weights * local_ranks
    offloaded = (state + weights) * local_ranks if config.parallel.offload else 0  # Gradients are as large as weights.
    return (for_saving + for_rollback + offloaded) // shards
