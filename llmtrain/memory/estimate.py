"""Estimate the memory of a training step by running it on fake tensors, as rank 0 of a fake process group."""

import math
import pickle
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import Any

import dill
import torch
from torch import Tensor, nn

from llmtrain.config.parallel import ActivationCheckpointing, ZeroStage
from llmtrain.config.plugins import load_plugins
from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.kernels.attention.interface import Attend
from llmtrain.memory.auto_batch import (
    EstimateFailed,
    Machine,
    optimizer_state_copies,
    rows_per_rank,
    search_with_zero_stages,
)
from llmtrain.memory.tracker import HOST, PEAK, MemoryTracker, Usage, max_usage, tensors_in
from llmtrain.model import DotProductAttention
from llmtrain.model.plugins import has_plugins
from llmtrain.model.size import size_of
from llmtrain.model.wrappers import plugin_modules
from llmtrain.parallel.compilation import compile_model
from llmtrain.parallel.mesh import make_mesh
from llmtrain.registry import register, registered
from llmtrain.runtime.device import emulating_device
from llmtrain.runtime.fake import FakeTensors, fake_world
from llmtrain.step.settings import RuntimeSettings
from llmtrain.step.stepper import Stepper

ADAMW_STATE_COPIES = 2
# Temporary copies of the matrices in a custom optimizer's step: one to measure the update, and one for the optimizer's
# intermediate results.
TEMPORARY_COPIES = 2
# The backend to simulate. A device's fused backends all save the same tensors.
ATTENTION = {"cuda": "varlen", "cpu": "blocked"}


class MemoryEstimator:
    """Memory estimates for one model and layout, at any activation checkpointing, micro-batch size and ZeRO stage."""

    def __init__(self, config: Config, machine: Machine, state_copies: float | None = None) -> None:
        self.config, self.machine = config, machine
        self.cache: dict[tuple[ActivationCheckpointing, int, ZeroStage], Usage] = {}
        # A custom optimizer might fail on fake tensors. So AdamW is simulated instead, and these byte counts are added
        # to its result to account for the difference.
        self.extra_state = self.extra_temporary = 0
        if config.optim.is_custom:
            copies = optimizer_state_copies(config, "cpu") if state_copies is None else state_copies
            matrices = 4 * size_of(config).matrix_parameters * config.parallel.replicate // machine.ranks
            self.extra_state = round((copies - ADAMW_STATE_COPIES) * matrices)
            self.extra_temporary = TEMPORARY_COPIES * matrices

    def usage(self, mode: ActivationCheckpointing, size: int, zero_stage: ZeroStage = 3) -> Usage:
        return max_usage(self.forward_backward(mode, size, zero_stage), self.optimizer_step)

    def peak(self, mode: ActivationCheckpointing, size: int, zero_stage: ZeroStage = 3) -> int:
        """Peak bytes per rank. To save time, the optimizer step is left out if forward and backward do not fit."""
        peak = self.forward_backward(mode, size, zero_stage)[PEAK]
        return peak if peak > self.machine.usable else max(peak, self.optimizer_step[PEAK])

    def forward_backward(self, mode: ActivationCheckpointing, size: int, zero_stage: ZeroStage = 3) -> Usage:
        """The memory usage of the forward and backward passes.

        A deep model is simulated at two small depths, and the memory of each phase is extrapolated linearly.
        """

        def simulate(depths: dict[str, int]) -> dict[Hashable, Usage]:
            return simulate_forward_backward(_with_depths(self.config, depths), self.machine, mode, size, zero_stage)

        if (key := (mode, size, zero_stage)) not in self.cache:
            period, depths = _period(self.config), _small_depths(self.config)
            base = simulate(depths)
            full = {phase: dict(usage) for phase, usage in base.items()}
            for stack, depth in depths.items():
                periods = (getattr(self.config.model, stack) - depth) // period
                for phase, usage in simulate(depths | {stack: depth + period}).items():
                    for category, used in usage.items():
                        full[phase][category] += periods * (used - base[phase][category])
            self.cache[key] = self._add_to_optimizer(reduce(max_usage, full.values()), self.extra_state)
        return self.cache[key]

    @cached_property
    def optimizer_step(self) -> Usage:
        """The optimizer step's memory usage. It is not linear in the depth, so all layers are simulated."""
        with _fake_stepper(self.config, self.machine, "none", 1, 3) as (stepper, tracker):
            for weight in stepper.optimizer.weights.values():
                weight.grad = torch.empty_like(weight)
            _begin_optimizer_step(stepper, tracker, self.machine, "optimizer")
            stepper.optimizer.step(*torch.ones(3))
        return self._add_to_optimizer(tracker.usage()["optimizer"], self.extra_state + self.extra_temporary)

    def _add_to_optimizer(self, usage: Usage, extra: int) -> Usage:
        categories = [HOST] if _is_offloaded(self.config, self.machine) else ["optimizer", PEAK]
        return usage | {category: usage[category] + extra for category in categories}


