"""The order in which one epoch reads a source's chunks. It is computed from the seed, without reading ahead.

The source's units (files, or bundles of small files) are shuffled and taken in groups of 16. Then each group's segments
are shuffled. Up to 16 segments are open at a time, and chunks are read from them round-robin.
"""

from collections import deque
from collections.abc import Iterable

import numpy as np
import xxhash
from msgspec import Struct, field
from msgspec.structs import replace

from llmtrain.data.formats import format_for
from llmtrain.data.formats.chunks import estimated_chunks
from llmtrain.data.sources.source import ChunkAddress, Source
from llmtrain.runtime.background import in_parallel

UNITS_PER_GROUP = 16
MAX_OPEN_SEGMENTS = 16
MAX_DECOMPRESSOR_BYTES = 256 << 20  # Fewer segments are opened if their decompressors would need more memory than this.


def seeded_rng(*labels: object) -> np.random.RandomState:
    # Unlike Generator, RandomState is guaranteed to give the same numbers in future NumPy versions.
    return np.random.RandomState(np.frombuffer(xxhash.xxh3_128_digest(ascii(labels).encode()), "<u4"))


class EpochCursor(Struct, frozen=True):
    """The progress of one epoch through a source's chunks. It is part of the saved data position."""

    group: int = 0  # The index of the current group of units.
    started: int = 0  # The number of that group's segments that have been opened.
    # The next chunk of each segment that was opened and is not known to have ended.
    open: tuple[ChunkAddress, ...] = ()
    # (unit, number of segments) for each unit in progress, omitting units with one segment. The counts are saved when
    # the group starts, because editing a file can change them. None for a position in run format 1, until
    # `format1.recover_segment_counts` fills them in.
    segment_counts: tuple[tuple[int, int], ...] | None = field(default=(), name="counts")

    def with_segments_closed(self, last_chunks: Iterable[ChunkAddress]) -> "EpochCursor":
        """Remove the segments that ended with `last_chunks`.

        Only the caller, which reads the chunks, knows where a segment ends: the length of a compressed file is unknown
        until it is read.
        """
        ended = {address[:2] for address in last_chunks}
        return replace(self, open=tuple(address for address in self.open if address[:2] not in ended))


class ChunkOrder:
    def __init__(self, source: Source, *seed: object) -> None:
        self._source, self._seed = source, seed
        self._units: list[int] = seeded_rng(*seed).permutation(len(source.units)).tolist()
        self._last_shuffle: tuple[int, list[int], list[ChunkAddress]] = (-1, [], [])  # Group, segment counts, result.

    def finished(self, cursor: EpochCursor) -> bool:
        return not cursor.open and cursor.group * UNITS_PER_GROUP >= len(self._units)

    def next_chunks(self, cursor: EpochCursor, count: int) -> tuple[list[ChunkAddress], EpochCursor]:
        """Return up to `count` chunk addresses and the cursor after them. Some may be past the end of their segment."""
        group, started = cursor.group, cursor.started
        saved_counts = dict(cursor.segment_counts or ())
        counts = {unit: saved_counts.get(unit, 1) for unit in self.units_in_progress(cursor)}
        queue, addresses = deque(cursor.open), list[ChunkAddress]()
        likely_ended: list[ChunkAddress] = []
        while len(addresses) < count:
            while len(queue) < MAX_OPEN_SEGMENTS and group * UNITS_PER_GROUP < len(self._units):
                if not started:
                    counts |= self.count_segments(self.units_of(group))
                segments = self.shuffled_segments(group, counts)
                if not self._fits_in_memory(segments[started], [*queue, *likely_ended]):
                    break
                queue.append(segments[started])
                group, started = (group, started + 1) if started + 1 < len(segments) else (group + 1, 0)
            if not queue:
                break
            addresses.append(address := queue.popleft())
            next_address, estimated_lengths = address.shifted(1), self._source.segments(address.unit)
            if address.segment >= len(estimated_lengths) or next_address.chunk == estimated_lengths[address.segment]:
                likely_ended.append(next_address)
            else:
                queue.append(next_address)
            if address.chunk == 0 and counts[address.unit] <= address.segment + 1 < len(estimated_lengths):
                # The file has grown since its group started. Read the new segments after the previous last segment.
                queue.append(ChunkAddress(address.unit, address.segment + 1, 0))
        return addresses, self.with_segment_counts(EpochCursor(group, started, (*queue, *likely_ended)), counts)

    def units_of(self, group: int) -> list[int]:
        return self._units[group * UNITS_PER_GROUP : (group + 1) * UNITS_PER_GROUP]

    def units_in_progress(self, cursor: EpochCursor) -> list[int]:
        current_group = self.units_of(cursor.group) if cursor.started else []
        return sorted({address.unit for address in cursor.open}.union(current_group))

    def with_segment_counts(self, cursor: EpochCursor, counts: dict[int, int]) -> EpochCursor:
        units = self.units_in_progress(cursor)
        return replace(cursor, segment_counts=tuple((unit, counts[unit]) for unit in units if counts[unit] != 1))

    def count_segments(self, units: list[int]) -> dict[int, int]:
        if self._source.files[0].remote:
            in_parallel(self._source.segments, units)  # Each call is a network round trip, and the source caches it.
        return {unit: len(self._source.segments(unit)) for unit in units}

    def shuffled_segments(self, group: int, counts: dict[int, int]) -> list[ChunkAddress]:
        """A group's segments, in an order that spreads each file evenly through the group."""
        units = self.units_of(group)
        sizes = [counts[unit] for unit in units]
        if self._last_shuffle[:2] != (group, sizes):
            rng = seeded_rng(*self._seed, group)
            keyed = []
            for unit, count in zip(units, sizes, strict=True):
                sort_keys = (rng.permutation(count) + rng.random_sample(count)) / count
                keyed += [(key, ChunkAddress(unit, segment, 0)) for segment, key in enumerate(sort_keys.tolist())]
            self._last_shuffle = (group, sizes, [address for _, address in sorted(keyed)])
        return self._last_shuffle[2]

    def _fits_in_memory(self, new: ChunkAddress, already_open: list[ChunkAddress]) -> bool:
        used_bytes, needed_bytes = sum(map(self._decompressor_bytes, already_open)), self._decompressor_bytes(new)
        return not used_bytes or not needed_bytes or used_bytes + needed_bytes <= MAX_DECOMPRESSOR_BYTES

    def _decompressor_bytes(self, address: ChunkAddress) -> int:
        if self._source.is_bundle(address.unit):  # Small files are read in one go, and do not stay open.
            return 0
        return sum(file.decompressor_bytes for file in self._source.units[address.unit])


def original_segment_count(source: Source, unit: int) -> int:
    """Estimate how many segments a unit had when the run first listed its files."""
    original, current = source.first_listing[source.unit_slots[unit][0]], source.units[unit]
    sequential = source.has_plugin_reader or format_for(original, source.options) in ("csv", "tsv", "arrow")
    if source.is_bundle(unit) or original.compression or sequential:
        return 1
    return len(source.segments(unit)) if current and current[0].size == original.size else estimated_chunks(original)
