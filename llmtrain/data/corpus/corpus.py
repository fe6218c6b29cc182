"""A run's sources, as listed at its first start, amended since, and kept in its folder."""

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
from llmtrain.data.cache import Cache, cache_root
from llmtrain.data.corpus.amend import amend, offering_skips
from llmtrain.data.corpus.resume import Found, check_settings, find_again
from llmtrain.data.corpus.stored import read_stored
from llmtrain.data.files.downloads import Downloads
from llmtrain.data.files.failures import forget_failures
from llmtrain.data.files.file import to_saved
from llmtrain.data.sources.checksums import CHECKSUMS_FILE
from llmtrain.data.sources.discovery import discover, list_sources, source_configs, source_key
from llmtrain.data.sources.listing import LISTING_FILE
from llmtrain.data.sources.selection import some
from llmtrain.data.sources.source import Amendment, Source, blaming
from llmtrain.data.validation.holdout import HeldOut, choose_held_out, load_held_out, refresh_held_out, save_held_out
from llmtrain.errors import UserError
from llmtrain.storage.atomic import write_atomically
from llmtrain.storage.redaction import has_secrets

log = logging.getLogger(__name__)

LISTING_FORMAT = 2
COUNTS_FILE = "data-tokens.json"
ROLES = ("train", "val")


@dataclass(frozen=True)
class Corpus:
    train: dict[str, Source]
    val: dict[str, Source]
    held_out: dict[str, HeldOut]  # By training source, emptied ones too. Empty ones if there is a `data.val`.
    text_bytes: int  # An estimate.
    cache: Cache
    amendments: tuple[FileChange, ...] = ()  # Every change to the set of files since the first start, in order.
    emptied: tuple[Source, ...] = ()  # Amendments left no text in them, so they are in neither `train` nor `val`.

    @staticmethod
    def of(
        sources: list[Source], held_out: dict[str, HeldOut], text_bytes: int, cache: Cache, changes: list[FileChange]
    ) -> "Corpus":
        train, val = (by_name([each for each in sources if not each.is_emptied], role) for role in ROLES)
        emptied = tuple(source for source in sources if source.is_emptied)
        return Corpus(train, val, held_out, text_bytes, cache, tuple(changes), emptied)

    @property
    def sources(self) -> list[Source]:
        return [*self.train.values(), *self.val.values(), *self.emptied]

    @property
    def shares(self) -> dict[str, float]:
        total = sum(source.config.weight for source in self.train.values())
        return {name: source.config.weight / total for name, source in self.train.items()}


def by_name(sources: list[Source], role: str) -> dict[str, Source]:
    return {source.name: source for source in sources if source.role == role}


def pin_corpus(data: DataConfig, folder: Path, *, resuming: bool) -> Corpus:
    """List the files and keep the listing in the run's folder; on a resume, find the same files again. Rank 0 only."""
    corpus = _found_again(data, folder) if resuming else _listed(data, folder)
    keep_corpus(corpus, folder, anew=not resuming)
    return corpus


def validation_corpus(data: DataConfig, folder: Path) -> Corpus:
    """Only `data.val`, with no run."""
    return with_files_skipped(Corpus({}, list_sources(data, "val", folder), {}, 0, Cache(data, folder)), data)


def with_files_skipped(corpus: Corpus, data: DataConfig) -> Corpus:
    """Apply `data.skip_files` for one command, and leave the run's listing as it is."""
    sources, changes = amend([Found(source) for source in corpus.sources], data)
    return Corpus.of(sources, corpus.held_out, corpus.text_bytes, corpus.cache, [*corpus.amendments, *changes])


def keep_corpus(corpus: Corpus, folder: Path, *, anew: bool) -> None:
    """Write the listing and what is held out. `anew` deletes what the folder knew of another corpus."""
    if anew:
        for name in (COUNTS_FILE, CHECKSUMS_FILE):
            (folder / name).unlink(missing_ok=True)
        forget_failures(folder)
    save_held_out(corpus.held_out, folder)
    listing = {"format": LISTING_FORMAT, "text_bytes": corpus.text_bytes, "amendments": corpus.amendments}
    for role in ROLES:
        listing[role] = {name: _to_saved(source) for name, source in by_name(corpus.sources, role).items()}
    content = json.dumps(listing, default=msgspec.to_builtins).encode()
    with suppress(OSError):
        if (folder / LISTING_FILE).read_bytes() == content:
            return
    # The other ranks need the URLs as they are, credentials included.
    write_atomically(folder / LISTING_FILE, content, private=any(map(_has_secrets, corpus.sources)))


