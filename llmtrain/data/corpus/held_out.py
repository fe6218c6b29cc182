"""The documents that are held out of training for validation when there is no `data.val`.

A run stores them in two files. One has their text: only the run's owner can read it, and it is never uploaded. The
other has their hashes and locations, with which the text can be read from the corpus again.
"""

import json
import logging
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmtrain.config.describe import counted
from llmtrain.data import format1
from llmtrain.data.corpus.held_out_choice import CHARACTERS_PER_TOKEN, MAX_HELD_OUT_CHUNKS, choose_documents
from llmtrain.data.corpus.read_json import read_run_json
from llmtrain.data.formats import chunks
from llmtrain.data.formats.chunks import Document, size_of
from llmtrain.data.reading.chunk_reader import ChunkLocation
from llmtrain.data.reading.locate import files_by_name, locate
from llmtrain.data.reading.sample import (
    TAIL_FRACTION,
    Tail,
    cached_scan,
    hash_of,
    hashes_of,
    scan,
    warn_if_sequential,
)
from llmtrain.data.sources.source import Source, prefix_errors
from llmtrain.data.token_cache import key_of
from llmtrain.errors import UserError
from llmtrain.storage.atomic import write_atomically

log = logging.getLogger(__name__)

HELD_OUT_FILE = "data-held-out.json"
LOCATIONS_FILE = "data-held-out-locations.json"


@dataclass(frozen=True)
class HeldOut:
    """One source's held-out documents. They are identified by hash, so duplicates are excluded from training too."""

    hashes: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))
    # By hash, for the documents that are still in the corpus. None if the location is unknown, as in format 1.
    locations: dict[int, ChunkLocation | None] = field(default_factory=dict)
    # By hash. Some may be missing, if the file with the text could not be read.
    text: dict[int, Document] = field(default_factory=dict)
    # By file name: the version of the file in which the documents were last seen.
    versions: dict[str, str] = field(default_factory=dict)
    tail_fraction: float = 1.0  # If below 1, only this fraction of the first document is held out, from its end.
    all_tails: bool = False  # Whether `tail_fraction` applies to every document. If so, `text` has only their tails.
    undivided: bool = False  # Whether the "documents" are chunks of an unindexed token file, still to be split at EOS.
    format1_sampling: bool = False  # Whether the run was started in format 1, and so keeps that format's sampler.
    others: tuple["HeldOut", ...] = ()  # What the other sources hold out. This source may contain the same text.

    @cached_property
    def documents(self) -> list[Document]:
        return [self.text[hash_] for hash_ in self.locations if hash_ in self.text]

    def kept_lengths(self, lengths: NDArray[np.int32], hashes: NDArray[np.uint64]) -> NDArray[np.int32]:
        """How many of each document's tokens remain for training, after excluding what any source holds out."""
        return reduce(np.minimum, (each.lengths_before(lengths, hashes) for each in (self, *self.others)))

    def lengths_before(self, lengths: NDArray[np.int32], hashes: NDArray[np.uint64]) -> NDArray[np.int32]:
        """Like `kept_lengths`, but excluding only what this source holds out."""
        kept = np.where(np.isin(hashes, self.hashes), 0, lengths)
        if self.tail_fraction < 1:
            cut = np.isin(hashes, self.hashes) if self.all_tails else hashes == self.hashes[0]
            kept[cut] = np.maximum(1, lengths[cut] - np.ceil(lengths[cut] * self.tail_fraction))
        return kept

    def removed_from(self, documents: list[Document]) -> list[Document]:
        """Remove the held-out text from documents that are not tokenised yet."""
        kept = self.kept_lengths(np.array([len(document) for document in documents], np.int32), hashes_of(documents))
        return [document[:length] for document, length in zip(documents, kept.tolist(), strict=True) if length]


def choose_held_out(train: dict[str, Source], val: dict[str, Source]) -> tuple[dict[str, HeldOut], int]:
    """Choose each training source's held-out documents. Also estimate the size of the training text, in bytes."""
    for source in val.values():
        scan(source, read_chunks=1)  # Report a wrong text column now, not after the tokenizer is trained.
    text_bytes = 0.0
    for source in train.values():
        warn_if_sequential(source)
        sample = cached_scan(source).sample
        sizes = (
            len(each.encode()) if isinstance(each, str) else CHARACTERS_PER_TOKEN * len(each)
            for each in sample.documents
        )
        text_bytes += sample.scale * sum(sizes)
    return _share_across_sources({name: HeldOut() for name in train} if val else _hold_out(train)), round(text_bytes)


