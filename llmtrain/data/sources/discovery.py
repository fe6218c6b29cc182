"""Build the sources of `data.train` and `data.val` from their settings, and log which files each one uses."""

import logging
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from rich.filesize import decimal

from llmtrain.config.data import DataConfig, SourceConfig, Sources, require_readers
from llmtrain.data.files.downloads import Downloads
from llmtrain.data.formats import format_for, text
from llmtrain.data.sources.listing import list_files, with_fingerprints
from llmtrain.data.sources.paths import DEMO
from llmtrain.data.sources.selection import Selection, first_few
from llmtrain.data.sources.source import PER_SOURCE_SETTINGS, Source, prefix_errors
from llmtrain.data.token_cache import cache_root

log = logging.getLogger(__name__)

DEFAULT_SPLITS = {"train": "train", "val": "validation"}


def discover(data: DataConfig, folder: Path) -> tuple[dict[str, Source], dict[str, Source]]:
    """The training sources and the validation sources."""
    train, val = list_sources(data, "train", folder), list_sources(data, "val", folder)
    return {name: _without_validation(source, val) for name, source in train.items()}, val


def list_sources(data: DataConfig, role: str, folder: Path) -> dict[str, Source]:
    """The sources of `data.train` or `data.val`, with the files that they have now. `role` is "train" or "val"."""
    downloads = Downloads(cache_root(data, folder))
    run_folder = f"{folder.absolute()}/"
    sources = {}
    for name, config in source_configs(data, role).items():
        with prefix_errors(source_key(role, name)):
            listing = list_files(config, DEFAULT_SPLITS[role], downloads)
            outside_run = [file for file in listing.files if not file.location.startswith(run_folder)]
            files = with_fingerprints(outside_run or listing.files)
        sources[name] = Source(name, source_key(role, name), config, files, data.skip_bad_rows)
        _log_files(sources[name], listing)
    return sources


def source_configs(data: DataConfig, role: str) -> dict[str, SourceConfig]:
    """Each source's settings by name, with the defaults from `data` filled in."""
    require_readers(data)
    setting: Sources | None = (data.train or DEMO) if role == "train" else data.val
    configs = {role: SourceConfig(path=setting)} if isinstance(setting, str | list) else setting or {}
    return {
        name: replace(config, **{key: getattr(config, key) or getattr(data, key) for key in PER_SOURCE_SETTINGS})
        for name, config in configs.items()
    }


def source_key(role: str, name: str) -> str:
    return f"data.{role}" if name == role else f"data.{role}.{name}"


def validation_files_in(source: Source, val: dict[str, Source]) -> set[str]:
    """The names of the source's files that `data.val` reads too."""
    identities = {
        (file.size, os.path.realpath(file.location)) for val_source in val.values() for file in val_source.files
    }
    sizes = {size for size, _ in identities}
    return {
        file.name
        for file in source.files
        if file.size in sizes and (file.size, os.path.realpath(file.location)) in identities
    }


def _without_validation(source: Source, val: dict[str, Source]) -> Source:
    """Remove the `data.val` files from a training source, since both are often in the same folder."""
    shared_files = validation_files_in(source, val)
    if len(shared_files) == len(source.files):
        log.warning(f"{source.key} is in data.val too, so the validation loss is not on unseen text.")
    elif shared_files:
        log.info(f"{source.key}: skipped {first_few(sorted(shared_files))}, which data.val reads.")
        return replace(source, files=[file for file in source.files if file.name not in shared_files])
    return source


def _log_files(source: Source, listing: Selection) -> None:
    if source.config.path == DEMO:
        return
    formats = [format_for(file, source.options) for file in source.files]
    summary = ", ".join(
        f"{count:,} {format} file{'s' * (count > 1)}" for format, count in Counter(formats).most_common()
    )
    skipped = f"; skipped {first_few(listing.skipped)}" if listing.skipped else ""
    log.info(f"{source.key}: using {summary}, {decimal(source.stored_bytes)}{skipped}.")
    if listing.other_splits:
        log.info(f"{source.key}: skipped {first_few(listing.other_splits)}, whose names suggest a different split.")
    with_format = zip(source.files, formats, strict=True)
    large_files = [
        file.name for file, format in with_format if format == "text" and file.estimated_size > text.max_unsplit_bytes()
    ]
    if large_files and source.options.text_split == "file":
        log.info(
            f"{source.key}: unless <|endoftext|> separates their documents, text files over "
            f"{text.max_unsplit_bytes() >> 20} MiB are split at line breaks ({first_few(large_files)}). "
            "To split at every line or blank line, set data.text_split."
        )
