"""A run's sources, as listed at its first start and kept in its folder."""

import json
import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from llmtrain.config.changes import FileChange
from llmtrain.config.data import DataConfig, SourceConfig
from llmtrain.config.secrets import has_secrets
from llmtrain.data.cache import Cache, cache_root
from llmtrain.data.discovery import DEFAULT_SPLITS, discover, source_configs, source_key
from llmtrain.data.downloads import Downloads
from llmtrain.data.files import to_saved
from llmtrain.data.holdout import (
    HeldOut,
    choose_held_out,
    load_held_out,
    save_held_out,
)
from llmtrain.data.listing import LISTING_FILE
from llmtrain.data.resume import check_settings, find_again
from llmtrain.data.source import Source, blaming
from llmtrain.data.stored import read_stored
from llmtrain.errors import UserError
from llmtrain.runtime.files import write_atomically

log = logging.getLogger(__name__)

LISTING_FORMAT = 1
COUNTS_FILE = "data-tokens.json"


@dataclass(frozen=True)
class Corpus:
    train: dict[str, Source]
    val: dict[str, Source]
    held_out: dict[str, HeldOut]  # By training source. Empty ones if there is a `data.val`.
    text_bytes: int  # An estimate.
    cache: Cache
    amendments: tuple[FileChange, ...] = ()  # Every change to the set of files since the first start, in order.

    @property
    def shares(self) -> dict[str, float]:
        total = sum(source.config.weight for source in self.train.values())
        return {name: source.config.weight / total for name, source in self.train.items()}


def pin_corpus(data: DataConfig, folder: Path, *, resuming: bool) -> Corpus:
    """List the files and keep the listing in the run's folder; on a resume, find the same files again. Rank 0 only."""
    corpus = _found_again(data, folder) if resuming else _listed(data, folder)
    keep_corpus(corpus, folder, anew=not resuming)
    return corpus


def keep_corpus(corpus: Corpus, folder: Path, *, anew: bool) -> None:
    """Write the listing. For a corpus that is new to the folder, also what it holds out."""
    if anew:
        (folder / COUNTS_FILE).unlink(missing_ok=True)
        save_held_out(corpus.held_out, folder)
    listing: dict[str, Any] = {"format": LISTING_FORMAT, "text_bytes": corpus.text_bytes}
    for role, sources in (("train", corpus.train), ("val", corpus.val)):
        listing[role] = {
            name: {"settings": asdict(source.config), "files": to_saved(source.files)}
            for name, source in sources.items()
        }
    # The other ranks need the URLs as they are, credentials included.
    private = any(has_secrets(source.config.path) for source in (*corpus.train.values(), *corpus.val.values()))
    write_atomically(folder / LISTING_FILE, json.dumps(listing).encode(), private=private)


def load_corpus(data: DataConfig, folder: Path) -> Corpus:
    """What `pin_corpus` last kept in this folder."""
    listing = read_stored(folder / LISTING_FILE)
    if listing["format"] > LISTING_FORMAT:
        raise UserError(f"{folder / LISTING_FILE} was written by a newer llmtrain. Upgrade to use this run.")
    downloads = Downloads(cache_root(data, folder))

    def sources(role: str) -> dict[str, Source]:
        return {
            name: Source(
                name,
                source_key(role, name),
                SourceConfig(**kept["settings"]),
                downloads.attached(kept["files"]),
                data.skip_bad_rows,
            )
            for name, kept in listing[role].items()
        }

    train = sources("train")
    return Corpus(train, sources("val"), load_held_out(folder, train), listing["text_bytes"], Cache(data, folder))


def _listed(data: DataConfig, folder: Path) -> Corpus:
    train, val = discover(data, folder)
    held_out, text_bytes = choose_held_out(train, val)
    return Corpus(train, val, held_out, text_bytes, Cache(data, folder))


def _found_again(data: DataConfig, folder: Path) -> Corpus:
    kept = load_corpus(data, folder)
    downloads = Downloads(cache_root(data, folder))
    roles = {"train": kept.train, "val": kept.val}
    if problems := [each for role in roles for each in check_settings(role, roles[role], source_configs(data, role))]:
        raise UserError(
            "\n".join([*problems, "Restore these settings to resume, or set another run.dir to start anew."])
        )
    known = {file.location for source in kept.val.values() for file in source.files}
    found: dict[str, dict[str, Source]] = {"train": {}, "val": {}}
    for role in roles:
        for name, config in source_configs(data, role).items():
            with blaming(source_key(role, name)):
                found[role][name] = find_again(roles[role][name], config, DEFAULT_SPLITS[role], downloads, known)
    return replace(kept, train=found["train"], val=found["val"])
