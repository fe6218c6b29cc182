"""The memory of a step, from the real model taking it on fake tensors, as the first of any number of ranks."""

import itertools
import pickle
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from llmtrain.config.parallel import ActivationCheckpointing
from llmtrain.config.plugins import load_plugins
from llmtrain.config.schema import Config
from llmtrain.kernels.attention.interface import Attend
from llmtrain.memory.auto_batch import Machine, micro_batch_sizes, recomputations, rows_per_group, search, state_copies
from llmtrain.memory.tracker import HOST, PEAK, MemoryTracker, Usage, most, tensors_in
from llmtrain.model import DotProductAttention
from llmtrain.model.size import size_of
from llmtrain.parallel.compilation import compile_model
from llmtrain.parallel.mesh import make_mesh
from llmtrain.runtime.device import emulating_device, is_cpu
from llmtrain.runtime.fake import FakeTensors, fake_world
from llmtrain.step.settings import RuntimeSettings
from llmtrain.step.stepper import Stepper

DEPTHS = ("layers", "encoder_layers")
SHALLOW = 4  # The two blocks at either end are unlike the rest, since FSDP fetches ahead.
ADAMW_COPIES = 2
WORKING_COPIES = 2  # Of the matrices, in a custom optimizer's step: one to measure the update, and one for its own use.
ATTENTION = {"cuda": "varlen", "cpu": "blocked"}  # A device's fused kernels all keep the same tensors.


class MemoryEstimator:
    """Passes are rehearsed at two small depths, since each further block adds the same. The update is not linear."""

    def __init__(self, config: Config, machine: Machine, copies: float | None = None) -> None:
        """A custom optimizer may not run on fake tensors, so AdamW stands in for it. `copies` is its `state_copies`."""
        self.config, self.machine = config, machine
        self.extra_state = self.extra_in_update = 0
        if config.optim.is_custom:
            copies = state_copies(config, "cpu") if copies is None else copies
            matrices = 4 * size_of(config).matrix_parameters * config.parallel.replicate // machine.ranks
            self.extra_state = round((copies - ADAMW_COPIES) * matrices)
            self.extra_in_update = WORKING_COPIES * matrices
        self.rehearsed: dict[tuple[ActivationCheckpointing, int], Usage] = {}

    def usage(self, recomputation: ActivationCheckpointing, size: int) -> Usage:
        return most(self.passes(recomputation, size), self._update)

    def peak(self, recomputation: ActivationCheckpointing, size: int, enough: float) -> int:
        """The peak, or sooner a part of it that is already above `enough`."""
        passes = self.passes(recomputation, size)[PEAK]
        return passes if passes > enough else max(passes, self._update[PEAK])

    def passes(self, recomputation: ActivationCheckpointing, size: int) -> Usage:
        def at(depths: dict[str, int]) -> dict[Hashable, Usage]:
            config = replace(self.config, model=replace(self.config.model, **depths))  # type: ignore[arg-type]
            return record_passes(config, self.machine, recomputation, size)

        if (recomputation, size) not in self.rehearsed:
            deep = {key: depth for key in DEPTHS if (depth := getattr(self.config.model, key) or 0) > 2 * SHALLOW}
            shallow = dict.fromkeys(deep, SHALLOW)
            base = at(shallow)
            whole = {stretch: dict(usage) for stretch, usage in base.items()}
            for key, depth in deep.items():
                for stretch, usage in at(shallow | {key: SHALLOW + 1}).items():
                    for part, held in usage.items():
                        whole[stretch][part] += (depth - SHALLOW) * (held - base[stretch][part])
            self.rehearsed[recomputation, size] = self._plus(reduce(most, whole.values()), self.extra_state)
        return self.rehearsed[recomputation, size]

    @cached_property
    def _update(self) -> Usage:
        with _on_stage(self.config, self.machine, "none", 1) as (stepper, ledger):
            for weight in stepper.model.parameters():
                weight.grad = torch.empty_like(weight)
            _before_the_update(stepper, ledger, "update")
            stepper.optimizer.step(*torch.ones(3))
        return self._plus(ledger.usage()["update"], self.extra_state + self.extra_in_update)

    def _plus(self, usage: Usage, optimizer_bytes: int) -> Usage:
        offloaded = self.config.parallel.offload and self.machine.device_type != "cpu"
        return usage | {part: usage[part] + optimizer_bytes for part in ([HOST] if offloaded else ["optimizer", PEAK])}


