"""A resume needs the run's files, but not at the same path."""

import logging
from dataclasses import replace

from msgspec import structs

from llmtrain.config.data import SourceConfig
from llmtrain.config.fields import FIXED, walk
from llmtrain.data import hub
from llmtrain.data.downloads import Downloads
from llmtrain.data.files import DataFile, extensions_of
from llmtrain.data.listing import list_files, sampled, some
from llmtrain.data.source import Source
from llmtrain.errors import UserError

log = logging.getLogger(__name__)


def check_settings(role: str, kept: dict[str, Source], given: dict[str, SourceConfig]) -> list[str]:
    if kept.keys() != given.keys():
        return [f"data.{role}: the run's sources are {list(kept) or 'none'}, not {list(given) or 'none'}."]
    return [
        f"{source.key}: {key} is {getattr(source.config, key)!r} in this run, and cannot become {value!r}."
        for name, source in kept.items()
        for key, declared, value in walk(given[name])
        if declared.metadata["kind"] == FIXED and key != "path" and value != getattr(source.config, key)
    ]


def find_again(kept: Source, config: SourceConfig, split: str, downloads: Downloads, known: set[str]) -> Source:
    """The kept source, with its files where they are now. `known` are files that were left out on purpose."""
    if config.weight != kept.config.weight:
        log.info(f"{kept.key}: the weight changes from {kept.config.weight:g} to {config.weight:g}.")
    if config.path == kept.config.path and hub.is_pinned(kept.files[0]):
        return replace(kept, config=config)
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
    if added := [name for name, file in now.items() if name not in found and file.location not in known]:
        log.warning(f"{kept.key}: ignoring {some(added)}, added since the run began.")
    return replace(kept, config=config, files=[file for file in found.values() if file])


def _recognised(kept: DataFile, now: DataFile) -> DataFile | None:
    """`now`, with its sample, if it has the content of `kept`."""
    index = _recognised(kept.index, now.index) if kept.index and now.index else None
    if now.size != kept.size or (index is None and (kept.index or now.index)):
        return None
    in_place = now.location == kept.location
    if in_place and now.stamp == kept.stamp and now.stamp:
        return structs.replace(kept, index=index)
    if not kept.sample_bytes:  # One of many remote files, known by its version alone.
        return None if in_place and now.stamp else structs.replace(sampled(now, 0), index=index)
    if now.sample_bytes != kept.sample_bytes:
        now = sampled(now, kept.sample_bytes)
    return structs.replace(now, index=index) if now.sample == kept.sample else None
