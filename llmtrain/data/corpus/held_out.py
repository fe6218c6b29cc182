"""The documents that are held out of training for validation when there is no `data.val`.

A run stores them in two files. `HELD_OUT_FILE` has their text. Only the run's owner can read it, and it is never
uploaded. `LOCATIONS_FILE` has their hashes and locations, so that the text can be read from the corpus again.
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
    # The location of each document that is still in the corpus, by hash. None if unknown, as in run format 1.
    locations: dict[int, ChunkLocation | None] = field(default_factory=dict)
    # The text of each document, by hash. Entries are missing if `HELD_OUT_FILE` could not be read.
    text: dict[int, Document] = field(default_factory=dict)
    # For each file name, the version of the file in which the documents were last seen.
    versions: dict[str, str] = field(default_factory=dict)
    # How much of the document `hashes[0]` is held out, counted from its end.
    tail_fraction: float = 1.0
    all_tails: bool = False  # Whether `tail_fraction` applies to every document. If so, `text` has only their tails.
    undivided: bool = False  # Whether the "documents" are chunks of an unindexed token file, still to be split at EOS.
    format1_sampling: bool = False  # Whether the run was started in run format 1, and so uses `format1.draw_sample`.
    others: tuple["HeldOut", ...] = ()  # The other sources' held-out documents, which may also occur in this source.

    @cached_property
    def documents(self) -> list[Document]:
        return [self.text[hash_] for hash_ in self.locations if hash_ in self.text]

    def kept_lengths(self, lengths: NDArray[np.int32], hashes: NDArray[np.uint64]) -> NDArray[np.int32]:
        """The number of training tokens left in each document after removing the held-out text of all sources."""
        return reduce(
            np.minimum, (held_out.kept_lengths_ignoring_others(lengths, hashes) for held_out in (self, *self.others))
        )

    def kept_lengths_ignoring_others(self, lengths: NDArray[np.int32], hashes: NDArray[np.uint64]) -> NDArray[np.int32]:
        """Like `kept_lengths`, but ignoring the other sources' held-out documents."""
        kept = np.where(np.isin(hashes, self.hashes), 0, lengths)
        if self.tail_fraction < 1:
            has_tail = np.isin(hashes, self.hashes) if self.all_tails else hashes == self.hashes[0]
            kept[has_tail] = np.maximum(1, lengths[has_tail] - np.ceil(lengths[has_tail] * self.tail_fraction))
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
            len(document.encode()) if isinstance(document, str) else CHARACTERS_PER_TOKEN * len(document)
            for document in sample.documents
        )
        text_bytes += sample.scale * sum(sizes)
    return _share_across_sources({name: HeldOut() for name in train} if val else _hold_out(train)), round(text_bytes)


def _share_across_sources(held_out: dict[str, HeldOut]) -> dict[str, HeldOut]:
    """Fill in each source's `others`, so that no source trains on text that another source holds out."""
    return {
        name: replace(
            source_held_out,
            others=tuple(other for other in held_out.values() if other is not source_held_out and other.hashes.size),
        )
        for name, source_held_out in held_out.items()
    }


