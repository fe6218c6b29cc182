"""Write a checkpoint. Training waits only while the tensors are copied to CPU memory."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from llmtrain.checkpoint.folders import damaged_name, new_partial
from llmtrain.checkpoint.manifest import Manifest, Sharding, StoredShard, write_manifest
from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from llmtrain.runtime.shards import Shard
from llmtrain.runtime.world import World
from llmtrain.storage.atomic import sync, write_atomically

CHUNK_ELEMENTS = 2**18  # A chunk is small enough to stay in the CPU cache while it is hashed and written.
# The safetensors name of each dtype. Other dtypes are stored as fp32, which holds their values exactly.
STORED_TYPES = {torch.float32: "F32", torch.float64: "F64", torch.int32: "I32", torch.int64: "I64"}

T = TypeVar("T")


class Snapshot:
    """This rank's shards of a checkpoint, in CPU buffers that every save reuses."""

    def __init__(self, tensors: Mapping[str, Shard], world: World) -> None:
        self.world, self.file = world, f"rank-{world.rank:05d}.safetensors"
        self.layouts, self.index, indexes_to_write = _assign_writers(tensors, self.file, world)
        self.shapes_and_dtypes = _shapes_and_dtypes(tensors)
        self.copies = {
            name: torch.empty(
                shard.local.shape, dtype=_stored_type(shard), device="cpu", pin_memory=shard.local.is_cuda
            )
            for name, shard in tensors.items()
            if self.index[name] in indexes_to_write
        }

    def matches(self, tensors: Mapping[str, Shard]) -> bool:
        return self.shapes_and_dtypes == _shapes_and_dtypes(tensors)

    def take(self, tensors: Mapping[str, Shard]) -> None:
        for name, copy in self.copies.items():
            copy.copy_(tensors[name].local, non_blocking=True)
        if self.world.device.type == "cuda":
            torch.cuda.current_stream(self.world.device).synchronize()

    def is_finite(self) -> bool:
        return not self.world.any(not all(np.isfinite(chunk).all() for chunk in _chunks(self.copies)))

    def save(self, run: RunFolder, path: Path, files: Mapping[str, bytes], state: dict[str, Any]) -> None:
        """Each rank writes one file into a hidden folder. Rank 0 then adds the manifest and renames the folder."""
        world = self.world

        def with_retries(action: Callable[[], T]) -> T:
            try:
                return run.write(action) if world.is_rank_zero else run.retry(action)
            except OSError as error:
                raise UserError(
                    f"Cannot save to {path.parent}: {error.strerror or error}. Earlier checkpoints are intact. "
                    "Fix the problem and rerun the command to resume."
                ) from None

        def write() -> dict[str, str]:
            return {self.file: _write_safetensors(partial / self.file, self.copies)} if self.copies else {}

        def add_manifest() -> None:
            checksums = {
                name: digest for rank_checksums in checksums_by_rank for name, digest in rank_checksums.items()
            }
            for name in checksums:  # Raises if another node's file has not arrived.
                (partial / name).stat()
            for name, content in files.items():
                write_atomically(partial / name, content)
                checksums[name] = xxhash.xxh3_128_hexdigest(content)
            write_manifest(partial, Manifest(checksums, self.layouts, self.index, state))

        def publish() -> None:
            if path.exists() and not partial.exists():  # NFS reported an error for a rename that worked.
                return
            if path.exists():  # A damaged or half-copied checkpoint of a step that has been trained again.
                path.rename(path.with_name(damaged_name(path.name)))
            partial.rename(path)

        partial = world.on_rank_zero(lambda: with_retries(lambda: new_partial(path.parent)))
        try:
            checksums_by_rank = _gather_on_rank_zero(world.on_all_ranks(lambda: with_retries(write)), world)
            world.on_rank_zero(lambda: [with_retries(add_manifest), with_retries(publish)])
            world.on_rank_zero(lambda: with_retries(lambda: sync(path.parent)))
        except UserError:
            if world.is_rank_zero:  # On a full disk, this frees the space to log the error.
                shutil.rmtree(partial, ignore_errors=True)
            raise


def _stored_type(shard: Shard) -> torch.dtype:
    return shard.local.dtype if shard.local.dtype in STORED_TYPES else torch.float32


def _shapes_and_dtypes(tensors: Mapping[str, Shard]) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    return {name: (shard.shape, shard.local.dtype) for name, shard in tensors.items()}


def _write_safetensors(path: Path, tensors: Mapping[str, Tensor]) -> str:
    """Write the file and return its checksum. The safetensors library cannot hash the bytes as it writes them."""
    entries, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": STORED_TYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    prefix, digest = memoryview(len(header).to_bytes(8, "little") + header), xxhash.xxh3_128()
    with path.open("wb") as file:
        for content in (prefix, *(chunk.data for chunk in _chunks(tensors))):
            digest.update(content)
            file.write(content)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()


def _chunks(tensors: Mapping[str, Tensor]) -> Iterator[np.ndarray]:
    for tensor in tensors.values():
        values = tensor.numpy().reshape(-1)
        yield from (values[start : start + CHUNK_ELEMENTS] for start in range(0, len(values), CHUNK_ELEMENTS))


def _assign_writers(
    tensors: Mapping[str, Shard], file: str, world: World
) -> tuple[list[Sharding], dict[str, int], set[int]]:
    """Decide which rank writes each shard. A replicated shard is written by the lowest rank that holds it.

    Return the distinct shardings (complete only on rank 0), each tensor's index into that list, and the indexes of the
    shardings for which this rank writes a shard.
    """
    # Ranks send one entry per distinct sharding, because there are far fewer shardings than tensors.
    keys = {name: (shard.shape, shard.placement) for name, shard in tensors.items()}
    shards = {keys[name]: StoredShard(file, shard.offset, tuple(shard.local.shape)) for name, shard in tensors.items()}
    writers: list[dict[tuple[int, ...], StoredShard]] = [{} for _ in shards]
    assigned = [
        {
            n
            for n, shard in enumerate(rank_shards)
            if all(shard.size) and writers[n].setdefault(shard.offset, shard) is shard
        }
        for rank_shards in _gather_on_rank_zero(list(shards.values()), world)
    ]
    received = assigned[:1] or [set()]
    if world.control is not None:
        dist.scatter_object_list(received, assigned if world.is_rank_zero else None, 0, world.control)
    shardings = [Sharding(shape, tuple(parts.values())) for (shape, _), parts in zip(shards, writers, strict=True)]
    return shardings, {name: list(shards).index(key) for name, key in keys.items()}, received[0]


def _gather_on_rank_zero(value: T, world: World) -> list[T]:
    """Gather every rank's value on rank 0. Other ranks get an empty list, so their memory use stays constant."""
    values = [value] * world.size if world.is_rank_zero else []
    if world.control is not None:
        dist.gather_object(value, values or None, 0, world.control)
    return values