def _share_across_sources(held_out: dict[str, HeldOut]) -> dict[str, HeldOut]:
    return {
        name: replace(own, others=tuple(other for other in held_out.values() if other is not own and other.hashes.size))
        for name, own in held_out.items()
    }


def refresh_held_out(held_out: dict[str, HeldOut], train: dict[str, Source]) -> dict[str, HeldOut]:
    """Update for the current files: reread any missing text, and drop the documents that have left the corpus."""
    refreshed = {}
    for name, source in train.items():
        refreshed[name] = relocate_held_out(held_out[name], source)
        if held_out[name].hashes.size and not refreshed[name].locations and source.stored_bytes:
            log.warning(f"{source.key}: holding out other documents, which earlier steps may have trained on.")
            refreshed |= _hold_out({name: source})
    return _share_across_sources(refreshed)


def relocate_held_out(held: HeldOut, source: Source) -> HeldOut:
    """Search the source for the documents whose text is missing or whose file has changed.

    `hashes` never changes, because the training batches depend on it.
    """
    unchanged = {name for name, _ in held.versions.items() & _file_versions(source, held.versions).items()}
    to_find = {
        hash_: location
        for hash_, location in held.locations.items()
        if hash_ not in held.text or location is None or location.file not in unchanged
    }
    if not to_find:
        return held
    with prefix_errors(source.key):
        found = locate(source, to_find, files_by_name(source, _files_of(to_find) | held.versions.keys()))
        unlocated, conclusive = format1.search_sample(
            source, [hash_ for hash_, location in to_find.items() if not location]
        )
    found |= unlocated
    # A document with no location may be in a part of the source that was not searched. It counts as gone only if files
    # were amended and the search covered every chunk that it could be in.
    unlocated_are_gone = bool(source.amendments) and (
        conclusive or (held.format1_sampling and format1.is_sample_order_known(source))
    )
    gone = {hash_ for hash_ in to_find.keys() - found if to_find[hash_] or unlocated_are_gone or hash_ not in held.text}
    if gone:
        log.warning(
            f"{source.key}: dropped {counted(len(gone), 'held-out document')} of {len(held.locations):,} because the "
            "corpus no longer has that text. Validation losses from here on are not comparable with earlier ones."
        )
    locations = held.locations | {hash_: location for hash_, (location, _) in found.items()}
    locations = {hash_: location for hash_, location in locations.items() if hash_ not in gone}
    text = held.text | {
        hash_: _tail_of(document, len(document), held.tail_fraction) if held.all_tails else document
        for hash_, (_, document) in found.items()
    }
    text = {hash_: text[hash_] for hash_ in locations}
    return replace(held, locations=locations, text=text, versions=_file_versions(source, _files_of(locations)))


def save_held_out(held_out: dict[str, HeldOut], folder: Path) -> None:
    entries, texts = {}, {}
    for name, held in held_out.items():
        common = {"tail_share": held.tail_fraction, "undivided": held.undivided}
        entries[name] = common | {
            "all_tails": held.all_tails,
            "old_sample": held.format1_sampling,
            "hashes": held.hashes.tolist(),
            "locations": list(held.locations.items()),
            "versions": held.versions,
        }
        documents = [each if isinstance(each, str) else each.tolist() for each in held.documents]
        texts[name] = {"documents": documents} | common
        if held.all_tails:
            texts[name]["ends_of"] = [hash_ for hash_ in held.locations if hash_ in held.text]
    write_atomically(folder / LOCATIONS_FILE, json.dumps(entries).encode())
    write_atomically(folder / HELD_OUT_FILE, json.dumps(texts).encode(), private=True)


