"""The documents that are kept out of training when there is no `data.val`, and how a run stores them.

Their text is in a file that only the run's owner can read, and that never leaves the folder. Their hashes and
locations are in another, from which the text can be read again out of the corpus.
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
from llmtrain.data.cache import key_of
from llmtrain.data.corpus.stored import read_stored
from llmtrain.data.formats import chunks, format_of
from llmtrain.data.formats.chunks import Document, size_of
from llmtrain.data.formats.text import separated
from llmtrain.data.sources.source import Source, blaming
from llmtrain.data.stream.reading import Location
from llmtrain.data.validation.holdout_choice import CHARACTERS_PER_TOKEN, MAX_CHUNKS, choose
from llmtrain.data.validation.locate import files_by_name, locate, search_old_sample
from llmtrain.data.validation.old_sample import is_order_known
from llmtrain.data.validation.sample import TAIL_SHARE, Tail, hash_of, hashes_of, report_file_order, scan, usual_scan
from llmtrain.errors import UserError
from llmtrain.storage.atomic import write_atomically

log = logging.getLogger(__name__)

HELD_OUT_FILE = "data-held-out.json"
LOCATIONS_FILE = "data-held-out-locations.json"


@dataclass(frozen=True)
class HeldOut:
    """Known by their hashes, so that a copy elsewhere in the source is kept out too."""

    hashes: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))
    # By hash, of those that are still in the corpus. 0.3.1 recorded none.
    locations: dict[int, Location | None] = field(default_factory=dict)
    text: dict[int, Document] = field(default_factory=dict)  # By hash. Some may be missing.
    versions: dict[str, str] = field(default_factory=dict)  # Of the files, when the documents were last seen in them.
    tail_share: float = 1.0  # Of the first hash's document, only this much is held out: its end.
    all_tails: bool = False  # `tail_share` applies to every document, and `text` has only their ends.
    undivided: bool = False
    old_sample: bool = False  # The run began with 0.3.1 or earlier, and keeps that way of sampling.
    others: tuple["HeldOut", ...] = ()  # Those of the other sources, whose text may be in this one too.

    @cached_property
    def documents(self) -> list[Document]:
        return [self.text[hash_] for hash_ in self.locations if hash_ in self.text]

    def kept_lengths(self, lengths: NDArray[np.int32], hashes: NDArray[np.uint64]) -> NDArray[np.int32]:
        """How many of each document's tokens are left for training."""
        return reduce(np.minimum, (each.lengths_before(lengths, hashes) for each in (self, *self.others)))

    def lengths_before(self, lengths: NDArray[np.int32], hashes: NDArray[np.uint64]) -> NDArray[np.int32]:
        """How many of each document's tokens come before what this source holds out."""
        kept = np.where(np.isin(hashes, self.hashes), 0, lengths)
        if self.tail_share < 1:
            cut = np.isin(hashes, self.hashes) if self.all_tails else hashes == self.hashes[0]
            kept[cut] = np.maximum(1, lengths[cut] - np.ceil(lengths[cut] * self.tail_share))
        return kept

    def removed_from(self, documents: list[Document]) -> list[Document]:
        """The same, for documents that are not tokenised yet."""
        kept = self.kept_lengths(np.array([len(document) for document in documents], np.int32), hashes_of(documents))
        return [document[:length] for document, length in zip(documents, kept.tolist(), strict=True) if length]


def choose_held_out(train: dict[str, Source], val: dict[str, Source]) -> tuple[dict[str, HeldOut], int]:
    """What each training source holds out, and an estimate of the corpus's bytes of text."""
    for source in val.values():
        scan(source, read_chunks=1)  # A wrong column shows now, and not after the tokenizer is trained.
    text_bytes = 0.0
    for source in train.values():
        report_file_order(source)
        sample = usual_scan(source).sample
        sizes = (
            len(each.encode()) if isinstance(each, str) else CHARACTERS_PER_TOKEN * len(each)
            for each in sample.documents
        )
        text_bytes += sample.scale * sum(sizes)
    return across_sources({name: HeldOut() for name in train} if val else _hold_out(train)), round(text_bytes)


def across_sources(held_out: dict[str, HeldOut]) -> dict[str, HeldOut]:
    return {
        name: replace(own, others=tuple(other for other in held_out.values() if other is not own and other.hashes.size))
        for name, own in held_out.items()
    }


