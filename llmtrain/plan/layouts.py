"""The fastest layout that fits, found with as few rehearsals as will do."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from llmtrain.config.parallel import ActivationCheckpointing, ParallelConfig, layout_of, valid_layouts
from llmtrain.config.schema import Config
from llmtrain.memory.auto_batch import Machine, micro_batch_sizes, recomputations, rows_per_group, search
from llmtrain.memory.estimate import MemoryEstimator
from llmtrain.memory.tracker import PEAK, Usage
from llmtrain.model.plugins import has_plugins
from llmtrain.model.size import size_of, state_bytes
from llmtrain.optim.elementwise import needs_whole_matrices
from llmtrain.optim.trial import try_optimizer
from llmtrain.plan.speed import step_seconds

AXES = ("replicate", "tensor", "context")
WORTH_HAVING = 0.97  # The speeds are too rough to tell a smaller gain.
CAUTION = 0.5  # The loss, which is part of what is in flight, is smaller in a smaller pass.


@dataclass(frozen=True)
class Trial:
    config: Config
    recomputation: ActivationCheckpointing
    micro_batch_size: int
    usage: Usage
    fits: bool


def as_set(config: Config, machine: Machine) -> Trial:
    """What `train` would choose on the layout in the settings."""
    rehearsal = MemoryEstimator(config, machine)
    mode, size, peak = search(
        recomputations(config), micro_batch_sizes(config, machine), machine.usable, rehearsal.peak
    )
    return Trial(config, mode, size, rehearsal.usage(mode, size), peak <= machine.usable)


def fastest(config: Config, machine: Machine, held: Collection[str] = ()) -> Trial:
    """`held` names the keys of `parallel` that must stay as they are. If nothing fits, return a sparing layout."""
    layouts = [
        layout.applied_to(config.parallel)
        for layout in valid_layouts(config.model, machine.ranks)
        if all(getattr(layout, axis) == getattr(config.parallel, axis) for axis in AXES if axis in held)
    ]
    if has_plugins(config):
        # Only a run can check whether a plug-in supports these two axes, so they stay as the user set them.
        asked = config.parallel.tensor, config.parallel.context
        layouts = [parallel for parallel in layouts if (parallel.tensor, parallel.context) == asked]
    if not layouts:
        layout_of(config.parallel, machine.ranks, config.model)  # It says what is wrong.
    if config.optim.is_custom and (reason := try_optimizer(config.optim, "cpu").why_not_sharded):
        layouts = [parallel for parallel in layouts if parallel.replicate == machine.ranks]
        if not layouts:
            raise needs_whole_matrices(config.optim.name, reason, machine.ranks)
    for offload in [config.parallel.offload] if "offload" in held else [False, True]:
        configs = [replace(config, parallel=replace(parallel, offload=offload)) for parallel in layouts]
        if found := _fastest_fitting(configs, machine, config.parallel):
            return found

    def unshared(each: Config) -> tuple[int, ...]:
        return each.parallel.replicate, -each.parallel.tensor * each.parallel.context, -each.parallel.tensor

    sparing = min(configs, key=unshared)
    return as_set(replace(sparing, parallel=_with_most_recomputation(sparing)), machine)


def _with_most_recomputation(config: Config) -> ParallelConfig:
    return replace(config.parallel, activation_checkpointing=recomputations(config)[-1])


def _fastest_fitting(configs: list[Config], machine: Machine, asked: ParallelConfig) -> Trial | None:
    """Go by the speed that each would have if memory were no object, until none could beat the best so far."""

    def seconds_of(config: Config, mode: ActivationCheckpointing, size: int) -> float:
        benefit_of_the_doubt = WORTH_HAVING if config.parallel == asked else 1
        return benefit_of_the_doubt * step_seconds(config, machine.ranks, mode, size)

    options = [
        (rehearsal, mode, {size: seconds_of(config, mode, size) for size in sizes})
        for config in configs
        for rehearsal, sizes in [(MemoryEstimator(config, machine), micro_batch_sizes(config, machine))]
        for mode in recomputations(config)
    ]
    best, to_beat, floor = None, math.inf, Floor(machine)
    for rehearsal, mode, seconds in sorted(options, key=lambda option: min(option[2].values())):
        config = rehearsal.config
        sizes = [size for size in seconds if seconds[size] < to_beat and floor(config, mode, size) <= machine.usable]
        if not sizes:
            continue
        _, size, peak = search([mode], sizes, machine.usable, rehearsal.peak)
        floor.learn(config, mode, size, rehearsal.passes(mode, size))
        if peak <= machine.usable:
            best, to_beat = Trial(config, mode, size, rehearsal.usage(mode, size), True), WORTH_HAVING * seconds[size]
    return best


class Floor:
    """The least that a step can take, if all that other layouts were seen to hold were split without loss."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.a_row: dict[ActivationCheckpointing, list[float]] = defaultdict(
            list
        )  # Activations, over the ranks that share it.
        self.in_flight: list[float] = []  # Gathered weights, their gradients and the loss, over the tensor axis.

    def __call__(self, config: Config, mode: ActivationCheckpointing, size: int) -> float:
        parallel = config.parallel
        activations = size * min(self.a_row[mode], default=0) / (parallel.tensor * parallel.context)
        return self._at_rest(config, size) + activations + min(self.in_flight, default=0) / parallel.tensor

    def learn(self, config: Config, mode: ActivationCheckpointing, size: int, usage: Usage) -> None:
        parallel, activations = config.parallel, usage["activations"]
        self.a_row[mode].append(activations * parallel.tensor * parallel.context / size)
        rest = usage[PEAK] - activations - self._at_rest(config, size)
        self.in_flight.append(CAUTION * max(0, rest) * parallel.tensor)

    def _at_rest(self, config: Config, size: int) -> float:
        if config.parallel.offload:
            return 0
        accumulates = size < rows_per_group(config, self.machine.ranks)
        gradients = 4 * size_of(config).parameters * accumulates
        return (state_bytes(config) + gradients) * config.parallel.replicate / self.machine.ranks
