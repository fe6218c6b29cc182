"""Pin a run's corpus, which means fixing the set of data files that the run uses.

The first start lists the files and saves that list, called the listing. Every later start compares the files with it.
"""

import json
import logging
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from llmtrain.config.changes import FileChange
from llmtrain.config.data import DataConfig, SourceConfig
from llmtrain.data import format1
from llmtrain.data.corpus.amend import amend, with_skip_advice
from llmtrain.data.corpus.compare import SourceDiff, check_settings, compare_source
from llmtrain.data.corpus.held_out import HeldOut, choose_held_out, load_held_out, refresh_held_out, save_held_out
from llmtrain.data.corpus.read_json import read_run_json
from llmtrain.data.files.downloads import Downloads
from llmtrain.data.files.failures import forget_failures
from llmtrain.data.files.file import to_saved
from llmtrain.data.sources.checksums import CHECKSUMS_FILE
from llmtrain.data.sources.discovery import discover, list_sources, source_configs, source_key
from llmtrain.data.sources.selection import first_few
from llmtrain.data.sources.source import Amendment, Source, prefix_errors
from llmtrain.data.token_cache import TokenCache, cache_root
from llmtrain.errors import UserError
from llmtrain.runs.folder import LISTING_FILE
from llmtrain.storage.atomic import write_atomically
from llmtrain.storage.redaction import has_secrets

log = logging.getLogger(__name__)

LISTING_FORMAT = 2
COUNTS_FILE = "data-tokens.json"
ROLES = ("train", "val")


@dataclass(frozen=True)
class Corpus:
    """A run's training and validation sources, with their files and held-out documents."""

    train: dict[str, Source]
    val: dict[str, Source]
    # One entry per training source, including those in `emptied`. The entries are empty if `data.val` is set.
    held_out: dict[str, HeldOut]
    text_bytes: int  # The estimated size of the training text.
    cache: TokenCache
    amendments: tuple[FileChange, ...] = ()  # Every change to the set of files since the first start, in order.
    # Sources with no text left after files were removed, skipped or edited. They are not in `train` or `val`.
    emptied: tuple[Source, ...] = ()

    @staticmethod
    def of(
        sources: list[Source],
        held_out: dict[str, HeldOut],
        text_bytes: int,
        cache: TokenCache,
        changes: list[FileChange],
    ) -> "Corpus":
        train, val = (by_name([source for source in sources if not source.is_emptied], role) for role in ROLES)
        emptied = tuple(source for source in sources if source.is_emptied)
        return Corpus(train, val, held_out, text_bytes, cache, tuple(changes), emptied)

    @property
    def sources(self) -> list[Source]:
        return [*self.train.values(), *self.val.values(), *self.emptied]

    @property
    def shares(self) -> dict[str, float]:
        """The mixture weights, normalised to sum to 1."""
        total = sum(source.config.weight for source in self.train.values())
        return {name: source.config.weight / total for name, source in self.train.items()}


def by_name(sources: list[Source], role: str) -> dict[str, Source]:
    return {source.name: source for source in sources if source.role == role}


def pin_corpus(data: DataConfig, folder: Path, *, resuming: bool) -> Corpus:
    """List the data files and save the listing, or on resume check the files against it. Call on rank 0 only."""
    corpus = _check_saved_corpus(data, folder) if resuming else _list_new_corpus(data, folder)
    save_corpus(corpus, folder, is_new=not resuming)
    return corpus


def validation_corpus(data: DataConfig, folder: Path) -> Corpus:
    """A corpus with only `data.val`, for evaluating a model outside a run."""
    return with_files_skipped(Corpus({}, list_sources(data, "val", folder), {}, 0, TokenCache(data, folder)), data)


def with_files_skipped(corpus: Corpus, data: DataConfig) -> Corpus:
    """Apply `data.skip_files` for this command only, without changing the run's saved listing."""
    sources, changes = amend([SourceDiff(source) for source in corpus.sources], data)
    return Corpus.of(sources, corpus.held_out, corpus.text_bytes, corpus.cache, [*corpus.amendments, *changes])


def save_corpus(corpus: Corpus, folder: Path, *, is_new: bool) -> None:
    """Write the listing and the held-out documents. `is_new` also deletes the records of any earlier corpus."""
    if is_new:
        for name in (COUNTS_FILE, CHECKSUMS_FILE):
            (folder / name).unlink(missing_ok=True)
        forget_failures(folder)
    save_held_out(corpus.held_out, folder)
    listing = {"format": LISTING_FORMAT, "text_bytes": corpus.text_bytes, "amendments": corpus.amendments}
    for role in ROLES:
        listing[role] = {name: _to_json(source) for name, source in by_name(corpus.sources, role).items()}
    content = json.dumps(listing, default=msgspec.to_builtins).encode()
    with suppress(OSError):
        if (folder / LISTING_FILE).read_bytes() == content:
            return
    # The other ranks need the complete URLs, including any credentials, so the file may have to be private.
    write_atomically(folder / LISTING_FILE, content, private=any(map(_has_secrets, corpus.sources)))


