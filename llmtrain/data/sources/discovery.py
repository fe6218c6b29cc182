"""From the settings of `data.train` and `data.val` to sources, each with the files that belong to it."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rich.filesize import decimal

from llmtrain.config.data import DataConfig, SourceConfig, Sources
from llmtrain.data.cache import cache_root
from llmtrain.data.files.downloads import Downloads
from llmtrain.data.formats import format_for, text
from llmtrain.data.sources.listing import DEMO, list_files, with_samples
from llmtrain.data.sources.selection import Selection, some
from llmtrain.data.sources.source import Source, blaming
from llmtrain.errors import UserError
from llmtrain.registry import look_up

log = logging.getLogger(__name__)

DEFAULT_SPLITS = {"train": "train", "val": "validation"}
INHERITED = ("text_column", "text_split", "format", "token_dtype", "quoted", "include", "exclude")


def discover(data: DataConfig, folder: Path) -> tuple[dict[str, Source], dict[str, Source]]:
    """The training sources and the validation sources."""
    train, val = list_sources(data, "train", folder), list_sources(data, "val", folder)
    return {name: _without_validation(source, val) for name, source in train.items()}, val


def list_sources(data: DataConfig, role: str, folder: Path) -> dict[str, Source]:
    """The sources of `data.train` or `data.val`, as their files are now."""
    downloads = Downloads(cache_root(data, folder))
    own = f"{folder.absolute()}/"
    sources = {}
    for name, config in source_configs(data, role).items():
        with blaming(source_key(role, name)), _advising_for(source_key(role, name)):
            listing = list_files(config, DEFAULT_SPLITS[role], downloads)
            files = with_samples([file for file in listing.files if not file.location.startswith(own)] or listing.files)
        sources[name] = Source(name, source_key(role, name), config, files, data.skip_bad_rows)
        _report(sources[name], listing)
    return sources


def source_configs(data: DataConfig, role: str) -> dict[str, SourceConfig]:
    require_readers(data)
    given: Sources | None = (data.train or DEMO) if role == "train" else data.val
    named = {role: SourceConfig(path=given)} if isinstance(given, str | list) else given or {}
    return {
        name: replace(config, **{key: getattr(config, key) or getattr(data, key) for key in INHERITED})
        for name, config in named.items()
    }


def require_readers(data: DataConfig) -> None:
    """The settings cannot check this themselves, since a stored run's are read without its plug-ins."""
    formats = {"data.format": data.format}
    for role, sources in (("train", data.train), ("val", data.val)):
        if isinstance(sources, dict):
            formats |= {f"data.{role}.{name}.format": source.format for name, source in sources.items()}
    for key, format in formats.items():
        if format:
            look_up("reader", format, key)


def source_key(role: str, name: str) -> str:
    return f"data.{role}" if name == role else f"data.{role}.{name}"


@contextmanager
def _advising_for(key: str) -> Iterator[None]:
    """In a mixture, `data.include` would apply to every source, or to none if this one has its own."""
    try:
        yield
    except UserError as error:
        if key.count(".") > 1:
            error.args = (re.sub(r"(?<= )data(?=\.(in|ex)clude)", lambda _: key, str(error)),)
        raise


def validation_files_in(source: Source, val: dict[str, Source]) -> set[str]:
    """The names of the source's files that `data.val` reads too."""
    identities = {(file.size, os.path.realpath(file.location)) for each in val.values() for file in each.files}
    sizes = {size for size, _ in identities}
    return {
        file.name
        for file in source.files
        if file.size in sizes and (file.size, os.path.realpath(file.location)) in identities
    }


def _without_validation(source: Source, val: dict[str, Source]) -> Source:
    """A folder often holds the validation file beside the training files."""
    shared = validation_files_in(source, val)
    if len(shared) == len(source.files):
        log.warning(f"{source.key} is in data.val too, so the validation loss is not on unseen text.")
    elif shared:
        log.info(f"{source.key}: skipped {some(sorted(shared))}, which data.val reads.")
        return replace(source, files=[file for file in source.files if file.name not in shared])
    return source


def _report(source: Source, listing: Selection) -> None:
    if source.config.path == DEMO:
        return
    kinds = [format_for(file, source.options) for file in source.files]
    used = ", ".join(f"{count:,} {kind} file{'s' * (count > 1)}" for kind, count in Counter(kinds).most_common())
    skipped = f"; skipped {some(listing.skipped)}" if listing.skipped else ""
    log.info(f"{source.key}: using {used}, {decimal(source.stored_bytes)}{skipped}.")
    if listing.other_splits:
        log.info(f"{source.key}: skipped {some(listing.other_splits)}, which the names assign to another split.")
    sizes = zip(source.files, kinds, strict=True)
    large = [file.name for file, kind in sizes if kind == "text" and file.likely_size > text.whole_bytes()]
    if large and source.options.text_split == "file":
        log.info(
            f"{source.key}: unless <|endoftext|> separates their documents, text files over "
            f"{text.whole_bytes() >> 20} MiB are cut at line ends ({some(large)}). "
            "To cut at every line or blank line, set data.text_split."
        )
