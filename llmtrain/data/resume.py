"""A resume needs the run's files, but not at the same path."""

import glob
import logging
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from msgspec import structs

from llmtrain.config.data import SourceConfig
from llmtrain.config.fields import FIXED, walk
from llmtrain.config.secrets import without_secrets
from llmtrain.data import remote
from llmtrain.data.downloads import Downloads
from llmtrain.data.extensions import extensions_of
from llmtrain.data.files import DataFile
from llmtrain.data.listing import DEMO, MIN_SAMPLE_BYTES, list_files, sampled, some
from llmtrain.data.source import Source
from llmtrain.errors import UserError

log = logging.getLogger(__name__)


def check_settings(role: str, kept: dict[str, Source], given: dict[str, SourceConfig]) -> list[str]:
    if kept.keys() != given.keys():
        before, now = (" and ".join(map(repr, names)) or "none" for names in (kept, given))
        return [f"data.{role}: the run's sources are {before}, not {now}."]
    return [
        f"{source.key}: {key} is {getattr(source.config, key)!r} in this run, and cannot become {value!r}."
        for name, source in kept.items()
        for key, declared, value in walk(given[name])
        if declared.metadata["kind"] == FIXED and key != "path" and value != getattr(source.config, key)
    ]


def find_again(kept: Source, config: SourceConfig, split: str, downloads: Downloads, known: set[str]) -> Source:
    """The kept source, with its files where they are now. `known` are files that were left out on purpose."""
    pinned = config.path == kept.config.path and remote.is_pinned(kept.files[0].location)
    files = kept.files if pinned else _files_now(kept, _from_any_folder(kept, config), split, downloads, known)
    if config.weight != kept.config.weight:
        log.info(f"{kept.key}: the weight changes from {kept.config.weight:g} to {config.weight:g}.")
    return replace(kept, config=config, files=files)


def _from_any_folder(kept: Source, config: SourceConfig) -> SourceConfig:
    """A relative path that leads nowhere from here is taken from where the run was started. It is no Hub name."""
    if config.path != kept.config.path or kept.files[0].remote or config.path == DEMO or remote.is_url(config.path):
        return config
    path, first = Path(config.path).expanduser(), Path(kept.files[0].location)
    plain = Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
    bases = [Path.cwd(), *(base for base in first.parents if plain.parts and str(first).startswith(str(base / plain)))]

    def leads_somewhere(base: Path) -> bool:
        named = (base / path).exists() or (base / f"{path}.idx").exists()
        return named or any(glob.iglob(str(path), root_dir=base, recursive=True))  # noqa: PTH207

    return replace(config, path=str(next(filter(leads_somewhere, bases), bases[0]) / path))


def _files_now(kept: Source, config: SourceConfig, split: str, downloads: Downloads, known: set[str]) -> list[DataFile]:
    listed = list_files(config, split, downloads).files
    now = {file.name: file for file in listed}
    if len(listed) == len(kept.files) == 1 and extensions_of(listed[0].name) == extensions_of(kept.files[0].name):
        now = {kept.files[0].name: listed[0]}  # A lone file may be renamed.
    found = {file.name: _recognised(file, now[file.name]) for file in kept.files if file.name in now}
    missing = [file.name for file in kept.files if file.name not in found]
    changed = [name for name, file in found.items() if file is None]
    if missing or changed:
        lists = [f"{what}: {some(names, 10)}" for what, names in (("changed", changed), ("missing", missing)) if names]
        raise UserError(
            f"these files are not as they were when the run began ({'; '.join(lists)}). "
            "Restore them to resume, or set another run.dir to start anew."
        )
    if unsure := [file.name for file in kept.files if _only_partly_compared(file, now[file.name])]:
        log.warning(
            f"{kept.key}: {some(unsure)} may have changed since the run began: the modification time or ETag is new, "
            "and only the size and any sampled bytes were compared. After a copy or a move, that is expected."
        )
    if added := [name for name, file in now.items() if name not in found and file.location not in known]:
        log.warning(f"{kept.key}: ignoring {some(added)}, added since the run began.")
    return [file for file in found.values() if file]


def _recognised(kept: DataFile, now: DataFile) -> DataFile | None:
    """`kept` in the place of `now`, if that has the same content."""
    index = _recognised(kept.index, now.index) if kept.index and now.index else None
    if now.size != kept.size or (index is None and (kept.index or now.index)):
        return None
    found = structs.replace(kept, name=now.name, location=now.location, stamp=now.stamp, copy=now.copy, index=index)
    if now.stamp and without_secrets(now.location) == without_secrets(kept.location):
        if now.stamp == kept.stamp:
            return found
        if now.remote and not kept.wholly_sampled:  # Unlike an mtime, an ETag changes with the content.
            return None
    if kept.sample:
        sample = now.sample if now.sample_bytes == kept.sample_bytes else now.take_sample(kept.sample_bytes)
        if sample != kept.sample:
            return None
        # A remote file's sample is checked at each opening, so it keeps a small one.
        return structs.replace(found, sample=now.sample, sample_bytes=now.sample_bytes) if now.remote else found
    # One of many remote files, known by its size alone. The cache knows a local file by its sample.
    return found if now.remote else sampled(found, MIN_SAMPLE_BYTES)


def _only_partly_compared(kept: DataFile, now: DataFile) -> bool:
    if kept.index and now.index and _only_partly_compared(kept.index, now.index):
        return True
    return now.stamp != kept.stamp and not kept.wholly_sampled