def _period(config: Config) -> int:
    """The period of the layer pattern. Built-in sliding and full attention use nearly the same memory."""
    model = config.model
    return math.lcm(len(model.layer_types), model.full_every or 1) if model.layer_types else 1


def _end_blocks(config: Config) -> int:
    """The number of blocks at each end of a stack where the peak can occur: one period, plus one for FSDP prefetch."""
    return _period(config) + 1


def _small_depths(config: Config) -> dict[str, int]:
    """The reduced depth to simulate, for each stack of blocks that is deep enough to extrapolate.

    The reduced stack starts and ends with the same layer types as the full stack.
    """
    period, smallest, depths = _period(config), 2 * _end_blocks(config), {}
    for key in ("layers", "encoder_layers"):
        full = getattr(config.model, key) or 0
        small = smallest + (full - smallest) % period
        if full >= 2 * small + period:
            a, b, c = (size_of(_with_depths(config, {key: n})).parameters for n in (small, small + period, full))
            # Extrapolate only if the parameter count is linear in the depth. A plug-in's size may vary by layer.
            if (c - a) * period == (b - a) * (full - small):
                depths[key] = small
    return depths


def _with_depths(config: Config, depths: dict[str, Any]) -> Config:
    return replace(config, model=replace(config.model, **depths))


def simulate_forward_backward(
    config: Config, machine: Machine, mode: ActivationCheckpointing, size: int, zero_stage: ZeroStage = 3
) -> dict[Hashable, Usage]:
    """The memory in each phase of a step.

    A phase is the forward or the backward pass of a block. It is named by the block's index from the nearer end of its
    stack, so that models of different depths have the same phases.
    """
    with _fake_stepper(config, machine, mode, size, zero_stage) as (stepper, tracker):
        model, ends, micro_batch = stepper.model, _end_blocks(config), -1

        def begin_micro_batch(*_: Any) -> None:
            nonlocal micro_batch
            micro_batch += 1
            tracker.category, tracker.is_compiled = "activations", False
            tracker.begin_phase((micro_batch, "embedding"))

        def begin_block(names: list[Hashable], direction: str, *_: Any) -> None:
            tracker.category, tracker.is_compiled = "activations", machine.compiled and direction == "backward"
            tracker.begin_phase(*((micro_batch, direction, name) for name in names))

        def end_block(names: list[Hashable], block: nn.Module, _: Any, outputs: Any) -> None:
            next(tensors_in(outputs)).register_hook(partial(begin_block, names, "backward"))
            if block is model.all_blocks()[-1]:
                tracker.category = "loss"

        model.register_forward_pre_hook(begin_micro_batch, prepend=True)
        for stack_name, stack in model.named_modules():
            for index, block in enumerate(stack.values() if stack_name in ("encoder", "blocks") else ()):
                names: list[Hashable] = [(stack_name, i) for i in (index, index - len(stack)) if -ends <= i < ends]
                block.register_forward_pre_hook(partial(begin_block, names, "forward"))
                block.register_forward_hook(partial(end_block, names))
        stepper.optimizer.step = lambda *_: _begin_optimizer_step(stepper, tracker, machine)  # type: ignore[method-assign]
        tracker.category = "weights"  # The first allocations are the weights' bf16 copies.
        stepper.step([], 1, 1)  # No data is needed, because a micro-batch is padded to its full size.
    return tracker.usage()