def load_held_out(folder: Path, train: dict[str, Source]) -> dict[str, HeldOut]:
    """This never reads the corpus, so text may be missing: after a restore from a remote, or in another user's run."""
    if not (folder / LOCATIONS_FILE).exists():  # Format 1.
        stored = read_run_json(folder / HELD_OUT_FILE)
        upgraded = {
            name: format1.upgrade_held_out(stored[name], _text_by_hash(stored[name]), source)
            for name, source in train.items()
        }
        return _share_across_sources({name: _from_json(entry, text) for name, (entry, text) in upgraded.items()})
    entries, texts = read_run_json(folder / LOCATIONS_FILE), {}
    with suppress(UserError):
        stored = read_run_json(folder / HELD_OUT_FILE)
        texts = {name: _text_by_hash(each) for name, each in stored.items()}
    return _share_across_sources({name: _from_json(entries[name], texts.get(name, {})) for name in train})


def _hold_out(train: dict[str, Source]) -> dict[str, HeldOut]:
    scans = {name: cached_scan(source) for name, source in train.items()}
    held_out = {
        name: _hold_out_tails(train[name], scanned.tails)
        for name, scanned in scans.items()
        if 1 < len(scanned.tails) == len(scanned.seen_hashes)  # The source has only unindexed token files.
    }
    scans = {name: scanned for name, scanned in scans.items() if name not in held_out}
    choices = choose_documents(scans, {name: train[name].config.min_tokens for name in scans}) if scans else {}
    for name, scanned in scans.items():
        indices, tail_fraction = choices[name]
        hashes = scanned.hashes[indices]
        chosen = dict(zip(hashes.tolist(), indices, strict=True))
        locations: dict[int, ChunkLocation | None] = {
            hash_: scanned.locations[index] for hash_, index in chosen.items()
        }
        text = {hash_: scanned.sample.documents[index] for hash_, index in chosen.items()}
        versions = _file_versions(train[name], _files_of(locations))
        held_out[name] = HeldOut(hashes, locations, text, versions, tail_fraction, undivided=scanned.sample.undivided)
    return held_out


def _hold_out_tails(source: Source, tails: list[Tail]) -> HeldOut:
    """For token files with no index: hold out the tail of every scanned chunk, so that validation covers all files."""
    kept_bytes = sum(size_of(tail.tokens) for tail in tails)
    fraction = TAIL_FRACTION * min(1.0, MAX_HELD_OUT_CHUNKS * chunks.CHUNK_BYTES / kept_bytes)
    locations: dict[int, ChunkLocation | None] = {tail.hash: tail.location for tail in tails}
    text = {tail.hash: _tail_of(tail.tokens, tail.length, fraction) for tail in tails}
    hashes = np.array(list(text), np.uint64)
    return HeldOut(
        hashes, locations, text, _file_versions(source, _files_of(locations)), fraction, all_tails=True, undivided=True
    )


def _tail_of(tokens: Document, length: int, fraction: float) -> Document:
    """Slightly shorter than the tail that training excludes, which is measured after BOS and EOS are normalised."""
    return np.array(tokens[-max(1, int(0.9 * fraction * length)) :])


def _file_versions(source: Source, names: Collection[str]) -> dict[str, str]:
    amended = Counter(each.old.name for each in source.amendments)
    files = files_by_name(source, names)
    return {
        name: key_of(file.size, file.stamp, file.fingerprint, amended[file.name], *source.start_key)
        for name, file in files.items()
    }


def _files_of(locations: dict[int, ChunkLocation | None]) -> set[str]:
    return {location.file for location in locations.values() if location}


def _text_by_hash(saved: dict[str, Any]) -> dict[int, Document]:
    documents = [each if isinstance(each, str) else np.array(each, np.int64) for each in saved["documents"]]
    return dict(zip(saved.get("ends_of") or map(hash_of, documents), documents, strict=True))


def _from_json(entry: dict[str, Any], text: dict[int, Document]) -> HeldOut:
    locations = {hash_: location and ChunkLocation(*location) for hash_, location in entry["locations"]}
    return HeldOut(
        np.array(entry["hashes"], np.uint64),
        locations,
        {hash_: text[hash_] for hash_ in locations if hash_ in text},
        entry["versions"],
        entry["tail_share"],
        entry["all_tails"],
        entry["undivided"],
        entry["old_sample"],
    )
