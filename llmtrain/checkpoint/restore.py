"""Find the newest whole checkpoint, and read each rank's shards from it."""

import logging
import uuid
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from safetensors import safe_open

from llmtrain.checkpoint.manifest import Box, Damaged, Manifest, checksum, read_manifest
from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from llmtrain.runtime.shards import Shard
from llmtrain.runtime.world import World

log = logging.getLogger(__name__)


def newest_whole(run: RunFolder, world: World) -> Path | None:
    """Verify checkpoints from the newest back. A damaged one is set aside; with none left, stop rather than restart."""
    for path in reversed(world.on_first(run.checkpoints)):
        if not (damage := _damage(path, world)):
            return path
        if world.is_first:
            aside = path.rename(path.with_name(f"{path.name}.damaged-{uuid.uuid4().hex[:6]}"))
            log.warning("%s is damaged: %s. It is set aside as %s.", path, damage, aside.name)
            run.record("damaged", checkpoint=aside.name, reason=damage)
    if world.on_first(run.has_begun):
        raise UserError(
            f"run.dir: this run has saved before, but every checkpoint in {run.checkpoints_folder} is damaged or gone. "
            "Restore one from a copy. To start again, use another run.dir or delete this one."
        )
    return None


def _damage(path: Path, world: World) -> str | None:
    def check_my_share() -> str | None:
        try:
            for name, expected in list(read_manifest(path).checksums.items())[world.rank :: world.size]:
                if checksum(path / name) != expected:
                    return f"{name} does not match its checksum"
        except Damaged as damage:
            return str(damage)
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
        except OSError as error:  # The bytes may be fine, so nothing is set aside.
            raise UserError(f"Cannot read {path}: {error}. Try again once it can be read.") from None
        return None

    return world.complaint(world.together(check_my_share))


def restore(path: Path, tensors: Mapping[str, Shard]) -> Manifest:
    """Fill `tensors` in place, opening only the files that hold a part of them."""
    manifest = read_manifest(path)
    reads = defaultdict(list)
    for name, shard in tensors.items():
        layout = manifest.layouts[manifest.tensors[name]] if name in manifest.tensors else None
        if layout is None or layout.shape != shard.shape:
            raise UserError(f"{path} holds no {name} of shape {list(shard.shape)}. It is another model's checkpoint.")
        for box in layout.boxes:
            if (overlap := _overlap(box, shard)) is not None:
                reads[box.file].append((name, *overlap))
    for file, wanted in reads.items():
        with safe_open(path / file, framework="pt") as stored:
            for name, source, destination in wanted:
                tensors[name].local[destination] = stored.get_tensor(name)[source]
    return manifest


def _overlap(box: Box, shard: Shard) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """What the two have in common, as an index into each."""
    source, destination = [], []
    for stored, size, held, length in zip(box.offset, box.size, shard.offset, shard.local.shape, strict=True):
        start, stop = max(stored, held), min(stored + size, held + length)
        if start >= stop:
            return None
        source.append(slice(start - stored, stop - stored))
        destination.append(slice(start - held, stop - held))
    return tuple(source), tuple(destination)
