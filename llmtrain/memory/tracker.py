"""An account of when each tensor's memory is taken and given back, kept while a step runs on fake tensors.

torch's own trackers count as they go, so they cannot tell what a compiler would never have stored. This one counts
afterwards. A value is fused if it is made element by element in compiled code, is read only by such operators and by
reductions, and does not leave that code. It takes no memory, and keeps alive what it would be rebuilt from.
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

PARTS = ("weights", "gradients", "optimizer", "activations", "loss")
PEAK, HOST = "peak", "host"

# Beside the operators that torch tags as such.
POINTWISE = {"_to_copy", "cat", "stack", "constant_pad_nd", "slice_backward", "select_backward", "native_dropout"}
REDUCTIONS = {"native_layer_norm", "native_layer_norm_backward", "_softmax", "_softmax_backward_data"}
FSDP_BUFFERS = {
    "fsdp::all_gather_copy_in": "weights",
    "fsdp::split_with_sizes_copy": "weights",
    "fsdp::chunk_cat": "gradients",
}

Usage = dict[str, int]  # Bytes: the most of each part, and under PEAK the most of all together.


@dataclass(eq=False, slots=True)
class Entry:
    size: int
    part: str
    born: int
    died: float = math.inf
    fused: bool = False
    sources: list["Entry"] = field(default_factory=list)


class MemoryTracker(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.part = "optimizer"  # Of what is made from now on.
        self.may_fuse = False
        self.clock = 0
        self.entries: list[Entry] = []
        self.alive: dict[int, Entry] = {}
        self.marks: dict[int, Iterable[Hashable]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        resize = UntypedStorage.resize_

        def resized(storage: UntypedStorage, size: int) -> None:
            resize(storage, size)
            if entry := self.alive.get(id(storage)):
                entry.died, entry.fused = self.clock, False
                self._add(storage, Entry(size, "weights", self.clock))

        # FSDP frees and regains its gathered weights this way, which is no operator.
        with mock.patch.object(UntypedStorage, "resize_", resized), self:
            yield

    def mark(self, *names: Hashable) -> None:
        """Begin a stretch of time, which `usage` reports under each of its names."""
        self.clock += 1
        self.marks[self.clock] = names

    def assign(self, tensors: Any, part: str) -> None:
        for entry in self._known(tensors):
            entry.part, entry.fused = part, False

    def compiler(self, function: Callable[..., Any], **_: Any) -> Callable[..., Any]:
        """Stands in for `torch.compile`."""

        def compiled(*inputs: Any, **options: Any) -> Any:
            before, self.may_fuse = self.may_fuse, True
            outputs = function(*inputs, **options)
            self.may_fuse = before
            self._store([inputs, outputs])
            for tensor in tensors_in([inputs, outputs]):
                if tensor.grad_fn:
                    tensor.register_hook(self._store)
            return outputs

        return compiled

    def usage(self) -> dict[Hashable, Usage]:
        for entry in reversed(self.entries):
            for source in entry.sources if entry.fused else ():
                source.died = max(source.died, entry.died)
        changes = defaultdict(list)
        for entry in self.entries:
            if not entry.fused:
                changes[entry.born].append((entry.part, entry.size))
                changes[entry.died + 1].append((entry.part, -entry.size))  # type: ignore[index]

        held = dict.fromkeys((*PARTS, HOST), 0)
        found: dict[Hashable, Usage] = defaultdict(lambda: dict.fromkeys((*PARTS, HOST, PEAK), 0))
        names: Iterable[Hashable] = ()
        for moment in range(self.clock + 1):
            for part, size in changes[moment]:
                held[part] += size
            names = self.marks.get(moment, names)
            now = held | {PEAK: sum(held.values()) - held[HOST]}
            for name in names:
                found[name] = most(found[name], now)
        return dict(found)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.prim.device.default and isinstance(args[0], FakeTensor):  # Most calls are this one.
            return args[0].fake_device
        name = operator._schema.name
        if name == "_c10d_functional::wait_tensor":  # On fake tensors it would return a copy.
            return args[0]
        results = operator(*args, **(kwargs or {}))
        short = name.partition("::")[2]
        if operator.namespace == "prim" or operator.is_view or short == "_unsafe_view":
            return results

        self.clock += 1
        shape_only = short.endswith("_like") or short.startswith("new_")
        read = [] if shape_only else self._known([args, kwargs])
        fusible = self.may_fuse and not operator._schema.is_mutable
        pointwise = fusible and (torch.Tag.pointwise in operator.tags or short in POINTWISE)
        if not (pointwise or (fusible and (torch.Tag.reduction in operator.tags or short in REDUCTIONS))):
            for entry in read:
                entry.part, entry.fused = FSDP_BUFFERS.get(name, entry.part), False
        is_cast = short == "_to_copy" and [entry.part for entry in read] in (["weights"], [HOST])
        for storage in _storages(results):
            if id(storage) not in self.alive:
                part = "weights" if is_cast and self.part != "optimizer" else self.part
                self._add(storage, Entry(storage.nbytes(), part, self.clock, fused=pointwise, sources=read))
                weakref.finalize(storage, self._release, id(storage)).atexit = False
        return results

    def _add(self, storage: UntypedStorage, entry: Entry) -> None:
        self.entries.append(entry)
        self.alive[id(storage)] = entry

    def _release(self, key: int) -> None:
        self.alive.pop(key).died = self.clock

    def _store(self, tensors: Any) -> None:
        for entry in self._known(tensors):
            entry.fused = False

    def _known(self, tensors: Any) -> list[Entry]:
        return [self.alive[id(storage)] for storage in _storages(tensors) if id(storage) in self.alive]


def most(a: Usage, b: Usage) -> Usage:
    return {part: max(a[part], b[part]) for part in a}


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(inner)


def _storages(value: Any) -> Iterator[UntypedStorage]:
    for tensor in tensors_in(value):
        if is_traceable_wrapper_subclass(tensor):  # Such as a DTensor, whose own storage is a pretence.
            yield from _storages([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
        elif isinstance(tensor, FakeTensor):
            yield tensor.untyped_storage()
