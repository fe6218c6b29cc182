"""Fake tensors and a fake process group, to run the real code at any scale in one process with no tensor data."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore

from llmtrain.runtime.world import World


class FakeTensors(FakeTensorMode):
    """A `FakeTensorMode` that starts faking tensors only when the model is moved off the meta device.

    Earlier tensors must be real, because FSDP reads the values in its device mesh, and because faking FSDP's per-rank
    view of each weight is slow.
    """

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.is_faking = False
        # Turn off the memo: it holds weak references, and `to_empty` cannot replace a weakly referenced parameter.
        self.fake_tensor_converter.set_tensor_memo = lambda *_: None  # type: ignore[method-assign]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator is torch.ops.aten.empty_like.default and kwargs.get("device") == torch.device("cpu"):
            self.is_faking = True
        return (
            super().__torch_dispatch__(operator, types, args, kwargs) if self.is_faking else operator(*args, **kwargs)
        )


@contextmanager
def fake_world(ranks: int, rank: int = 0) -> Iterator[World]:
    """A process group whose collectives do nothing. The process must not have a default group already."""
    hook = sys.excepthook  # `init_process_group` installs a hook that prefixes tracebacks with the rank.
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield World(torch.device("cpu"), rank, ranks, dist.group.WORLD if ranks > 1 else None)
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook
        _clear_sharding_prop_cache()  # Otherwise a later world with an equal mesh would reuse the old groups.
