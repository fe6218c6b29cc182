"""A bounded sample of a source, the same for every seed.

It is drawn in two stages. A scan reads chunks that are spread evenly over the files, and over the length of each, until
its budget is spent. The sample then keeps the same share of every scanned chunk.
"""

import logging
import math
import threading
import weakref
from contextlib import closing
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import chunks
from llmtrain.data.formats.chunks import BadRow, Document, size_of
from llmtrain.data.sources.source import Source, blaming
from llmtrain.data.stream.order import DECODER_BYTES, LANES
from llmtrain.data.stream.reading import Location
from llmtrain.errors import UserError
from llmtrain.storage.remote_files import PARALLEL_REQUESTS, in_parallel

log = logging.getLogger(__name__)

SAMPLE_CHUNKS = 8
READ_CHUNKS = 128  # The scan's budget, in chunks of plain local text. Other reading costs more:
SLOWDOWN = {None: 1, "xz": 4, "bz2": 8}
USUAL_SLOWDOWN = 2  # Of any other compression.
REMOTE_SLOWDOWN = 4
TAIL_SHARE = 0.04  # How much of each chunk of a token file the scan keeps, from its end.
ROW_COST = 256  # Parsing a row costs as much as reading this many bytes.
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # Any run of its multiples, modulo 1, is evenly spread.


@dataclass(frozen=True)
class Sample:
    documents: list[Document]  # By rising hash, so that any stretch of them is a fair sample too.
    whole: bool  # It is all of the source.
    scale: float  # How many times larger the source is.
    undivided: bool


class Tail(NamedTuple):
    """The end of a chunk that is one run of tokens. Such chunks are so large that a sample holds only a few."""

    hash: int
    location: Location
    length: int  # Of the chunk.
    tokens: Document


@dataclass(frozen=True)
class Scan:
    sample: Sample
    hashes: NDArray[np.uint64]  # Of the sample's documents.
    locations: list[Location]
    seen_hashes: NDArray[np.uint64]  # Of every scanned document, copies included.
    seen_sizes: NDArray[np.int64]
    seen_chunks: list[tuple[Location, int]]  # With the number of documents in each.
    tails: list[Tail]  # By rising hash.
    complete: bool  # It read all of the source.
    archives: dict[str, bool]  # Large files that can only be read in order, and whether the scan reached each end.
    archived_share: float  # The share of the scanned files' bytes that is in `archives`.

    def find(self, hashes: NDArray[np.uint64]) -> dict[int, Location]:
        """Where the scan saw these documents, if it did."""
        found = np.flatnonzero(np.isin(self.seen_hashes, hashes))
        owners = np.searchsorted(np.cumsum([count for _, count in self.seen_chunks]), found, "right")
        locations = (self.seen_chunks[owner][0] for owner in owners)
        return dict(zip(self.seen_hashes[found].tolist(), locations, strict=True))


def hash_of(document: Document) -> int:
    return xxhash.xxh3_64_intdigest(
        document.encode() if isinstance(document, str) else document.astype("<u4").tobytes()
    )


def hashes_of(documents: list[Document]) -> NDArray[np.uint64]:
    return np.fromiter(map(hash_of, documents), np.uint64, len(documents))


def draw_sample(source: Source, size: int | None = None) -> Sample:
    """About `size` characters, and no fewer than `SAMPLE_CHUNKS` chunks hold."""
    larger = size is not None and size > SAMPLE_CHUNKS * chunks.CHUNK_BYTES
    return (scan(source, size) if larger else usual_scan(source)).sample


_scans: dict[int, Scan] = {}


def usual_scan(source: Source) -> Scan:
    """The held-out set, the tokenizer and the token count all need it, so it is kept for as long as its source."""
    if id(source) not in _scans:
        _scans[id(source)] = scan(source)
        weakref.finalize(source, _scans.pop, id(source))
    return _scans[id(source)]


def scan(source: Source, size: int | None = None, read_chunks: int | None = None) -> Scan:
    size = max(size or 0, SAMPLE_CHUNKS * chunks.CHUNK_BYTES)
    with blaming(source.key):
        return _Scanner(source, size, max((read_chunks or READ_CHUNKS) * chunks.CHUNK_BYTES, 2 * size)).run()


def report_file_order(source: Source) -> None:
    """Say what follows if much of a source is in large archives, which can only be read from their starts."""
    scanned = usual_scan(source)
    if scanned.archived_share <= 0.5:
        return
    files = min(scanned.archives) + (", like the files beside it," if len(scanned.archives) > 1 else "")
    effect = "training meets its documents in about their stored order"
    if not all(scanned.archives.values()):
        effect += ", and the held-out text, the tokenizer's sample and the token count come from its beginning"
    log.log(
        logging.WARNING if len(scanned.archives) < LANES else logging.INFO,  # With more, each batch mixes many files.
        f"{source.key}: {files} can only be read from the start, so {effect}. "
        "If it is sorted, by topic or by date, shuffle it or convert it to uncompressed JSON Lines.",
    )


