"""Write a checkpoint, publish it, and prune the old ones."""

import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file

from llmtrain.checkpoint.manifest import NAME, Box, Layout, Manifest, checksum, write_manifest
from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from llmtrain.runtime.files import sync, write_atomically
from llmtrain.runtime.shards import Shard
from llmtrain.runtime.world import World

PARTIAL = ".partial-"


def save(
    path: Path, tensors: Mapping[str, Shard], files: Mapping[str, bytes], state: dict[str, Any], world: World
) -> None:
    """Each rank writes one file into a hidden folder. Once all are on disk, the first adds the rest and renames."""

    def prepare() -> Path:
        with _writing(path):
            for leftover in path.parent.glob(f"{PARTIAL}*"):
                shutil.rmtree(leftover, ignore_errors=True)
            (folder := _partial(path)).mkdir(parents=True)
            return folder

    partial = world.on_first(prepare)
    file = f"rank-{world.rank:05d}.safetensors"
    layouts, index = _plan(tensors, file, world)
    written_here = [any(box.file == file for box in layout.boxes) for layout in layouts]
    mine = {name: shard.local for name, shard in tensors.items() if written_here[index[name]]}

    def write() -> dict[str, str]:
        if not mine:
            return {}
        with _writing(path):
            save_file({name: tensor.to("cpu", copy=True) for name, tensor in mine.items()}, partial / file)
            sync(partial / file)
            return {file: checksum(partial / file)}

    checksums = {name: digest for written in world.gather(world.together(write)) for name, digest in written.items()}

    def publish() -> None:
        with _writing(path):
            for name, content in files.items():
                write_atomically(partial / name, content)
                checksums[name] = checksum(partial / name)
            write_manifest(partial, Manifest(checksums, layouts, index, state))
            for name in checksums:  # Raises if another node's file has not arrived. safetensors ignores the umask.
                shutil.copymode(partial / NAME, partial / name)
            partial.rename(path)
            sync(path.parent)

    world.on_first(publish)


def prune(run: RunFolder, keep: int) -> None:
    for old in run.checkpoints()[:-keep]:
        # Renamed first, so that a kill leaves no half-deleted checkpoint under a real name.
        shutil.rmtree(old.rename(_partial(old)), ignore_errors=True)


def _partial(path: Path) -> Path:
    """A name never used before: on NFS, another node may still know an old name as a folder since published."""
    return path.with_name(PARTIAL + uuid.uuid4().hex)


def _plan(tensors: Mapping[str, Shard], file: str, world: World) -> tuple[list[Layout], dict[str, int]]:
    """Decide who writes what: of the ranks that hold the same part of a tensor, the first."""
    # The ranks exchange a box for each way of cutting, of which there are few, and not for each tensor.
    cuts = {name: (shard.shape, shard.placement) for name, shard in tensors.items()}
    boxes = {cuts[name]: Box(file, shard.offset, tuple(shard.local.shape)) for name, shard in tensors.items()}
    writers: dict[Any, dict[tuple[int, ...], Box]] = {cut: {} for cut in boxes}
    for held in world.gather(boxes):
        for cut, box in held.items():
            if all(box.size):
                writers[cut].setdefault(box.offset, box)
    layouts = [Layout(shape, tuple(parts.values())) for (shape, _), parts in writers.items()]
    return layouts, {name: list(writers).index(cut) for name, cut in cuts.items()}


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot save to {folder.parent}: {error}. Earlier checkpoints are intact.") from None
