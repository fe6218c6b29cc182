"""Search for the fastest parallel layout that fits in memory, with as few memory estimates as possible."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from llmtrain.config.parallel import ActivationCheckpointing, ParallelConfig, ZeroStage, layout_of, valid_layouts
from llmtrain.config.schema import Config
from llmtrain.memory.auto_batch import (
    Machine,
    checkpointing_modes,
    micro_batch_sizes,
    rows_per_rank,
    search,
    search_with_zero_stages,
    zero_stages,
)
from llmtrain.memory.estimate import MemoryEstimator
from llmtrain.memory.tracker import PEAK, Usage
from llmtrain.model.plugins import has_plugins
from llmtrain.model.size import size_of, state_bytes
from llmtrain.optim.elementwise import needs_unsharded_matrices
from llmtrain.optim.trial import try_optimizer
from llmtrain.plan.speed import step_seconds

AXES = ("replicate", "tensor", "context")
CLEARLY_FASTER = 0.97  # A ratio of step times. The speed model is too rough to detect a smaller gain.
# `LowerBound` counts only this fraction of another estimate's temporary memory. That memory includes the loss, so a
# smaller micro-batch may need less of it.
TEMPORARY_MARGIN = 0.5


@dataclass(frozen=True)
class Candidate:
    config: Config
    checkpointing: ActivationCheckpointing
    micro_batch_size: int
    zero_stage: ZeroStage
    usage: Usage
    fits: bool


def best_for_layout(config: Config, machine: Machine) -> Candidate:
    """The settings that `train` would choose with this config's layout."""
    estimator = MemoryEstimator(config, machine)
    mode, size, peak, stage = search_with_zero_stages(config, machine, estimator.peak)
    return Candidate(config, mode, size, stage, estimator.usage(mode, size, stage), peak <= machine.usable)


def fastest_layout(config: Config, machine: Machine, fixed: Collection[str] = ()) -> Candidate:
    """Return the fastest layout that fits, or the most sharded layout if none fits.

    `fixed` names the keys of `parallel` that must not change.
    """
    layouts = [
        layout.applied_to(config.parallel)
        for layout in valid_layouts(config.model, machine.ranks)
        if all(getattr(layout, axis) == getattr(config.parallel, axis) for axis in AXES if axis in fixed)
    ]
    if has_plugins(config):
        # Only training can check whether a plug-in supports these two axes, so they stay as the user set them.
        requested_degrees = config.parallel.tensor, config.parallel.context
        layouts = [parallel for parallel in layouts if (parallel.tensor, parallel.context) == requested_degrees]
    if not layouts:
        layout_of(config.parallel, machine.ranks, config.model)  # Raises an error that says why the layout is invalid.
    if config.optim.is_custom and (reason := try_optimizer(config.optim, "cpu").why_not_sharded):
        layouts = [parallel for parallel in layouts if parallel.replicate == machine.ranks]
        if not layouts:
            raise needs_unsharded_matrices(config.optim.name, reason, machine.ranks)
    for offload in [config.parallel.offload] if "offload" in fixed else [False, True]:
        configs = [replace(config, parallel=replace(parallel, offload=offload)) for parallel in layouts]
        if best := _fastest_fitting(configs, machine, config.parallel):
            return best

    most_sharded = min(layouts, key=lambda each: (each.replicate, -each.tensor * each.context, -each.tensor))
    parallel = replace(most_sharded, offload=offload, activation_checkpointing=checkpointing_modes(config)[-1])
    return best_for_layout(replace(config, parallel=parallel), machine)


def _fastest_fitting(configs: list[Config], machine: Machine, requested: ParallelConfig) -> Candidate | None:
    """Try the options in order of their best possible speed, and skip those that cannot beat the best so far."""
    options = []
    for config in configs:
        estimator, sizes = MemoryEstimator(config, machine), micro_batch_sizes(config, machine)
        bonus = CLEARLY_FASTER if config.parallel == requested else 1  # The user's own layout wins a near tie.
        for mode, stage in product(checkpointing_modes(config), zero_stages(config, machine.ranks)):
            seconds = {size: bonus * step_seconds(config, machine.ranks, mode, size, stage) for size in sizes}
            options.append((estimator, mode, stage, seconds))

    best, seconds_to_beat, bound = None, math.inf, LowerBound(machine)
    for estimator, mode, stage, seconds in sorted(options, key=lambda option: min(option[-1].values())):
        config = estimator.config
        sizes = [
            size
            for size in seconds
            if seconds[size] < seconds_to_beat and bound(config, mode, size, stage) <= machine.usable
        ]
        if not sizes:
            continue
        _, size, peak, _ = search([mode], sizes, machine.usable, partial(estimator.peak, zero_stage=stage))
        bound.update(config, mode, size, stage, estimator.forward_backward(mode, size, stage))
        if peak <= machine.usable:
            best = Candidate(config, mode, size, stage, estimator.usage(mode, size, stage), fits=True)
            seconds_to_beat = CLEARLY_FASTER * seconds[size]
    return best


class LowerBound:
    """A cheap lower bound on a layout's peak memory, from the estimates of other layouts.

    It assumes that tensor and context parallelism divide memory perfectly.
    """

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        # Both are in bytes, scaled to a layout with no tensor or context parallelism.
        self.activations_per_row = defaultdict[ActivationCheckpointing, list[float]](list)
        self.temporary: list[float] = []  # All-gathered weights, their gradients, and the loss.

    def __call__(self, config: Config, mode: ActivationCheckpointing, size: int, stage: ZeroStage) -> float:
        parallel = config.parallel
        activations = size * min(self.activations_per_row[mode], default=0) / (parallel.tensor * parallel.context)
        # Take the maximum, not the sum: temporary memory already includes some unsharded weights and gradients.
        unsharded = max(self._unsharded(config, size, stage), min(self.temporary, default=0) / parallel.tensor)
        return self._sharded_state(config, size, stage) + activations + unsharded

    def update(self, config: Config, mode: ActivationCheckpointing, size: int, stage: ZeroStage, usage: Usage) -> None:
        parallel, activations = config.parallel, usage["activations"]
        self.activations_per_row[mode].append(activations * parallel.tensor * parallel.context / size)
        state = self._sharded_state(config, size, stage) + self._unsharded(config, size, stage)
        self.temporary.append(TEMPORARY_MARGIN * max(0, usage[PEAK] - activations - state) * parallel.tensor)

    def _sharded_state(self, config: Config, size: int, stage: ZeroStage) -> float:
        """A rank's shards of the weights, the optimizer state and any accumulated gradients."""
        if config.parallel.offload:
            return 0
        gradients = self._accumulated_gradients(config, size) if stage > 1 else 0
        return (state_bytes(config) + gradients) * config.parallel.replicate / self.machine.ranks

    def _unsharded(self, config: Config, size: int, stage: ZeroStage) -> float:
        """The weights and the gradients that a ZeRO stage keeps unsharded during a step."""
        weights = self.machine.dtype.itemsize * size_of(config).parameters if stage < 3 else 0
        gradients = self._accumulated_gradients(config, size) if stage == 1 else 0
        return (weights + gradients) / config.parallel.tensor

    def _accumulated_gradients(self, config: Config, size: int) -> int:
        return 4 * size_of(config).parameters if size < rows_per_rank(config, self.machine.ranks) else 0