def leading(documents: list[Document], size: float) -> list[Document]:
    """The first documents, up to `size` in all. The last may be cut short."""
    taken = []
    for document in documents:
        if size <= 0:
            break
        taken.append(document[: max(1, int(len(document) * min(1.0, size / size_of(document))))])
        size -= size_of(document)
    return taken


def _uniform(*labels: object) -> float:
    """A number in [0, 1) that depends only on the labels."""
    return (xxhash.xxh3_64_intdigest(ascii(labels).encode()) >> 11) / 2**53


class _Probe(NamedTuple):
    """One of the equal parts of a file, and how much of the budget it may spend."""

    file: DataFile
    part: int
    parts: int
    allowance: float


class _Kept(NamedTuple):
    """What is left of one chunk."""

    location: Location
    documents: list[Document]
    priorities: NDArray[np.float64]
    hashes: NDArray[np.uint64]
    sizes: NDArray[np.int64]

    def up_to(self, priority: float) -> "_Kept":
        if (kept := self.priorities <= priority).all():
            return self
        documents = list(compress(self.documents, kept.tolist()))
        return _Kept(self.location, documents, self.priorities[kept], self.hashes[kept], self.sizes[kept])


@dataclass
class _Reservoir:
    """Keeps the documents of lowest priority that make up `size`, whatever order their chunks come in."""

    size: int
    kept: list[_Kept] = field(default_factory=list)
    seen: dict[Location, tuple[NDArray[np.uint64], NDArray[np.int64]]] = field(default_factory=dict)
    tails: list[Tail] = field(default_factory=list)
    _limit: float = 1.0
    _added: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, location: Location, documents: list[Document], undivided: bool) -> None:
        hashes, sizes = hashes_of(documents), np.fromiter(map(size_of, documents), np.int64, len(documents))
        start = _uniform(*location)
        new = _Kept(location, documents, (start + GOLDEN_RATIO * np.arange(len(documents))) % 1, hashes, sizes)
        with self._lock:
            self.seen[location] = hashes, sizes
            if undivided and len(documents) == 1:
                end = np.array(documents[0][-math.ceil(TAIL_SHARE * len(documents[0])) :])  # A view would hold it all.
                self.tails.append(Tail(int(hashes[0]), location, len(documents[0]), end))
            self.kept.append(new.up_to(self._limit))
            self._added += int(self.kept[-1].sizes.sum())
            if self._added > self.size:
                self.trim()

    def trim(self) -> None:
        priorities = np.concatenate([each.priorities for each in self.kept])
        order = np.argsort(priorities)
        last = np.searchsorted(np.cumsum(np.concatenate([each.sizes for each in self.kept])[order]), self.size)
        if last < len(order):
            self._limit = priorities[order[last]]
            self.kept = [each.up_to(self._limit) for each in self.kept]
        self._added = 0


class _Read(NamedTuple):
    """What one probe found, apart from its documents."""

    cost: float = 0
    stored_bytes: float = 0
    complete: bool = True
    undivided: bool = False
    bad_row: BadRow | None = None


