"""The ranks of a job, and the collectives that they use to agree on decisions."""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from llmtrain.errors import UserError
from llmtrain.runtime.device import claim_device

TIMEOUT = timedelta(minutes=30)

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    # A gloo group for control messages, which must not wait for the GPU. None in a single process.
    control: dist.ProcessGroup | None = None
    store: dist.Store | None = None

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a device tensor over all ranks, in place."""
        if self.control is not None:
            dist.all_reduce(tensor)
        return tensor

    def max(self, value: float) -> float:
        tensor = torch.tensor(value, dtype=torch.float64)
        if self.control is not None:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.control)
        return tensor.item()

    def min(self, value: float) -> float:
        return -self.max(-value)

    def any(self, flag: bool) -> bool:
        return self.max(flag) > 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.control is not None:
            dist.all_gather_object(values, value, self.control)
        return values

    def first_error(self, message: str | None) -> str | None:
        """The error message of the lowest rank that has one."""
        return next(filter(None, self.gather(message))) if self.any(bool(message)) else None

    def on_all_ranks(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank. If it raises a `UserError` on any rank, raise one on all of them."""
        try:
            result = work()
        except UserError as error:
            self.first_error(str(error))
            raise
        if other_ranks_error := self.first_error(None):
            raise UserError(other_ranks_error)
        return result

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and broadcast its result or its `UserError`."""
        result: list[Any] = [self.on_all_ranks(work if self.is_rank_zero else lambda: None)]
        if self.control is not None:
            dist.broadcast_object_list(result, 0, self.control)
        return result[0]  # type: ignore[no-any-return]


@contextmanager
def join_world(timeout: timedelta = TIMEOUT) -> Iterator[World]:
    """Join the other ranks if torchrun or srun started any. `timeout` applies to every collective."""
    device = claim_device()
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(device)
        return
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    with connect(dist.PrefixStore(_new_key_prefix(store, rank, size), store), rank, size, device, timeout) as world:
        yield world


def _new_key_prefix(store: dist.Store, rank: int, size: int) -> str:
    """Agree on a new prefix for store keys, because after a restart the store still has the dead ranks' addresses.

    Each rank posts a random id, and rank 0 answers that id with the prefix. torchrun's restart count cannot serve as
    the prefix, because each node counts only the restarts that it caused.
    """
    random_id = uuid.uuid4().hex
    if rank > 0:
        store.set(f"asking/{rank}", random_id)
        prefix = store.get(f"answer/{random_id}").decode()
        store.add(f"{prefix}/answered", 1)
        return prefix
    # Some requests may be left over from dead ranks, so keep answering until every live rank has confirmed.
    while store.add(f"{random_id}/answered", 0) < size - 1:
        requests = store.multi_get([f"asking/{other}" for other in range(1, size)])
        keys = [f"answer/{request.decode()}" for request in requests]
        store.multi_set(keys, [random_id] * len(keys))  # type: ignore[attr-defined]
        time.sleep(0.05)
    return random_id


@contextmanager
def connect(
    store: dist.Store, rank: int, size: int, device: torch.device, timeout: timedelta = TIMEOUT
) -> Iterator[World]:
    # The process groups of a device mesh use torch's default timeouts, so change the defaults. NCCL's default of 10
    # minutes can be too short for compiling.
    distributed_c10d.default_pg_timeout = distributed_c10d.default_pg_nccl_timeout = timeout
    backend, device_id = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=device_id)
    yield (world := World(device, rank, size, dist.new_group(backend="gloo"), store))
    # Skipped after an exception, since it would wait for ranks that may be stuck in a collective.
    dist.destroy_process_group()
    # Dropping the last reference joins the group's threads. Otherwise one of them may still be freeing the final
    # collective's tensor while Python exits, which aborts the process.
    object.__setattr__(world, "control", None)
