"""Write a checkpoint, publish it, and prune the old ones."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file

from llmtrain.checkpoint.manifest import Box, Layout, Manifest, checksum, write_manifest
from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from llmtrain.runtime.files import sync
from llmtrain.runtime.shards import Shard
from llmtrain.runtime.world import World


def save(run: RunFolder, step: int, tensors: Mapping[str, Shard], state: dict[str, Any], keep: int, world: World) -> None:
    """Each rank writes one file into a hidden folder. Once all are on disk, the first adds the manifest and renames."""
    partial = run.checkpoints_folder / ".partial"

    def prepare() -> None:
        with _writing(partial):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)

    world.on_first(prepare)
    file = f"rank-{world.rank:05d}.safetensors"
    layouts, index = _plan(tensors, file, world)
    mine = {name: tensors[name].local for name, i in index.items() if any(b.file == file for b in layouts[i].boxes)}

    def write() -> dict[str, str]:
        if not mine:
            return {}
        with _writing(partial):
            save_file({name: tensor.to("cpu", copy=True) for name, tensor in mine.items()}, partial / file)
            shutil.copymode(run.identity_file, partial / file)  # safetensors ignores the umask.
            sync(partial / file)
            return {file: checksum(partial / file)}

    checksums = {name: digest for written in world.gather(world.together(write)) for name, digest in written.items()}

    def publish() -> None:
        with _writing(partial):
            write_manifest(partial, Manifest(checksums, layouts, index, state))
            partial.rename(run.checkpoint(step))
            sync(run.checkpoints_folder)
            for old in run.checkpoints()[:-keep]:
                # Renamed first, so that a kill leaves no half-deleted checkpoint under a real name.
                shutil.rmtree(old.rename(partial))

    world.on_first(publish)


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