def refresh_held_out(held_out: dict[str, HeldOut], train: dict[str, Source]) -> dict[str, HeldOut]:
    """Update the held-out documents on resume: reread missing text, and drop documents no longer in the corpus."""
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
    unchanged_files = {name for name, _ in held.versions.items() & _file_versions(source, held.versions).items()}
    to_find = {
        hash_: location
        for hash_, location in held.locations.items()
        if hash_ not in held.text or location is None or location.file not in unchanged_files
    }
    if not to_find:
        return held
    with prefix_errors(source.key):
        found_documents = locate(source, to_find, files_by_name(source, _files_of(to_find) | held.versions.keys()))
        found_in_sample, conclusive = format1.search_sample(
            source, [hash_ for hash_, location in to_find.items() if not location]
        )
    found_documents |= found_in_sample
    # A document with no location may be in a part of the source that was not searched. It counts as gone only if files
    # were amended and the search covered every chunk that it could be in.
    unlocated_are_gone = bool(source.amendments) and (
        conclusive or (held.format1_sampling and format1.is_sample_order_known(source))
    )
    lost_hashes = {
        hash_
        for hash_ in to_find.keys() - found_documents
        if to_find[hash_] or unlocated_are_gone or hash_ not in held.text
    }
    if lost_hashes:
        log.warning(
            f"{source.key}: dropped {counted(len(lost_hashes), 'held-out document')} of {len(held.locations):,} "
            "because the corpus no longer has that text. "
            "Validation losses from here on are not comparable with earlier ones."
        )
    locations = held.locations | {hash_: location for hash_, (location, _) in found_documents.items()}
    locations = {hash_: location for hash_, location in locations.items() if hash_ not in lost_hashes}
    text = held.text | {
        hash_: _tail_of(document, len(document), held.tail_fraction) if held.all_tails else document
        for hash_, (_, document) in found_documents.items()
    }
    text = {hash_: text[hash_] for hash_ in locations}
    return replace(held, locations=locations, text=text, versions=_file_versions(source, _files_of(locations)))


def save_held_out(held_out: dict[str, HeldOut], folder: Path) -> None:
    entries, texts = {}, {}
    for name, source_held_out in held_out.items():
        common_fields = {"tail_share": source_held_out.tail_fraction, "undivided": source_held_out.undivided}
        entries[name] = common_fields | {
            "all_tails": source_held_out.all_tails,
            "old_sample": source_held_out.format1_sampling,
            "hashes": source_held_out.hashes.tolist(),
            "locations": list(source_held_out.locations.items()),
            "versions": source_held_out.versions,
        }
        documents = [
            document if isinstance(document, str) else document.tolist() for document in source_held_out.documents
        ]
        texts[name] = {"documents": documents} | common_fields
        if source_held_out.all_tails:
            texts[name]["ends_of"] = [hash_ for hash_ in source_held_out.locations if hash_ in source_held_out.text]
    write_atomically(folder / LOCATIONS_FILE, json.dumps(entries).encode())
    write_atomically(folder / HELD_OUT_FILE, json.dumps(texts).encode(), private=True)


def load_held_out(folder: Path, train: dict[str, Source]) -> dict[str, HeldOut]:
    """Load the held-out documents from the run folder, without reading the corpus.

    Their text is missing if the run was restored from `checkpoint.remote` or belongs to another user.
    """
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
        texts = {name: _text_by_hash(saved) for name, saved in stored.items()}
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
        index_by_hash = dict(zip(hashes.tolist(), indices, strict=True))
        locations: dict[int, ChunkLocation | None] = {
            hash_: scanned.locations[index] for hash_, index in index_by_hash.items()
        }
        text = {hash_: scanned.sample.documents[index] for hash_, index in index_by_hash.items()}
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
    """The end of a document, for validation.

    Training measures the tail that it excludes after normalising the BOS and EOS tokens, which can shorten the
    document. The validation tail is therefore slightly shorter, so that it does not overlap the training text.
    """
    return np.array(tokens[-max(1, int(0.9 * fraction * length)) :])


def _file_versions(source: Source, names: Collection[str]) -> dict[str, str]:
    times_amended = Counter(amendment.old.name for amendment in source.amendments)
    files = files_by_name(source, names)
    return {
        name: key_of(file.size, file.stamp, file.fingerprint, times_amended[file.name], *source.start_key)
        for name, file in files.items()
    }


def _files_of(locations: dict[int, ChunkLocation | None]) -> set[str]:
    return {location.file for location in locations.values() if location}


def _text_by_hash(saved: dict[str, Any]) -> dict[int, Document]:
    documents = [
        document if isinstance(document, str) else np.array(document, np.int64) for document in saved["documents"]
    ]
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