class _Scanner:
    def __init__(self, source: Source, size: int, budget: int) -> None:
        self._source, self._budget, self._reservoir = source, budget, _Reservoir(size)
        self._most_slowdown = budget / (2 * size)  # However slow the reading, the budget fills the sample twice.
        self._segments_of: dict[str, list[int]] = {}

    def run(self) -> Scan:
        probes, covers_all = self._plan()
        # Threads pay where reading waits for a server or a decompressor.
        threaded = any(self._slowdown(probe.file) > 1 for probe in probes)
        threaded &= PARALLEL_REQUESTS * max((probe.file.window for probe in probes), default=0) <= DECODER_BYTES
        reads: list[_Read] = []
        spent = 0.0
        while len(reads) < len(probes) and spent < self._budget:
            # As many as the rest of the budget is likely to pay for, by what the earlier ones cost.
            count = min(len(reads), math.ceil((self._budget - spent) * len(reads) / max(spent, 1)))
            batch = probes[len(reads) : len(reads) + max(1, count)]
            reads += in_parallel(self._read, batch) if threaded else map(self._read, batch)
            spent = sum(read.cost for read in reads)
        if not self._reservoir.kept:
            if bad_row := next((read.bad_row for read in reads if read.bad_row), None):
                raise UserError(f"no row can be used. {bad_row}.")
            files = self._source.files
            raise UserError(f"found no text in {files[0]}{' or the other files' * (len(files) > 1)}.")
        complete = covers_all and len(reads) == len(probes) and all(read.complete for read in reads)
        return self._result(list(zip(probes, reads, strict=False)), complete)

    def _plan(self) -> tuple[list[_Probe], bool]:
        """Probes at equal distances through the source, ordered so that the first few are spread over it too."""
        files = [file for file in self._source.files if file.size]
        sizes = np.array([file.likely_size for file in files], float)
        slots = np.ceil(sizes / chunks.CHUNK_BYTES)
        costs = np.array([self._cost(file, size) for file, size in zip(files, (sizes / slots).tolist(), strict=True)])
        share = self._budget / max(1.0, float(costs @ slots))
        parts = np.diff(np.floor(np.cumsum(slots) * min(1.0, share) + 0.5), prepend=0).astype(int)
        probes = [
            _Probe(files[index], part, int(parts[index]), costs[index] * max(1.0, share))
            for index in np.flatnonzero(parts).tolist()
            for part in range(parts[index])
        ]
        order = np.argsort(np.argsort(GOLDEN_RATIO * np.arange(len(probes)) % 1))
        return [probes[index] for index in order], share >= 1

    def _slowdown(self, file: DataFile) -> int:
        return max(SLOWDOWN.get(file.compression, USUAL_SLOWDOWN), REMOTE_SLOWDOWN * file.remote)

    def _cost(self, file: DataFile, size: float, rows: int = 0) -> float:
        """Of reading `size` bytes of a file, in bytes of plain text."""
        size = max(size, chunks.CHUNK_BYTES / 4096)
        opening = chunks.CHUNK_BYTES / 64 * (size < chunks.CHUNK_BYTES / 4)
        return min(self._slowdown(file) * (size + opening) + ROW_COST * rows, self._most_slowdown * size)

    def _segments(self, probe: _Probe) -> tuple[list[int], float]:
        """The probe's segments, and its allowance. A file with fewer segments than probes gives each of them more."""
        file = probe.file
        if file.name not in self._segments_of:
            self._segments_of[file.name] = self._source.file_segments(file)
        count = len(self._segments_of[file.name])
        start, end = (-(-part * count // probe.parts) for part in (probe.part, probe.part + 1))
        first = start + int(_uniform(file.name, probe.part) * (end - start))  # Every file may be sorted alike.
        return [*range(first, end), *range(start, first)], probe.allowance * max(1.0, probe.parts / max(1, count))

    def _read(self, probe: _Probe) -> _Read:
        segments, allowance = self._segments(probe)
        read = _Read()
        for segment in segments:
            with closing(self._source.read_file(probe.file, segment)) as found:
                for index, chunk in enumerate(found):
                    usable = self._source.usable(chunk)
                    if usable.documents:
                        self._reservoir.add(
                            Location(probe.file.name, segment, index), usable.documents, chunk.undivided
                        )
                    size = max(sum(map(size_of, usable.documents)), chunk.stored_bytes)
                    rows = len(usable.documents) + usable.empty_rows + len(usable.bad_rows)
                    cost = self._cost(probe.file, size if chunk.last else max(size, chunks.CHUNK_BYTES), rows)
                    read = _Read(
                        read.cost + cost,
                        read.stored_bytes + chunk.stored_bytes,
                        chunk.last and segment == segments[-1],
                        read.undivided or chunk.undivided,
                        read.bad_row or (None if self._reservoir.kept else next(iter(usable.bad_rows), None)),
                    )
                    if read.cost + cost > allowance:
                        return read
        return read

    def _result(self, reads: list[tuple[_Probe, _Read]], complete: bool) -> Scan:
        self._reservoir.trim()
        kept = sorted(self._reservoir.kept, key=lambda each: each.location)
        documents = [document for each in kept for document in each.documents]
        locations = [each.location for each in kept for _ in each.documents]
        hashes = np.concatenate([each.hashes for each in kept])
        order = np.argsort(hashes, kind="stable")
        seen = {each.location: self._reservoir.seen[each.location] for each in kept}
        seen_hashes, seen_sizes = map(np.concatenate, zip(*seen.values(), strict=True))
        seen_chunks = [(location, len(sizes)) for location, (_, sizes) in seen.items()]

        stored = sum(read.stored_bytes for _, read in reads)
        scale = float(seen_sizes.sum() / sum(each.sizes.sum() for each in kept))
        scale *= 1.0 if complete else max(1.0, self._source.stored_bytes / max(stored, 1))
        whole, undivided = complete and len(documents) == len(seen_hashes), any(read.undivided for _, read in reads)
        sample = Sample([documents[index] for index in order.tolist()], whole, scale, undivided)
        files = {probe.file.name: probe.file.size for probe, _ in reads}
        unfinished = {probe.file.name for probe, read in reads if not read.complete}
        # A file's length in chunks is a guess, which falls far short if the file compresses well.
        long = {name for name in files if self._segments_of[name][0] > SAMPLE_CHUNKS}
        long |= unfinished if len(files) < LANES else set()
        archives = {name: name not in unfinished for name in long if len(self._segments_of[name]) == 1}
        share = sum(files[name] for name in archives) / sum(files.values())
        located = [locations[index] for index in order.tolist()]
        tails = sorted(self._reservoir.tails, key=lambda tail: (tail.hash, tail.location))
        return Scan(
            sample, hashes[order], located, seen_hashes, seen_sizes, seen_chunks, tails, complete, archives, share
        )