def refresh_held_out(held_out: dict[str, HeldOut], train: dict[str, Source]) -> dict[str, HeldOut]:
    """As the corpus is now: with any missing text read again, and without the text that has left the corpus."""
    refreshed = {}
    for name, source in train.items():
        refreshed[name] = found_again(held_out[name], source)
        if held_out[name].hashes.size and not refreshed[name].locations and source.stored_bytes:
            log.warning(f"{source.key}: holding out other documents, which earlier steps may have trained on.")
            refreshed |= _hold_out({name: source})
    return across_sources(refreshed)


def found_again(held: HeldOut, source: Source) -> HeldOut:
    """It reads only the files that changed, or whose documents' text is missing. The hashes stay as they are."""
    same = {name for name, _ in held.versions.items() & _versions(source, held.versions).items()}
    doubtful = {
        hash_: location
        for hash_, location in held.locations.items()
        if hash_ not in held.text or location is None or location.file not in same
    }
    if not doubtful:
        return held
    with blaming(source.key):
        found = locate(source, doubtful, files_by_name(source, _files_of(doubtful) | held.versions.keys()))
        unlocated, read_all = search_old_sample(source, [hash_ for hash_, at in doubtful.items() if not at])
    found |= unlocated
    # A document with no location may be in the part of the source that was not searched.
    withdrawn = bool(source.amendments) and (read_all or (held.old_sample and is_order_known(source)))
    gone = {hash_ for hash_ in doubtful.keys() - found if doubtful[hash_] or withdrawn or hash_ not in held.text}
    if gone:
        log.warning(
            f"{source.key}: dropped {counted(len(gone), 'held-out document')} of {len(held.locations):,}, no longer in "
            "the corpus. Validation losses from here on are not comparable with earlier ones."
        )
    locations = held.locations | {hash_: location for hash_, (location, _) in found.items()}
    locations = {hash_: location for hash_, location in locations.items() if hash_ not in gone}
    text = held.text | {
        hash_: _end_of(document, len(document), held.tail_share) if held.all_tails else document
        for hash_, (_, document) in found.items()
    }
    text = {hash_: text[hash_] for hash_ in locations}
    return replace(held, locations=locations, text=text, versions=_versions(source, _files_of(locations)))


def save_held_out(held_out: dict[str, HeldOut], folder: Path) -> None:
    records, texts = {}, {}
    for name, held in held_out.items():
        shape = {"tail_share": held.tail_share, "undivided": held.undivided}
        records[name] = shape | {
            "all_tails": held.all_tails,
            "old_sample": held.old_sample,
            "hashes": held.hashes.tolist(),
            "locations": list(held.locations.items()),
            "versions": held.versions,
        }
        documents = [each if isinstance(each, str) else each.tolist() for each in held.documents]
        texts[name] = {"documents": documents} | shape
        if held.all_tails:
            texts[name]["ends_of"] = [hash_ for hash_ in held.locations if hash_ in held.text]
    write_atomically(folder / LOCATIONS_FILE, json.dumps(records).encode())
    write_atomically(folder / HELD_OUT_FILE, json.dumps(texts).encode(), private=True)


def load_held_out(folder: Path, train: dict[str, Source]) -> dict[str, HeldOut]:
    """It never reads the corpus, so text may be missing: after a restore, or in another user's run."""
    if not (folder / LOCATIONS_FILE).exists():
        stored = read_stored(folder / HELD_OUT_FILE)
        return across_sources({name: _migrated(stored[name], source) for name, source in train.items()})
    records, texts = read_stored(folder / LOCATIONS_FILE), {}
    with suppress(UserError):
        stored = read_stored(folder / HELD_OUT_FILE)
        texts = {name: _text_by_hash(each) for name, each in stored.items()}
    return across_sources({name: _loaded(records[name], texts.get(name, {})) for name in train})


