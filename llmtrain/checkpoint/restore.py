"""Verify a checkpoint, and read each rank's shards from it."""

import errno
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from safetensors import safe_open

from llmtrain.checkpoint.manifest import Damaged, Manifest, StoredShard, checksum, read_manifest
from llmtrain.errors import UserError
from llmtrain.runtime.shards import Shard
from llmtrain.runtime.world import World
from llmtrain.storage.retry import retry_disk


def find_damage(path: Path, world: World, *, tensors: bool = True) -> str | None:
    """Describe what is wrong with a checkpoint, or return None if it is valid. Each file is checked by one rank."""

    def check_this_ranks_files() -> str | None:
        try:
            checksums = retry_disk(partial(read_manifest, path)).checksums
            for name, expected in list(checksums.items())[world.rank :: world.size]:
                if not tensors and name.endswith(".safetensors"):
                    continue
                if retry_disk(partial(checksum, path / name)) != expected:
                    return f"{name} does not match its checksum"
        except Damaged as damage:
            return str(damage)
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
        except OSError as error:
            if error.errno == errno.EIO:
                return "the disk cannot read it"
            raise unreadable(path, error) from None  # Other errors do not imply damage.
        return None

    return world.first_error(world.on_all_ranks(check_this_ranks_files))


def unreadable(path: Path, error: OSError) -> UserError:
    return UserError(f"Cannot read {path}: {error}. Try again once it can be read.")


def restore(path: Path, tensors: Mapping[str, Shard]) -> Manifest:
    """Fill `tensors` in place, opening only the files that overlap this rank's shards."""
    try:
        return retry_disk(partial(_restore, path, tensors))
    except OSError as error:
        raise unreadable(path, error) from None


def _restore(path: Path, tensors: Mapping[str, Shard]) -> Manifest:
    manifest = read_manifest(path)
    reads = defaultdict(list)
    for name, shard in tensors.items():
        sharding = manifest.layouts[manifest.tensors[name]] if name in manifest.tensors else None
        if sharding is None or sharding.shape != shard.shape:
            raise UserError(f"{path} holds no {name} of shape {list(shard.shape)}. It is another model's checkpoint.")
        for stored_shard in sharding.boxes:
            if (overlap := _overlap(stored_shard, shard)) is not None:
                reads[stored_shard.file].append((name, *overlap))
    for file, regions in reads.items():
        with safe_open(path / file, framework="pt") as stored:
            for name, source, destination in regions:
                tensors[name].local[destination] = stored.get_tensor(name)[source]
    return manifest


def _overlap(stored: StoredShard, shard: Shard) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """The intersection of two shards, as slices into `stored` and into `shard`. None if it is empty."""
    source, destination = [], []
    for offset, size, my_offset, my_size in zip(
        stored.offset, stored.size, shard.offset, shard.local.shape, strict=True
    ):
        start, stop = max(offset, my_offset), min(offset + size, my_offset + my_size)
        if start >= stop:
            return None
        source.append(slice(start - offset, stop - offset))
        destination.append(slice(start - my_offset, stop - my_offset))
    return tuple(source), tuple(destination)
