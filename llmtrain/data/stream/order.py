"""The order of a source's chunks in one epoch: a function of the seed, found without reading ahead."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from llmtrain.data.sources.source import Address, Source
from llmtrain.storage.remote_files import in_parallel

GROUP_UNITS = 16  # Units whose segments are shuffled together.
LANES = 16  # Segments that are read in turns.
DECODER_BYTES = 256 << 20  # Fewer are, where their decompressors would hold more than this.


def seeded(*labels: object) -> np.random.RandomState:
    # Unlike Generator, RandomState promises the same numbers in every later NumPy.
    return np.random.RandomState(np.frombuffer(xxhash.xxh3_128_digest(ascii(labels).encode()), "<u4"))


@dataclass(frozen=True)
class Place:
    group: int = 0
    started: int = 0  # Segments of that group.
    open: tuple[Address, ...] = ()  # The next chunk of each segment that is started and not known to be finished.
    # How many segments each unit in progress had when its group began, if not 1: an amendment can change the number.
    # None in a position of format 1.
    counts: tuple[tuple[int, int], ...] | None = ()

    def without(self, last_chunks: Iterable[Address]) -> "Place":
        """Only reading a compressed file tells where it ends, so a plan is corrected afterwards."""
        finished = {address[:2] for address in last_chunks}
        return replace(self, open=tuple(address for address in self.open if address[:2] not in finished))


class Order:
    def __init__(self, source: Source, *seed: object) -> None:
        self._source, self._seed = source, seed
        self._units: list[int] = seeded(*seed).permutation(len(source.units)).tolist()
        self._shuffled: tuple[int, list[int], list[Address]] = (-1, [], [])  # The last group, with its counts.

    def finished(self, place: Place) -> bool:
        return not place.open and place.group * GROUP_UNITS >= len(self._units)

    def plan(self, place: Place, count: int) -> tuple[list[Address], Place]:
        """Up to `count` next chunks, some of which may lie past their segment's end, and the place after them."""
        group, started = place.group, place.started
        saved = dict(place.counts or ())
        counts = {unit: saved.get(unit, 1) for unit in self.units_in_progress(place)}
        lanes, planned = deque(place.open), list[Address]()
        likely_finished: list[Address] = []
        while len(planned) < count:
            while len(lanes) < LANES and group * GROUP_UNITS < len(self._units):
                if not started:
                    counts |= self.count_segments(self.units_of(group))
                segments = self.shuffled(group, counts)
                if not self._has_room(segments[started], [*lanes, *likely_finished]):
                    break
                lanes.append(segments[started])
                group, started = (group, started + 1) if started + 1 < len(segments) else (group + 1, 0)
            if not lanes:
                break
            planned.append(address := lanes.popleft())
            following, likely = address.shifted(1), self._source.segments(address.unit)
            if address.segment >= len(likely) or following.chunk == likely[address.segment]:
                likely_finished.append(following)
            else:
                lanes.append(following)
            if address.chunk == 0 and counts[address.unit] <= address.segment + 1 < len(likely):
                # The file has grown since its group began, so its new segments follow its last.
                lanes.append(Address(address.unit, address.segment + 1, 0))
        return planned, self.with_counts(Place(group, started, (*lanes, *likely_finished)), counts)

    def units_of(self, group: int) -> list[int]:
        return self._units[group * GROUP_UNITS : (group + 1) * GROUP_UNITS]

    def units_in_progress(self, place: Place) -> list[int]:
        return sorted({address.unit for address in place.open}.union(self.units_of(place.group) * bool(place.started)))

    def with_counts(self, place: Place, counts: dict[int, int]) -> Place:
        units = self.units_in_progress(place)
        return replace(place, counts=tuple((unit, counts[unit]) for unit in units if counts[unit] != 1))

    def count_segments(self, units: list[int]) -> dict[int, int]:
        if self._source.files[0].remote:
            in_parallel(self._source.segments, units)  # Each is a round trip, and the source remembers them.
        return {unit: len(self._source.segments(unit)) for unit in units}

    def shuffled(self, group: int, counts: dict[int, int]) -> list[Address]:
        """A group's segments, in an order that spreads each file evenly through the group."""
        units = self.units_of(group)
        sizes = [counts[unit] for unit in units]
        if self._shuffled[:2] != (group, sizes):
            random = seeded(*self._seed, group)
            timed = []
            for unit, count in zip(units, sizes, strict=True):
                times = (random.permutation(count) + random.random_sample(count)) / count
                timed += [(time, Address(unit, segment, 0)) for segment, time in enumerate(times.tolist())]
            self._shuffled = (group, sizes, [address for _, address in sorted(timed)])
        return self._shuffled[2]

    def _has_room(self, new: Address, started: list[Address]) -> bool:
        held, wanted = sum(map(self._window, started)), self._window(new)
        return not held or not wanted or held + wanted <= DECODER_BYTES

    def _window(self, address: Address) -> int:
        if self._source.is_bundle(address.unit):  # Small files are read to their end at once.
            return 0
        return sum(file.window for file in self._source.units[address.unit])