def _hold_out(train: dict[str, Source]) -> dict[str, HeldOut]:
    scans = {name: usual_scan(source) for name, source in train.items()}
    held_out = {
        name: _tails_of(train[name], scanned.tails)
        for name, scanned in scans.items()
        if 1 < len(scanned.tails) == len(scanned.seen_hashes)
    }
    scans = {name: scanned for name, scanned in scans.items() if name not in held_out}
    choices = choose(scans, {name: train[name].config.min_tokens for name in scans}) if scans else {}
    for name, scanned in scans.items():
        indices, tail_share = choices[name]
        hashes = scanned.hashes[indices]
        chosen = dict(zip(hashes.tolist(), indices, strict=True))
        locations: dict[int, Location | None] = {hash_: scanned.locations[at] for hash_, at in chosen.items()}
        text = {hash_: scanned.sample.documents[at] for hash_, at in chosen.items()}
        versions = _versions(train[name], _files_of(locations))
        held_out[name] = HeldOut(hashes, locations, text, versions, tail_share, undivided=scanned.sample.undivided)
    return held_out


def _tails_of(source: Source, tails: list[Tail]) -> HeldOut:
    """The end of every scanned chunk of token files, so that validation covers them all."""
    kept_bytes = sum(size_of(tail.tokens) for tail in tails)
    share = TAIL_SHARE * min(1.0, MAX_CHUNKS * chunks.CHUNK_BYTES / kept_bytes)
    locations: dict[int, Location | None] = {tail.hash: tail.location for tail in tails}
    text = {tail.hash: _end_of(tail.tokens, tail.length, share) for tail in tails}
    hashes = np.array(list(text), np.uint64)
    return HeldOut(
        hashes, locations, text, _versions(source, _files_of(locations)), share, all_tails=True, undivided=True
    )


def _end_of(tokens: Document, length: int, share: float) -> Document:
    """A little less than training leaves out, which it counts after start and end tokens are added or dropped."""
    return np.array(tokens[-max(1, int(0.9 * share * length)) :])


def _versions(source: Source, names: Collection[str]) -> dict[str, str]:
    amended = Counter(each.old.name for each in source.amendments)
    files = files_by_name(source, names)
    return {
        name: key_of(file.size, file.stamp, file.sample, amended[file.name], *source.start_key)
        for name, file in files.items()
    }


def _files_of(locations: dict[int, Location | None]) -> set[str]:
    return {location.file for location in locations.values() if location}


def _text_by_hash(saved: dict[str, Any]) -> dict[int, Document]:
    documents = [each if isinstance(each, str) else np.array(each, np.int64) for each in saved["documents"]]
    return dict(zip(saved.get("ends_of") or map(hash_of, documents), documents, strict=True))


def _loaded(record: dict[str, Any], text: dict[int, Document]) -> HeldOut:
    locations = {hash_: location and Location(*location) for hash_, location in record["locations"]}
    return HeldOut(
        np.array(record["hashes"], np.uint64),
        locations,
        {hash_: text[hash_] for hash_ in locations if hash_ in text},
        record["versions"],
        record["tail_share"],
        record["all_tails"],
        record["undivided"],
        record["old_sample"],
    )


def _migrated(saved: dict[str, Any], source: Source) -> HeldOut:
    """Up to 0.3.1, a run kept only the text."""
    text, tail_share = _text_by_hash(saved), saved["tail_share"]
    hashes = list(text)
    if source.options.text_split == "file" and any(format_of(f.name, source.options) == "text" for f in source.files):
        documents, tail_share = _separated(list(text.values()), tail_share)
        text = {hash_of(document): document for document in documents}
        hashes = list(dict.fromkeys([*text, *hashes[saved["tail_share"] < 1 :]]))
    located: dict[int, Location | None] = dict.fromkeys(text)
    return HeldOut(
        np.array(hashes, np.uint64), located, text, {}, tail_share, undivided=saved["undivided"], old_sample=True
    )


def _separated(documents: list[Document], tail_share: float) -> tuple[list[Document], float]:
    """0.3.1 did not divide a text file at `<|endoftext|>`, so one of its documents can be several now."""
    parts = [list[Document](separated(each)) if isinstance(each, str) else [each] for each in documents]
    if tail_share < 1 and len(parts[0]) > 1:
        room = tail_share * len(documents[0])
        count = int(np.searchsorted(np.cumsum([len(part) for part in reversed(parts[0])]), room))
        parts[0], tail_share = parts[0][-max(1, count) :], 1.0 if count else min(1.0, room / len(parts[0][-1]))
    return [part for each in parts for part in each], tail_share