def load_corpus(data: DataConfig, folder: Path) -> Corpus:
    """What `pin_corpus` last kept in this folder."""
    listing = _migrated(read_stored(folder / LISTING_FILE), folder)
    downloads = Downloads(cache_root(data, folder))
    sources = [
        Source(
            name,
            source_key(role, name),
            SourceConfig(**kept["settings"]),
            downloads.attached(kept["files"]),
            data.skip_bad_rows,
            tuple(Amendment(action, slot, *downloads.attached([old])) for action, slot, old in kept["amendments"]),
            kept["start_folder"],
            listed_at=kept.get("listed_at", 0),
        )
        for role in ROLES
        for name, kept in listing[role].items()
    ]
    held_out = load_held_out(folder, by_name(sources, "train"))
    changes = msgspec.convert(listing["amendments"], list[FileChange])
    return Corpus.of(offering_skips(sources, data), held_out, listing["text_bytes"], Cache(data, folder), changes)


def as_listed_now(source: Source) -> Found:
    return Found(replace(source, start_folder=str(Path.cwd())))


def with_listing_times(sources: list[Source]) -> list[Source]:
    """Where nothing would show that the text has changed, each start checks the cache against the text itself.

    That is so for a remote file with no ETag, and for a user's reader, which may depend on any other code or file.
    """
    now = time.time_ns()

    def timed(source: Source) -> Source:
        files = [
            file if file.stamp or file.fully_sampled else msgspec.structs.replace(file, ctime=now)
            for file in source.files
        ]
        return replace(source, files=files)

    sources = [replace(source, listed_at=now) if source.has_plugin_reader else source for source in sources]
    return [timed(source) if source.files and source.files[0].remote else source for source in sources]


def _listed(data: DataConfig, folder: Path) -> Corpus:
    train, val = discover(data, folder)
    sources, changes = amend([as_listed_now(source) for source in (*train.values(), *val.values())], data)
    for source in sources:
        if skipped := [each.old.name for each in source.amendments]:
            log.info(f"{source.key}: of these, data.skip_files leaves out {some(skipped)}.")
    corpus = Corpus.of(with_listing_times(sources), {}, 0, Cache(data, folder), changes)
    held_out, text_bytes = choose_held_out(corpus.train, corpus.val)
    nothing = {name: HeldOut() for name in train}
    return replace(corpus, held_out=nothing | held_out, text_bytes=text_bytes)


def _found_again(data: DataConfig, folder: Path) -> Corpus:
    kept, downloads = load_corpus(data, folder), Downloads(cache_root(data, folder))
    configs = {role: source_configs(data, role) for role in ROLES}
    if problems := [
        each for role in ROLES for each in check_settings(role, by_name(kept.sources, role), configs[role])
    ]:
        raise UserError(
            "\n".join([*problems, "Restore these settings to resume, or set another run.dir to start anew."])
        )
    found = []
    for source in kept.sources:
        with blaming(source.key):
            found.append(find_again(source, configs[source.role][source.name], downloads, folder))
    sources, changes = amend(found, data)
    held_out = refresh_held_out(kept.held_out, by_name(sources, "train"))
    return Corpus.of(with_listing_times(sources), held_out, kept.text_bytes, kept.cache, [*kept.amendments, *changes])


def _to_saved(source: Source) -> dict[str, Any]:
    return {
        "settings": asdict(source.config),
        "start_folder": source.start_folder,
        "files": to_saved(source.files),
        "amendments": [(action, slot, *to_saved([old])) for action, slot, old in source.amendments],
    } | ({"listed_at": source.listed_at} if source.listed_at else {})


def _has_secrets(source: Source) -> bool:
    locations = (file.location for file in (*source.files, *(each.old for each in source.amendments)))
    return any(map(has_secrets, (*source.config.paths, *locations)))


def _migrated(listing: dict[str, Any], folder: Path) -> dict[str, Any]:
    if listing["format"] > LISTING_FORMAT:
        raise UserError(f"{folder / LISTING_FILE} was written by a newer llmtrain. Upgrade to use this run.")
    if listing["format"] == 1:
        listing["amendments"] = []
        for kept in (each for role in ROLES for each in listing[role].values()):
            name, location, *_ = kept["files"][0]
            # A file's name is relative to a folder that ends with the first parts of the source's path.
            root, given = Path(location.removesuffix(name)).parts, Path(kept["settings"]["path"]).parts
            shared = max(count for count in range(len(given) + 1) if root[len(root) - count :] == given[:count])
            kept |= {"amendments": [], "start_folder": str(Path(*root[: len(root) - shared]))}
    return listing
