"""From the settings of `data.train` and `data.val` to sources, each with the files that belong to it."""

import logging
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from rich.filesize import decimal

from llmtrain.config.data import DataConfig, SourceConfig, Sources
from llmtrain.data.cache import cache_root
from llmtrain.data.downloads import Downloads
from llmtrain.data.formats import format_of, text
from llmtrain.data.listing import DEMO, list_files, some, with_samples
from llmtrain.data.source import Source, blaming

log = logging.getLogger(__name__)

DEFAULT_SPLITS = {"train": "train", "val": "validation"}
SPLIT_NAME = re.compile(r"(?:^|[/_.-])(train|val|valid|validation|test|dev)[/_.-]", re.IGNORECASE)
INHERITED = ("text_column", "text_split", "format", "token_dtype", "quoted", "include", "exclude")


def discover(data: DataConfig, folder: Path) -> tuple[dict[str, Source], dict[str, Source]]:
    """The training sources and the validation sources."""
    train, val = list_sources(data, "train", folder), list_sources(data, "val", folder)
    train = {name: _without_validation(source, val) for name, source in train.items()}
    for source in train.values():
        _warn_of_other_splits(source)
    return train, val


def list_sources(data: DataConfig, role: str, folder: Path) -> dict[str, Source]:
    """The sources of `data.train` or `data.val`, as their files are now."""
    downloads = Downloads(cache_root(data, folder))
    own = f"{folder.absolute()}/"
    sources = {}
    for name, config in source_configs(data, role).items():
        with blaming(source_key(role, name)):
            listing = list_files(config, DEFAULT_SPLITS[role], downloads)
            files = with_samples([file for file in listing.files if not file.location.startswith(own)] or listing.files)
        sources[name] = Source(name, source_key(role, name), config, files, data.skip_bad_rows)
        _report(sources[name], listing.left)
    return sources


def source_configs(data: DataConfig, role: str) -> dict[str, SourceConfig]:
    given: Sources | None = (data.train or DEMO) if role == "train" else data.val
    named = {role: SourceConfig(path=given)} if isinstance(given, str) else given or {}
    return {
        name: replace(config, **{key: getattr(config, key) or getattr(data, key) for key in INHERITED})
        for name, config in named.items()
    }


def source_key(role: str, name: str) -> str:
    return f"data.{role}" if name == role else f"data.{role}.{name}"


def _without_validation(source: Source, val: dict[str, Source]) -> Source:
    """A folder often holds the validation file beside the training files."""
    identities = {(file.size, os.path.realpath(file.location)) for each in val.values() for file in each.files}
    sizes = {size for size, _ in identities}
    shared = {
        file.name
        for file in source.files
        if file.size in sizes and (file.size, os.path.realpath(file.location)) in identities
    }
    if len(shared) == len(source.files):
        log.warning(f"{source.key} is in data.val too, so the validation loss is not on unseen text.")
    elif shared:
        log.info(f"{source.key}: left {some(sorted(shared))} to data.val.")
        return replace(source, files=[file for file in source.files if file.name not in shared])
    return source


def _warn_of_other_splits(source: Source) -> None:
    splits = {file.name: match[1].lower() for file in source.files if (match := SPLIT_NAME.search(file.name))}
    if "train" in splits.values() and (others := [name for name, split in splits.items() if split != "train"]):
        log.warning(f"{source.key} includes {some(others)}. If that is not training data, narrow it with a pattern.")


def _report(source: Source, left: list[str]) -> None:
    if source.config.path == DEMO:
        return
    kinds = [format_of(file.name, source.options) for file in source.files]
    taken = ", ".join(f"{count:,} {kind} file{'s' * (count > 1)}" for kind, count in Counter(kinds).most_common())
    log.info(f"{source.key}: took {taken}, {decimal(source.stored_bytes)}{f'; left {some(left)}' if left else ''}.")
    sizes = zip(source.files, kinds, strict=True)
    large = [file.name for file, kind in sizes if kind == "text" and file.likely_size > text.whole_bytes()]
    if large and source.options.text_split == "file":
        log.info(
            f"{source.key}: text files over {text.whole_bytes() >> 20} MiB are cut at line ends into smaller documents "
            f"({some(large)}). To cut at every line or blank line, set data.text_split."
        )
