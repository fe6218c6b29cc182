"""The least recomputation and the largest micro-batch that fit in memory."""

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

import torch

from llmtrain.config.describe import counted
from llmtrain.config.parallel import ActivationCheckpointing, layout_of
from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.model.size import size_of, state_bytes
from llmtrain.optim.trial import try_optimizer
from llmtrain.runtime.host import free_host_bytes, local_world_size

log = logging.getLogger(__name__)

GIB = 2**30
USABLE_MEMORY = 0.85  # The rest is for the allocator's gaps, the collectives and the kernels' own scratch.
MOST_TOKENS_A_PASS = {"cpu": 4096, "cuda": 65536}  # On one rank. More takes memory and gains no speed.
PASS_OVERHEAD = 1 / 16  # What beginning a pass costs, as a share of the largest pass.
INSIST = "To go on regardless, set both train.micro_batch_size and parallel.activation_checkpointing."


@dataclass(frozen=True)
class Machine:
    device_type: str
    ranks: int
    memory: int  # Bytes free on each rank.
    dtype: torch.dtype
    compiled: bool

    @property
    def usable(self) -> float:
        return USABLE_MEMORY * self.memory


class Fit(NamedTuple):
    recomputation: ActivationCheckpointing
    micro_batch_size: int
    peak: int


Peak = Callable[[ActivationCheckpointing, int, float], int]  # As `MemoryEstimator.peak`.


def fit(config: Config, machine: Machine) -> tuple[ActivationCheckpointing, int]:
    modes, sizes = recomputations(config), micro_batch_sizes(config, machine)
    if is_spelled_out(config) or generous_bound(config, sizes[-1]) <= machine.usable:
        return modes[0], sizes[-1]
    recomputation, size, peak = in_another_process(config, machine)
    found = f"{counted(size, 'sequence')} a pass with {recomputation.replace('none', 'no')} recomputation"
    needs = f"{peak / GIB:.3g} GiB of a rank's {machine.memory / GIB:.3g}"
    if peak > machine.memory:
        raise UserError(
            f"The run does not fit in memory: even {found} would take {needs}. "
            f"`llmtrain plan` with the same settings looks for a layout that fits. {INSIST}"
        )
    if peak > machine.usable:
        log.warning("Memory is tight: %s will take %s. `llmtrain plan` looks for a better layout.", found, needs)
    else:
        log.info("Fitted to memory: %s will take %s.", found, needs)
    return recomputation, size


def check_host(config: Config, ranks: int) -> None:
    """A host that is short of memory would kill a GPU run only at its first save, and again at every retry."""
    needed, free = host_bytes_per_node(config, ranks, local_world_size()), free_host_bytes() * local_world_size()
    if needed > free and not is_spelled_out(config):
        purpose = "parallel.offload and for saving" if config.parallel.offload else "saving"
        raise UserError(
            f"A node needs {needed / GIB:.3g} GiB of host memory for {purpose}, and has {free / GIB:.3g}. "
            f"Give it more (under Slurm, slurm.directives=--mem={math.ceil(2 * needed / GIB)}G), "
            f"or use more nodes. {INSIST}"
        )


def host_bytes_per_node(config: Config, ranks: int, here: int) -> int:
    """With GPUs: the first replica's copy for saving, the weights that a rollback puts by, and what is offloaded."""
    state, weights = state_bytes(config), 4 * size_of(config).parameters
    shards = ranks // config.parallel.replicate
    return (state * min(here, shards) + here * (weights + (state + weights) * config.parallel.offload)) // shards


def is_spelled_out(config: Config) -> bool:
    return config.parallel.activation_checkpointing != "auto" and config.train.micro_batch_size is not None


def search(modes: Sequence[ActivationCheckpointing], sizes: Sequence[int], usable: float, peak: Peak) -> Fit:
    """The first mode in which any size fits, and the last size that does. If none fits, the smallest there is."""
    best = Fit(modes[0], sizes[-1], peak(modes[0], sizes[-1], usable))
    if best.peak <= usable:
        return best
    for mode in modes:
        low = Fit(mode, sizes[0], peak(mode, sizes[0], usable))
        if low.peak <= usable:
            break
    else:
        return low
    # Memory is nearly linear in the size, so a line between a size that fits and one that does not finds the answer.
    untried, size = sizes[1:], sizes[-1]
    while untried:
        tried = Fit(mode, size, peak(mode, size, usable))
        if tried.peak <= usable:
            low, untried = tried, [each for each in untried if each > size]
        else:
            high, untried = tried, [each for each in untried if each < size]
        if untried:
            room = (usable - low.peak) / (high.peak - low.peak)
            guess = low.micro_batch_size + room * (high.micro_batch_size - low.micro_batch_size)
            size = max((each for each in untried if each <= guess), default=untried[0])
    return low


def recomputations(config: Config) -> tuple[ActivationCheckpointing, ...]:
    asked = config.parallel.activation_checkpointing
    return get_args(ActivationCheckpointing) if asked == "auto" else (asked,)


def micro_batch_sizes(config: Config, machine: Machine) -> list[int]:
    """Rising, and each faster than the one before. A size that pads the last pass too much is left out."""
    rows = rows_per_group(config, machine.ranks)
    if config.train.micro_batch_size:
        return [min(rows, config.train.micro_batch_size)]
    group = config.parallel.tensor * config.parallel.context
    largest = MOST_TOKENS_A_PASS[machine.device_type] * group / config.data.seq_len

    def cost(size: int) -> float:
        return math.ceil(rows / size) * (size + PASS_OVERHEAD * largest)

    sizes = [1]
    for size in range(2, min(rows, int(largest)) + 1):
        if cost(size) < cost(sizes[-1]):
            sizes.append(size)
    return sizes


def rows_per_group(config: Config, ranks: int) -> int:
    """The most rows of a step that fall to one rank, and to those that share its sequences."""
    return math.ceil(config.train.batch_tokens / config.data.seq_len / layout_of(config.parallel, ranks).data_ranks)


def generous_bound(config: Config, size: int) -> float:
    """Bytes that no step reaches, so that a small run need not be rehearsed.

    A parameter has a few fp32 copies, and a token a few for each row of each matrix.
    """
    model = config.model
    shortest_row = min(model.dim, model.ffn_dim, model.heads * model.head_dim)
    return 32 * size_of(config).parameters * (1 + size * config.data.seq_len / shortest_row)


def state_copies(config: Config, device: str) -> float:
    """The size of a custom optimizer's state, in multiples of the matrices'. The memory estimate never runs one."""
    if not config.optim.is_custom:
        return 0.0
    return try_optimizer(config.optim, "cpu" if config.parallel.offload else device).state_copies


def in_another_process(config: Config, machine: Machine) -> Fit:
    """A rehearsal needs a process group of its own, and must leave nothing in torch's caches."""
    paths = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
    done = subprocess.run(
        [sys.executable, "-P", "-m", "llmtrain.memory.estimate"],
        input=pickle.dumps((config, machine, state_copies(config, machine.device_type))),
        capture_output=True,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": paths},
        start_new_session=True,  # A signal that asks the run to stop is not meant for it.
    )
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        log.debug(said)
        reason = said.rpartition("\n")[2] or f"status {done.returncode}"
        raise UserError(f"The memory of a step could not be worked out ({reason}). {INSIST}")
    return Fit(*pickle.loads(done.stdout))