def load_corpus(data: DataConfig, folder: Path) -> Corpus:
    """Load the corpus that `pin_corpus` last saved in this folder."""
    listing = read_run_json(folder / LISTING_FILE)
    if listing["format"] > LISTING_FORMAT:
        raise UserError(f"{folder / LISTING_FILE} was written by a newer llmtrain. Upgrade to use this run.")
    if listing["format"] == 1:
        listing = format1.upgrade_listing(listing)
    downloads = Downloads(cache_root(data, folder))
    sources = [
        Source(
            name,
            source_key(role, name),
            SourceConfig(**saved["settings"]),
            downloads.from_saved(saved["files"]),
            data.skip_bad_rows,
            tuple(Amendment(action, slot, *downloads.from_saved([old])) for action, slot, old in saved["amendments"]),
            saved["start_folder"],
            listed_at=saved.get("listed_at", 0),
        )
        for role in ROLES
        for name, saved in listing[role].items()
    ]
    held_out = load_held_out(folder, by_name(sources, "train"))
    changes = msgspec.convert(listing["amendments"], list[FileChange])
    sources = with_skip_advice(sources, data)
    return Corpus.of(sources, held_out, listing["text_bytes"], TokenCache(data, folder), changes)


def newly_listed(source: Source) -> SourceDiff:
    """The empty diff of a source that was just listed."""
    return SourceDiff(replace(source, start_folder=str(Path.cwd())))


def with_start_time(sources: list[Source]) -> list[Source]:
    """Add the job's start time to the cache keys of files whose changes cannot be detected, so they are reread.

    This applies to remote files with no ETag, and to files read by a reader plug-in, since a plug-in may depend on any
    other code or file.
    """
    start_time = time.time_ns()

    def stamped(source: Source) -> Source:
        files = [
            file if file.stamp or file.fully_fingerprinted else msgspec.structs.replace(file, ctime=start_time)
            for file in source.files
        ]
        return replace(source, files=files)

    sources = [replace(source, listed_at=start_time) if source.has_plugin_reader else source for source in sources]
    return [stamped(source) if source.files and source.files[0].remote else source for source in sources]


def _list_new_corpus(data: DataConfig, folder: Path) -> Corpus:
    train, val = discover(data, folder)
    sources, changes = amend([newly_listed(source) for source in (*train.values(), *val.values())], data)
    for source in sources:
        if skipped := [amendment.old.name for amendment in source.amendments]:
            log.info(f"{source.key}: skipping {first_few(skipped)} because of data.skip_files.")
    corpus = Corpus.of(with_start_time(sources), {}, 0, TokenCache(data, folder), changes)
    held_out, text_bytes = choose_held_out(corpus.train, corpus.val)
    empty = {name: HeldOut() for name in train}
    return replace(corpus, held_out=empty | held_out, text_bytes=text_bytes)


def _check_saved_corpus(data: DataConfig, folder: Path) -> Corpus:
    saved, downloads = load_corpus(data, folder), Downloads(cache_root(data, folder))
    configs = {role: source_configs(data, role) for role in ROLES}
    problems = [line for role in ROLES for line in check_settings(role, by_name(saved.sources, role), configs[role])]
    if problems:
        advice = "Restore these settings to resume, or set another run.dir to start a new run."
        raise UserError("\n".join([*problems, advice]))
    diffs = []
    for source in saved.sources:
        with prefix_errors(source.key):
            diffs.append(compare_source(source, configs[source.role][source.name], downloads, folder))
    sources, changes = amend(diffs, data)
    held_out = refresh_held_out(saved.held_out, by_name(sources, "train"))
    return Corpus.of(with_start_time(sources), held_out, saved.text_bytes, saved.cache, [*saved.amendments, *changes])


def _to_json(source: Source) -> dict[str, Any]:
    return {
        "settings": asdict(source.config),
        "start_folder": source.start_folder,
        "files": to_saved(source.files),
        "amendments": [(action, slot, *to_saved([old])) for action, slot, old in source.amendments],
    } | ({"listed_at": source.listed_at} if source.listed_at else {})


def _has_secrets(source: Source) -> bool:
    locations = (file.location for file in (*source.files, *(amendment.old for amendment in source.amendments)))
    return any(map(has_secrets, (*source.config.paths, *locations)))
