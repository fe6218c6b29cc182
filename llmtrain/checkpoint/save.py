"""Write a checkpoint and publish it. Training waits only for the copy that the rest works on."""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from llmtrain.checkpoint.manifest import Box, Layout, Manifest, write_manifest
from llmtrain.checkpoint.names import damaged_name
from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from llmtrain.runtime.shards import Shard
from llmtrain.runtime.world import World
from llmtrain.storage.atomic import sync, write_atomically

PARTIAL = ".partial-"
CHUNK_ELEMENTS = 2**18  # Hashed and written while it is still in the cache.
# As safetensors names them. Any other type is stored as fp32, which holds its values exactly.
STORED_TYPES = {torch.float32: "F32", torch.float64: "F64", torch.int32: "I32", torch.int64: "I64"}

T = TypeVar("T")


class Snapshot:
    """This rank's share of a checkpoint, in host memory that every save uses again."""

    def __init__(self, tensors: Mapping[str, Shard], world: World) -> None:
        self.world, self.file = world, f"rank-{world.rank:05d}.safetensors"
        self.layouts, self.index, mine = _plan(tensors, self.file, world)
        self.kinds = _kinds(tensors)
        self.copies = {
            name: torch.empty(
                shard.local.shape, dtype=_stored_type(shard), device="cpu", pin_memory=shard.local.is_cuda
            )
            for name, shard in tensors.items()
            if self.index[name] in mine
        }

    def fits(self, tensors: Mapping[str, Shard]) -> bool:
        return self.kinds == _kinds(tensors)

    def take(self, tensors: Mapping[str, Shard]) -> None:
        for name, copy in self.copies.items():
            copy.copy_(tensors[name].local, non_blocking=True)
        if self.world.device.type == "cuda":
            torch.cuda.current_stream(self.world.device).synchronize()

    def is_finite(self) -> bool:
        return not self.world.any(not all(np.isfinite(chunk).all() for chunk in _chunks(self.copies)))

    def save(self, run: RunFolder, path: Path, files: Mapping[str, bytes], state: dict[str, Any]) -> None:
        """Each rank writes one file into a hidden folder. Once all are on disk, rank 0 adds the rest and renames."""
        world = self.world

        def writing(action: Callable[[], T]) -> T:
            try:
                return run.write(action) if world.is_rank_zero else run.retry(action)
            except OSError as error:
                raise UserError(
                    f"Cannot save to {path.parent}: {error.strerror or error}. Earlier checkpoints are intact, "
                    "and once that is fixed the same command resumes."
                ) from None

        def write() -> dict[str, str]:
            return {self.file: _write_safetensors(partial / self.file, self.copies)} if self.copies else {}

        def complete() -> None:
            checksums = {name: digest for each in written for name, digest in each.items()}
            for name in checksums:  # Raises if another node's file has not arrived.
                (partial / name).stat()
            for name, content in files.items():
                write_atomically(partial / name, content)
                checksums[name] = xxhash.xxh3_128_hexdigest(content)
            write_manifest(partial, Manifest(checksums, self.layouts, self.index, state))

        def publish() -> None:
            if path.exists() and not partial.exists():  # NFS reported an error for a rename that worked.
                return
            if path.exists():  # A checkpoint that was damaged or half copied, and has been trained again.
                path.rename(path.with_name(damaged_name(path.name)))
            partial.rename(path)

        partial = world.on_rank_zero(lambda: writing(lambda: new_partial(path.parent)))
        try:
            written = _to_first(world.on_all_ranks(lambda: writing(write)), world)
            world.on_rank_zero(lambda: [writing(complete), writing(publish)])
            world.on_rank_zero(lambda: writing(lambda: sync(path.parent)))
        except UserError:
            if world.is_rank_zero:  # On a full disk, this makes room to say so.
                shutil.rmtree(partial, ignore_errors=True)
            raise


def _stored_type(shard: Shard) -> torch.dtype:
    return shard.local.dtype if shard.local.dtype in STORED_TYPES else torch.float32


def _kinds(tensors: Mapping[str, Shard]) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    return {name: (shard.shape, shard.local.dtype) for name, shard in tensors.items()}


def new_partial(parent: Path) -> Path:
    """A hidden folder, in place of any that a kill left."""
    clear_leftovers(parent)
    parent.mkdir(exist_ok=True)
    (folder := _unused_name(parent)).mkdir()
    return folder


def clear_leftovers(parent: Path) -> None:
    for leftover in parent.glob(f"{PARTIAL}*"):
        shutil.rmtree(leftover, ignore_errors=True)


def delete(checkpoint: Path) -> None:
    """Renamed first, so that a kill leaves no half-deleted checkpoint under a real name."""
    shutil.rmtree(checkpoint.rename(_unused_name(checkpoint.parent)), ignore_errors=True)


def _unused_name(parent: Path) -> Path:
    """On NFS, another node may still know an old name as a folder since published."""
    return parent / (PARTIAL + uuid.uuid4().hex)


def _write_safetensors(path: Path, tensors: Mapping[str, Tensor]) -> str:
    """Return the checksum of the bytes as they left memory. The library's writer gives no access to them."""
    described, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        described[name] = {"dtype": STORED_TYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    header = json.dumps(described).encode()
    header += b" " * (-len(header) % 8)
    opening, digest = memoryview(len(header).to_bytes(8, "little") + header), xxhash.xxh3_128()
    with path.open("wb") as file:
        for content in (opening, *(chunk.data for chunk in _chunks(tensors))):
            digest.update(content)
            file.write(content)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()


def _chunks(tensors: Mapping[str, Tensor]) -> Iterator[np.ndarray]:
    for tensor in tensors.values():
        values = tensor.numpy().reshape(-1)
        yield from (values[start : start + CHUNK_ELEMENTS] for start in range(0, len(values), CHUNK_ELEMENTS))


def _plan(tensors: Mapping[str, Shard], file: str, world: World) -> tuple[list[Layout], dict[str, int], set[int]]:
    """Of the ranks that hold the same part of a tensor, the first writes it.

    Return the layouts (on the first rank only), each tensor's index into them, and the indexes that this rank writes.
    """
    # The ranks send a box for each way of cutting, of which there are few, and not for each tensor.
    cuts = {name: (shard.shape, shard.placement) for name, shard in tensors.items()}
    boxes = {cuts[name]: Box(file, shard.offset, tuple(shard.local.shape)) for name, shard in tensors.items()}
    writers: list[dict[tuple[int, ...], Box]] = [{} for _ in boxes]
    duties = [
        {n for n, box in enumerate(held) if all(box.size) and writers[n].setdefault(box.offset, box) is box}
        for held in _to_first(list(boxes.values()), world)
    ]
    mine = duties[:1] or [set()]
    if world.control is not None:
        dist.scatter_object_list(mine, duties if world.is_rank_zero else None, 0, world.control)
    layouts = [Layout(shape, tuple(parts.values())) for (shape, _), parts in zip(boxes, writers, strict=True)]
    return layouts, {name: list(boxes).index(cut) for name, cut in cuts.items()}, mine[0]


def _to_first(value: T, world: World) -> list[T]:
    """Every rank's value on the first, and none on the others, whose memory then does not grow with the ranks."""
    values = [value] * world.size if world.is_rank_zero else []
    if world.control is not None:
        dist.gather_object(value, values or None, 0, world.control)
    return values