def _begin_optimizer_step(stepper: Stepper, tracker: MemoryTracker, machine: Machine, *phase_names: str) -> None:
    gradients = [weight.grad for weight in stepper.model.parameters()]
    tracker.assign(gradients, HOST if _is_offloaded(stepper.config, machine) else "gradients")
    tracker.category, tracker.is_compiled = "optimizer", False
    tracker.begin_phase(*phase_names)


def _is_offloaded(config: Config, machine: Machine) -> bool:
    return config.parallel.offload and machine.device_type != "cpu"


@contextmanager
def _fake_stepper(
    config: Config, machine: Machine, mode: ActivationCheckpointing, size: int, zero_stage: ZeroStage
) -> Iterator[tuple[Stepper, MemoryTracker]]:
    # Later micro-batches have the same peak as the second.
    micro_batches = 1 if size >= rows_per_rank(config, machine.ranks) else 2
    attention, model, tracker = ATTENTION[machine.device_type], config.model, MemoryTracker()
    runtime = RuntimeSettings(
        "", attention, mode, size, machine.dtype, False, micro_batches, False, zero_stage=zero_stage
    )
    fp32_on_gpu = machine.device_type == "cuda" and machine.dtype == torch.float32
    needs_sdpa = fp32_on_gpu or model.attention_dropout or model.attention == "sdpa"
    config = replace(config, model=replace(model, attention_dropout=0.0))
    if config.optim.is_custom:
        config = replace(config, optim=replace(config.optim, name="adamw", args=None))
    with _blame_plugins(config), fake_world(machine.ranks) as world, emulating_device(machine.device_type):
        mesh = make_mesh(config.parallel, world)
        with FakeTensors(), tracker.recording():
            stepper = Stepper(config, mesh, runtime, 0, world)
            for module in stepper.model.modules():
                if needs_sdpa and isinstance(module, DotProductAttention):
                    module.backend = partial(_like_sdpa, module.backend)
            if machine.compiled:
                compile_model(stepper.model, tracker.wrap)
                for module in plugin_modules(stepper.model).values():
                    if module.llmtrain_plugin.kind == "mixer" and not module.llmtrain_takes_batch:
                        module.forward = tracker.wrap(module.forward, compiled=False)  # It runs once per document.
            tracker.assign([*stepper.model.parameters(), *stepper.model.buffers()], "weights")
            if _is_offloaded(config, machine):
                tracker.assign([shard.local for shard in stepper.tensors().values()], HOST)
            yield stepper, tracker


@contextmanager
def _blame_plugins(config: Config) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not has_plugins(config):
            raise
        first_line = str(error).strip().partition("\n")[0][:100]
        raise EstimateFailed(
            "a plug-in cannot run on fake tensors, which have shapes but no values "
            f"({type(error).__name__}: {first_line})"
        ) from error


def _like_sdpa(attend: Attend, q: Tensor, k: Tensor, v: Tensor, *spans: Any, **options: Any) -> Tensor:
    """The sdpa backend cannot run on fake tensors, so run a fused one and make the copies that sdpa would save."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    return attend(q, k, v, *spans, **options).clone()


def main() -> None:
    """The entry point of the subprocess that `search_in_subprocess` starts."""
    config, machine, state_copies, plugins = pickle.load(sys.stdin.buffer)
    with redirect_stdout(sys.stderr):  # A plug-in may print.
        load_plugins(config)
        for (kind, name), plugin in dill.loads(plugins).items():
            if name not in registered(kind):
                register(kind, name)(plugin)
        try:
            choice = search_with_zero_stages(config, machine, MemoryEstimator(config, machine, state_copies).peak)
        except UserError as error:
            sys.exit(str(error))
    pickle.dump(choice, sys.stdout.buffer)


if __name__ == "__main__":
    main()
