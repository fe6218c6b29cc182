"""Draw a fixed-size sample of a source at start-up. The sample does not depend on the seed.

It is used to choose the held-out documents, train the tokenizer and estimate the token count. First, a *scan* reads
chunks that are evenly spaced across the files and within each file, until its read budget is spent. The *sample* is
then the same fraction of the documents of every scanned chunk.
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
from llmtrain.data.reading.chunk_reader import ChunkLocation
from llmtrain.data.reading.order import MAX_DECOMPRESSOR_BYTES, MAX_OPEN_SEGMENTS
from llmtrain.data.sources.source import Source, prefix_errors
from llmtrain.errors import UserError
from llmtrain.runtime.background import PARALLEL_REQUESTS, in_parallel

log = logging.getLogger(__name__)

SAMPLE_CHUNKS = 8  # The size of the sample, in chunks.
READ_CHUNKS = 128  # The scan's read budget, in chunks of uncompressed local text.
# Reading other kinds of file is slower, and uses up the budget this many times faster:
COMPRESSION_SLOWDOWN = {None: 1, "xz": 4, "bz2": 8}
OTHER_COMPRESSION_SLOWDOWN = 2
REMOTE_SLOWDOWN = 4
TAIL_FRACTION = 0.04  # The scan keeps this fraction of each chunk of a token file, from the chunk's end.
ROW_COST = 256  # Parsing a row costs as much as reading this many bytes.
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # Its consecutive multiples, modulo 1, are evenly spread over [0, 1).


@dataclass(frozen=True)
class Sample:
    documents: list[Document]  # Sorted by hash, so that any slice of them is an unbiased sample too.
    complete: bool  # Whether the sample is the entire source.
    scale: float  # The size of the source divided by the size of the sample.
    undivided: bool  # Whether some "documents" are chunks of an unindexed token file, still to be split at EOS.


class Tail(NamedTuple):
    """The last tokens of a chunk of an unindexed token file.

    Each such chunk counts as one large document, so only a few fit in the sample. A tail is kept for every scanned
    chunk.
    """

    hash: int
    location: ChunkLocation
    length: int  # The length of the entire chunk.
    tokens: Document


@dataclass(frozen=True)
class Scan:
    """The result of scanning a source: the sample, and statistics about everything that was read."""

    sample: Sample
    hashes: NDArray[np.uint64]  # The hash and the location of each document in the sample.
    locations: list[ChunkLocation]
    seen_hashes: NDArray[np.uint64]  # The hash and the size of every scanned document, including duplicates.
    seen_sizes: NDArray[np.int64]
    seen_chunks: list[tuple[ChunkLocation, int]]  # Each scanned chunk, with its number of documents.
    tails: list[Tail]  # Sorted by hash.
    complete: bool  # Whether the scan read the entire source.
    # The large files that can only be read sequentially, and whether the scan reached the end of each.
    sequential_files: dict[str, bool]
    sequential_fraction: float  # The fraction of the scanned files' bytes that is in `sequential_files`.

    def find(self, hashes: NDArray[np.uint64]) -> dict[int, ChunkLocation]:
        """Look up documents by hash, and return the location of each one that the scan saw."""
        indices = np.flatnonzero(np.isin(self.seen_hashes, hashes))
        chunk_indices = np.searchsorted(np.cumsum([count for _, count in self.seen_chunks]), indices, "right")
        locations = (self.seen_chunks[index][0] for index in chunk_indices)
        return dict(zip(self.seen_hashes[indices].tolist(), locations, strict=True))


def hash_of(document: Document) -> int:
    return xxhash.xxh3_64_intdigest(
        document.encode() if isinstance(document, str) else document.astype("<u4").tobytes()
    )


def hashes_of(documents: list[Document]) -> NDArray[np.uint64]:
    return np.fromiter(map(hash_of, documents), np.uint64, len(documents))


def draw_sample(source: Source, size: int | None = None) -> Sample:
    """A sample of about `size` characters. The minimum size is `SAMPLE_CHUNKS` chunks."""
    larger = size is not None and size > SAMPLE_CHUNKS * chunks.CHUNK_BYTES
    return (scan(source, size) if larger else cached_scan(source)).sample


_scans: dict[int, Scan] = {}


def cached_scan(source: Source) -> Scan:
    """A scan of the default size. Several start-up steps need it, so it is cached for the lifetime of `source`."""
    if id(source) not in _scans:
        _scans[id(source)] = scan(source)
        weakref.finalize(source, _scans.pop, id(source))
    return _scans[id(source)]


def scan(source: Source, size: int | None = None, read_chunks: int | None = None) -> Scan:
    """Draw a sample of about `size` characters, with a read budget of `read_chunks`."""
    size = max(size or 0, SAMPLE_CHUNKS * chunks.CHUNK_BYTES)
    with prefix_errors(source.key):
        return _Scanner(source, size, max((read_chunks or READ_CHUNKS) * chunks.CHUNK_BYTES, 2 * size)).run()


def warn_if_sequential(source: Source) -> None:
    """Warn if most of a source is in large files that can only be read sequentially, so that it shuffles poorly."""
    scanned = cached_scan(source)
    if scanned.sequential_fraction <= 0.5:
        return
    files = min(scanned.sequential_files) + (", like other files here," if len(scanned.sequential_files) > 1 else "")
    effect = "training sees its documents in roughly their stored order"
    if not all(scanned.sequential_files.values()):
        effect += ", and the held-out text, the tokenizer's sample and the token count come from its beginning"
    log.log(
        # Training reads `MAX_OPEN_SEGMENTS` files at once. With at least that many, batches are well mixed anyway.
        logging.WARNING if len(scanned.sequential_files) < MAX_OPEN_SEGMENTS else logging.INFO,
        f"{source.key}: {files} can only be read from the start, so {effect}. "
        "If it is sorted, for example by topic or date, shuffle it or convert it to uncompressed JSON Lines.",
    )


def take_up_to(documents: list[Document], size: float) -> list[Document]:
    """The first documents, up to a total of `size`. The last one may be truncated."""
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
    """A place for the scan to read: one of `num_parts` equal parts of a file, with `allowance` of the read budget."""

    file: DataFile
    part: int
    num_parts: int
    allowance: float


class _KeptChunk(NamedTuple):
    """The documents of one chunk that are still in the reservoir."""

    location: ChunkLocation
    documents: list[Document]
    priorities: NDArray[np.float64]
    hashes: NDArray[np.uint64]
    sizes: NDArray[np.int64]

    def up_to(self, priority: float) -> "_KeptChunk":
        if (kept := self.priorities <= priority).all():
            return self
        documents = list(compress(self.documents, kept.tolist()))
        return _KeptChunk(self.location, documents, self.priorities[kept], self.hashes[kept], self.sizes[kept])


@dataclass
class _Reservoir:
    """A reservoir sample of documents, with a total size of about `size`.

    Each document gets a pseudo-random priority, and those with the lowest priorities are kept. The result does not
    depend on the order in which chunks arrive.
    """

    size: int
    kept: list[_KeptChunk] = field(default_factory=list)
    seen: dict[ChunkLocation, tuple[NDArray[np.uint64], NDArray[np.int64]]] = field(default_factory=dict)
    tails: list[Tail] = field(default_factory=list)
    _max_priority: float = 1.0
    _added: int = 0  # The size of the documents added since the last trim.
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, location: ChunkLocation, documents: list[Document], undivided: bool) -> None:
        hashes, sizes = hashes_of(documents), np.fromiter(map(size_of, documents), np.int64, len(documents))
        # Evenly spread priorities make every chunk keep the same fraction of its documents.
        start = _uniform(*location)
        chunk = _KeptChunk(location, documents, (start + GOLDEN_RATIO * np.arange(len(documents))) % 1, hashes, sizes)
        with self._lock:
            self.seen[location] = hashes, sizes
            if undivided and len(documents) == 1:
                # Copy it, since a view would keep the entire chunk in memory.
                tail_tokens = np.array(documents[0][-math.ceil(TAIL_FRACTION * len(documents[0])) :])
                self.tails.append(Tail(int(hashes[0]), location, len(documents[0]), tail_tokens))
            self.kept.append(chunk.up_to(self._max_priority))
            self._added += int(self.kept[-1].sizes.sum())
            if self._added > self.size:
                self.trim()

    def trim(self) -> None:
        priorities = np.concatenate([chunk.priorities for chunk in self.kept])
        order = np.argsort(priorities)
        last = np.searchsorted(np.cumsum(np.concatenate([chunk.sizes for chunk in self.kept])[order]), self.size)
        if last < len(order):
            self._max_priority = priorities[order[last]]
            self.kept = [chunk.up_to(self._max_priority) for chunk in self.kept]
        self._added = 0


class _ProbeResult(NamedTuple):
    """Statistics of one probe. Its documents go to the reservoir."""

    cost: float = 0
    stored_bytes: float = 0
    complete: bool = True
    undivided: bool = False
    bad_row: BadRow | None = None


class _Scanner:
    def __init__(self, source: Source, size: int, budget: int) -> None:
        self._source, self._budget, self._reservoir = source, budget, _Reservoir(size)
        # Cap the slowdown, so that the budget always covers reading twice the sample's size.
        self._max_slowdown = budget / (2 * size)
        self._segments_of: dict[str, list[int]] = {}

    def run(self) -> Scan:
        probes, covers_all = self._choose_probes()
        # Threads help only if reading waits for a server or a decompressor.
        is_slow = any(self._slowdown(probe.file) > 1 for probe in probes)
        memory_per_thread = max((probe.file.decompressor_bytes for probe in probes), default=0)
        threaded = is_slow and PARALLEL_REQUESTS * memory_per_thread <= MAX_DECOMPRESSOR_BYTES
        results: list[_ProbeResult] = []
        spent = 0.0
        while len(results) < len(probes) and spent < self._budget:
            # Read as many probes as the remaining budget is likely to cover, at the average cost so far.
            count = min(len(results), math.ceil((self._budget - spent) * len(results) / max(spent, 1)))
            batch = probes[len(results) : len(results) + max(1, count)]
            results += in_parallel(self._read, batch) if threaded else map(self._read, batch)
            spent = sum(result.cost for result in results)
        if not self._reservoir.kept:
            if bad_row := next((result.bad_row for result in results if result.bad_row), None):
                raise UserError(f"no row can be used. {bad_row}.")
            files = self._source.files
            raise UserError(f"found no text in {files[0]}{' or the other files' * (len(files) > 1)}.")
        complete = covers_all and len(results) == len(probes) and all(result.complete for result in results)
        return self._to_scan(list(zip(probes, results, strict=False)), complete)

    def _choose_probes(self) -> tuple[list[_Probe], bool]:
        """Return evenly spaced probes, and whether they cover the entire source.

        They are ordered so that any prefix of the list is also spread evenly.
        """
        files = [file for file in self._source.files if file.size]
        sizes = np.array([file.estimated_size for file in files], float)
        chunk_counts = np.ceil(sizes / chunks.CHUNK_BYTES)
        costs = np.array(
            [self._cost(file, size) for file, size in zip(files, (sizes / chunk_counts).tolist(), strict=True)]
        )
        fraction = self._budget / max(1.0, float(costs @ chunk_counts))
        probes_per_file = np.diff(np.floor(np.cumsum(chunk_counts) * min(1.0, fraction) + 0.5), prepend=0).astype(int)
        probes = [
            _Probe(files[index], part, int(probes_per_file[index]), costs[index] * max(1.0, fraction))
            for index in np.flatnonzero(probes_per_file).tolist()
            for part in range(probes_per_file[index])
        ]
        order = np.argsort(np.argsort(GOLDEN_RATIO * np.arange(len(probes)) % 1))
        return [probes[index] for index in order], fraction >= 1

    def _slowdown(self, file: DataFile) -> int:
        decompression = COMPRESSION_SLOWDOWN.get(file.compression, OTHER_COMPRESSION_SLOWDOWN)
        return max(decompression, REMOTE_SLOWDOWN * file.remote)

    def _cost(self, file: DataFile, size: float, rows: int = 0) -> float:
        """The cost of reading `size` bytes of this file, in equivalent bytes of uncompressed local text."""
        size = max(size, chunks.CHUNK_BYTES / 4096)
        open_cost = chunks.CHUNK_BYTES / 64 * (size < chunks.CHUNK_BYTES / 4)  # It only matters for small files.
        return min(self._slowdown(file) * (size + open_cost) + ROW_COST * rows, self._max_slowdown * size)

    def _segments(self, probe: _Probe) -> tuple[list[int], float]:
        """The probe's segments and its allowance. The allowance grows if the file has fewer segments than probes."""
        file = probe.file
        if file.name not in self._segments_of:
            self._segments_of[file.name] = self._source.file_segments(file)
        count = len(self._segments_of[file.name])
        start, end = (-(-part * count // probe.num_parts) for part in (probe.part, probe.part + 1))
        # Start at a random segment, in case all files are sorted the same way.
        first = start + int(_uniform(file.name, probe.part) * (end - start))
        return [*range(first, end), *range(start, first)], probe.allowance * max(1.0, probe.num_parts / max(1, count))

    def _read(self, probe: _Probe) -> _ProbeResult:
        segments, allowance = self._segments(probe)
        result = _ProbeResult()
        for segment in segments:
            with closing(self._source.read_file(probe.file, segment)) as segment_chunks:
                for index, chunk in enumerate(segment_chunks):
                    usable = self._source.usable(chunk)
                    if usable.documents:
                        self._reservoir.add(
                            ChunkLocation(probe.file.name, segment, index), usable.documents, chunk.undivided
                        )
                    size = max(sum(map(size_of, usable.documents)), chunk.stored_bytes)
                    rows = len(usable.documents) + usable.empty_rows + len(usable.bad_rows)
                    cost = self._cost(probe.file, size if chunk.last else max(size, chunks.CHUNK_BYTES), rows)
                    result = _ProbeResult(
                        result.cost + cost,
                        result.stored_bytes + chunk.stored_bytes,
                        chunk.last and segment == segments[-1],
                        result.undivided or chunk.undivided,
                        result.bad_row or (None if self._reservoir.kept else next(iter(usable.bad_rows), None)),
                    )
                    if result.cost + cost > allowance:  # Another chunk like this one would exceed the allowance.
                        return result
        return result

    def _to_scan(self, results: list[tuple[_Probe, _ProbeResult]], complete: bool) -> Scan:
        self._reservoir.trim()
        kept = sorted(self._reservoir.kept, key=lambda chunk: chunk.location)
        documents = [document for chunk in kept for document in chunk.documents]
        locations = [chunk.location for chunk in kept for _ in chunk.documents]
        hashes = np.concatenate([chunk.hashes for chunk in kept])
        order = np.argsort(hashes, kind="stable")
        seen = {chunk.location: self._reservoir.seen[chunk.location] for chunk in kept}
        seen_hashes, seen_sizes = map(np.concatenate, zip(*seen.values(), strict=True))
        seen_chunks = [(location, len(sizes)) for location, (_, sizes) in seen.items()]

        stored_bytes = sum(result.stored_bytes for _, result in results)
        scale = float(seen_sizes.sum() / sum(chunk.sizes.sum() for chunk in kept))
        scale *= 1.0 if complete else max(1.0, self._source.stored_bytes / max(stored_bytes, 1))
        kept_everything = complete and len(documents) == len(seen_hashes)
        undivided = any(result.undivided for _, result in results)
        sample = Sample([documents[index] for index in order.tolist()], kept_everything, scale, undivided)
        file_sizes = {probe.file.name: probe.file.size for probe, _ in results}
        unfinished_files = {probe.file.name for probe, result in results if not result.complete}
        # The chunk estimate is far too low for a file that compresses well, so unfinished files also count as large.
        large_files = {name for name in file_sizes if self._segments_of[name][0] > SAMPLE_CHUNKS}
        large_files |= unfinished_files if len(file_sizes) < MAX_OPEN_SEGMENTS else set()
        sequential_files = {
            name: name not in unfinished_files for name in large_files if len(self._segments_of[name]) == 1
        }
        return Scan(
            sample=sample,
            hashes=hashes[order],
            locations=[locations[index] for index in order.tolist()],
            seen_hashes=seen_hashes,
            seen_sizes=seen_sizes,
            seen_chunks=seen_chunks,
            tails=sorted(self._reservoir.tails, key=lambda tail: (tail.hash, tail.location)),
            complete=complete,
            sequential_files=sequential_files,
            sequential_fraction=sum(file_sizes[name] for name in sequential_files) / sum(file_sizes.values()),
        )
