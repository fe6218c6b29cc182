"""Verify a checkpoint, and read each rank's shards from it."""

import errno
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from safetensors import safe_open

from llmtrain.checkpoint.manifest import Box, Damaged, Manifest, checksum, read_manifest
from llmtrain.errors import UserError
from llmtrain.runtime.shards import Shard
from llmtrain.runtime.world import World
from llmtrain.storage.retry import with_retries


def damage(path: Path, world: World, *, tensors: bool = True) -> str | None:
    """What is wrong with a checkpoint, if anything. Each file is read by one rank."""

    def check_my_share() -> str | None:
        try:
            checksums = with_retries(partial(read_manifest, path)).checksums
            for name, expected in list(checksums.items())[world.rank :: world.size]:
                if not tensors and name.endswith(".safetensors"):
                    continue
                if with_retries(partial(checksum, path / name)) != expected:
                    return f"{name} does not match its checksum"
        except Damaged as found:
            return str(found)
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
        except OSError as error:
            if error.errno == errno.EIO:
                return "the disk cannot read it"
            raise unreadable(path, error) from None  # The bytes may be fine.
        return None

    return world.first_error(world.on_all_ranks(check_my_share))


def unreadable(path: Path, error: OSError) -> UserError:
    return UserError(f"Cannot read {path}: {error}. Try again once it can be read.")


def restore(path: Path, tensors: Mapping[str, Shard]) -> Manifest:
    """Fill `tensors` in place, opening only the files that hold a part of them."""
    try:
        return with_retries(partial(_restore, path, tensors))
    except OSError as error:
        raise unreadable(path, error) from None


def _restore(path: Path, tensors: Mapping[str, Shard]) -> Manifest:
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
