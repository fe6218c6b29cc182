"""Record when each tensor is allocated and freed while a step runs on fake tensors.

The totals are computed afterwards, so that they can leave out the tensors that `torch.compile` would fuse away. A
tensor counts as fused if a pointwise operator in compiled code creates it, only pointwise operators and reductions read
it, and the compiled code does not return it. A fused tensor takes no memory, but keeps its inputs alive.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor, UntypedStorage
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

CATEGORIES = ("weights", "gradients", "optimizer", "activations", "loss")
PEAK, HOST = "peak", "host"

# Operators to treat as pointwise or as reductions, in addition to those that torch tags.
POINTWISE = {"_to_copy", "cat", "stack", "constant_pad_nd", "slice_backward", "select_backward", "native_dropout"}
REDUCTIONS = {"native_layer_norm", "native_layer_norm_backward", "_softmax", "_softmax_backward_data"}
FSDP_BUFFERS = {
    "fsdp::all_gather_copy_in": "weights",
    "fsdp::split_with_sizes_copy": "weights",
    "fsdp::chunk_cat": "gradients",
}

Usage = dict[str, int]  # Peak bytes for each of CATEGORIES, for host memory (HOST), and for the device in total (PEAK).


@dataclass(eq=False, slots=True)
class Allocation:
    size: int
    category: str
    start: int  # The tracker's clock, which counts operators.
    end: float = math.inf
    fused: bool = False
    sources: list["Allocation"] = field(default_factory=list)


class MemoryTracker(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.category = "optimizer"  # New allocations go into this category.
        self.is_compiled = False
        self.clock = 0
        self.allocations: list[Allocation] = []
        self.live: dict[int, Allocation] = {}
        self.phases: dict[int, Iterable[Hashable]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        resize = UntypedStorage.resize_

        def resized(storage: UntypedStorage, size: int) -> None:
            resize(storage, size)
            if allocation := self.live.get(id(storage)):
                allocation.end, allocation.fused = self.clock, False
                self._add(storage, Allocation(size, "weights", self.clock))

        # FSDP frees and reallocates its all-gathered weights with `resize_`, which is not a dispatched operator.
        with mock.patch.object(UntypedStorage, "resize_", resized), self:
            yield

    def begin_phase(self, *names: Hashable) -> None:
        """Start a new phase. `usage` reports its peak memory under each of these names."""
        self.clock += 1
        self.phases[self.clock] = names

    def assign(self, tensors: Any, category: str) -> None:
        for allocation in self._allocations_of(tensors):
            allocation.category, allocation.fused = category, False

    def wrap(self, function: Callable[..., Any], compiled: bool = True, **_: Any) -> Callable[..., Any]:
        """A stand-in for `torch.compile`, or for `torch.compiler.disable` if `compiled` is False."""

        def wrapped(*inputs: Any, **options: Any) -> Any:
            was_compiled, self.is_compiled = self.is_compiled, compiled
            outputs = function(*inputs, **options)
            self.is_compiled = was_compiled
            self._materialize([inputs, outputs])
            for tensor in tensors_in([inputs, outputs]):
                if tensor.grad_fn:
                    tensor.register_hook(self._materialize)
            return outputs

        return wrapped

    def usage(self) -> dict[Hashable, Usage]:
        for allocation in reversed(self.allocations):
            for source in allocation.sources if allocation.fused else ():
                source.end = max(source.end, allocation.end)
        changes = defaultdict(list)
        for allocation in self.allocations:
            if not allocation.fused:
                changes[allocation.start].append((allocation.category, allocation.size))
                changes[allocation.end + 1].append((allocation.category, -allocation.size))  # type: ignore[index]

        used = dict.fromkeys((*CATEGORIES, HOST), 0)
        peaks: dict[Hashable, Usage] = defaultdict(lambda: dict.fromkeys((*CATEGORIES, HOST, PEAK), 0))
        names: Iterable[Hashable] = ()
        for time in range(self.clock + 1):
            for category, size in changes[time]:
                used[category] += size
            names = self.phases.get(time, names)
            now = used | {PEAK: sum(used.values()) - used[HOST]}
            for name in names:
                peaks[name] = max_usage(peaks[name], now)
        return dict(peaks)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.prim.device.default and isinstance(args[0], FakeTensor):  # A fast path.
            return args[0].fake_device
        name = operator._schema.name
        if name == "_c10d_functional::wait_tensor":  # On fake tensors it would return a copy.
            return args[0]
        results = operator(*args, **(kwargs or {}))
        short_name = name.partition("::")[2]
        if operator.namespace == "prim" or operator.is_view or short_name == "_unsafe_view":
            return results

        self.clock += 1
        shape_only = short_name.endswith("_like") or short_name.startswith("new_")
        inputs = [] if shape_only else self._allocations_of([args, kwargs])
        fusible = self.is_compiled and not operator._schema.is_mutable
        pointwise = fusible and (torch.Tag.pointwise in operator.tags or short_name in POINTWISE)
        if not (pointwise or (fusible and (torch.Tag.reduction in operator.tags or short_name in REDUCTIONS))):
            for allocation in inputs:
                allocation.category, allocation.fused = FSDP_BUFFERS.get(name, allocation.category), False
        # A bf16 copy of a weight, or one fetched from the host, counts as weights.
        is_cast = short_name == "_to_copy" and [allocation.category for allocation in inputs] in (["weights"], [HOST])
        for storage in _storages(results):
            if id(storage) not in self.live:
                category = "weights" if is_cast and self.category != "optimizer" else self.category
                self._add(storage, Allocation(storage.nbytes(), category, self.clock, fused=pointwise, sources=inputs))
                weakref.finalize(storage, self._release, id(storage)).atexit = False
        return results

    def _add(self, storage: UntypedStorage, allocation: Allocation) -> None:
        self.allocations.append(allocation)
        self.live[id(storage)] = allocation

    def _release(self, key: int) -> None:
        self.live.pop(key).end = self.clock

    def _materialize(self, tensors: Any) -> None:
        for allocation in self._allocations_of(tensors):
            allocation.fused = False

    def _allocations_of(self, tensors: Any) -> list[Allocation]:
        return [self.live[id(storage)] for storage in _storages(tensors) if id(storage) in self.live]


def max_usage(a: Usage, b: Usage) -> Usage:
    return {category: max(a[category], b[category]) for category in a}


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(inner)


def _storages(value: Any) -> Iterator[UntypedStorage]:
    for tensor in tensors_in(value):
        if is_traceable_wrapper_subclass(tensor):  # Such as a DTensor, which has no real storage of its own.
            yield from _storages([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
        elif isinstance(tensor, FakeTensor):
            yield tensor.untyped_storage()