def record_passes(
    config: Config, machine: Machine, recomputation: ActivationCheckpointing, size: int
) -> dict[Hashable, Usage]:
    """What is held in each stretch of a step's passes. A stretch is named by its place from either end of its stack."""
    with _on_stage(config, machine, recomputation, size) as (stepper, ledger):
        model, passes = stepper.model, itertools.count()
        turn = 0

        def begin(*_: Any) -> None:
            nonlocal turn
            turn, ledger.part, ledger.may_fuse = next(passes), "activations", False
            ledger.mark((turn, "begin"))

        def enter(places: list[Hashable], direction: str, *_: Any) -> None:
            ledger.part, ledger.may_fuse = "activations", machine.compiled and direction == "backward"
            ledger.mark(*((turn, direction, place) for place in places))

        def leave(places: list[Hashable], block: nn.Module, _: Any, outputs: Any) -> None:
            next(tensors_in(outputs)).register_hook(partial(enter, places, "backward"))
            if block is model.all_blocks()[-1]:
                ledger.part = "loss"

        model.register_forward_pre_hook(begin, prepend=True)
        for name, stack in model.named_modules():
            for index, block in enumerate(stack.values() if name in ("encoder", "blocks") else ()):
                places: list[Hashable] = [(name, i) for i in (index, index - len(stack)) if -2 <= i < 2]
                block.register_forward_pre_hook(partial(enter, places, "forward"))
                block.register_forward_hook(partial(leave, places))
        stepper.optimizer.step = lambda *_: _before_the_update(stepper, ledger)  # type: ignore[method-assign]
        stepper.step([], 1, 1)  # A pass is padded to its full size.
    return ledger.usage()


def _before_the_update(stepper: Stepper, ledger: MemoryTracker, *names: str) -> None:
    gradients = [weight.grad for weight in stepper.model.parameters()]
    ledger.assign(gradients, HOST if _is_offloaded(stepper) else "gradients")
    ledger.part, ledger.may_fuse = "optimizer", False
    ledger.mark(*names)


def _is_offloaded(stepper: Stepper) -> bool:
    return stepper.config.parallel.offload and not is_cpu(stepper.world.device)


@contextmanager
def _on_stage(
    config: Config, machine: Machine, recomputation: ActivationCheckpointing, size: int
) -> Iterator[tuple[Stepper, MemoryTracker]]:
    passes = 1 if size >= rows_per_group(config, machine.ranks) else 2  # Later ones are like the second.
    runtime = RuntimeSettings(
        "", ATTENTION[machine.device_type], recomputation, size, machine.dtype, False, passes, False
    )
    model, ledger = config.model, MemoryTracker()
    config = replace(config, model=replace(model, attention_dropout=0.0))
    if config.optim.is_custom:
        config = replace(config, optim=replace(config.optim, name="adamw", args=None))
    unfused_fp32 = machine.device_type == "cuda" and machine.dtype == torch.float32
    with fake_world(machine.ranks) as world, emulating_device(machine.device_type):
        mesh = make_mesh(config.parallel, world)
        with FakeTensors(), ledger.recording():
            stepper = Stepper(config, mesh, runtime, 0, world)
            for heads in stepper.model.modules():
                if isinstance(heads, DotProductAttention) and (
                    unfused_fp32 or model.attention_dropout or model.attention == "sdpa"
                ):
                    heads.backend = partial(_like_sdpa, heads.backend)
            if machine.compiled:
                compile_model(stepper.model, ledger.compiler)
            ledger.assign([*stepper.model.parameters(), *stepper.model.buffers()], "weights")
            if _is_offloaded(stepper):
                ledger.assign([shard.local for shard in stepper.tensors().values()], HOST)
            yield stepper, ledger


def _like_sdpa(attend: Attend, q: Tensor, k: Tensor, v: Tensor, *spans: Any, **options: Any) -> Tensor:
    """That backend reads the documents' lengths, which fake tensors lack. These are the copies that it keeps."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    return attend(q, k, v, *spans, **options).clone()


def main() -> None:
    """The other end of `fit.in_another_process`."""
    config, machine, copies = pickle.load(sys.stdin.buffer)
    with redirect_stdout(sys.stderr):
        load_plugins(config)
    modes, sizes = recomputations(config), micro_batch_sizes(config, machine)
    with redirect_stdout(sys.stderr):
        found = search(modes, sizes, machine.usable, MemoryEstimator(config, machine, copies).peak)
    pickle.dump(found, sys.stdout.buffer)


if __name__ == "__main__":
    main()
