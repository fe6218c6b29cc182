"""The order of a source's chunks in one epoch: a function of the seed, found without reading ahead."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from llmtrain.data.remote import in_parallel
from llmtrain.data.source import Address, Source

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

    def without(self, last_chunks: Iterable[Address]) -> "Place":
        """Only reading a compressed file tells where it ends, so a plan is corrected afterwards."""
        finished = {address[:2] for address in last_chunks}
        return replace(self, open=tuple(address for address in self.open if address[:2] not in finished))


class Order:
    def __init__(self, source: Source, *seed: object) -> None:
        self._source, self._seed = source, seed
        self._units: list[int] = seeded(*seed).permutation(len(source.units)).tolist()
        self._group: tuple[int, list[Address]] = (-1, [])

    def finished(self, place: Place) -> bool:
        return not place.open and place.group * GROUP_UNITS >= len(self._units)

    def plan(self, place: Place, count: int) -> tuple[list[Address], Place]:
        """Up to `count` next chunks, some of which may lie past their segment's end, and the place after them."""
        group, started = place.group, place.started
        lanes, planned = deque(place.open), list[Address]()
        likely_finished: list[Address] = []
        while len(planned) < count:
            while len(lanes) < LANES and group * GROUP_UNITS < len(self._units):
                segments = self._segments_of(group)
                if not self._has_room(segments[started], [*lanes, *likely_finished]):
                    break
                lanes.append(segments[started])
                group, started = (group, started + 1) if started + 1 < len(segments) else (group + 1, 0)
            if not lanes:
                break
            planned.append(address := lanes.popleft())
            following = address.shifted(1)
            if following.chunk == self._source.segments(address.unit)[address.segment]:
                likely_finished.append(following)
            else:
                lanes.append(following)
        return planned, Place(group, started, (*lanes, *likely_finished))

    def _has_room(self, new: Address, started: list[Address]) -> bool:
        held, wanted = sum(map(self._window, started)), self._window(new)
        return not held or not wanted or held + wanted <= DECODER_BYTES

    def _window(self, address: Address) -> int:
        files = self._source.units[address.unit]
        return files[0].window if len(files) == 1 else 0  # Small files are read to their end at once.

    def _segments_of(self, group: int) -> list[Address]:
        """Shuffled so that each file is spread evenly through its group."""
        if self._group[0] != group:
            units = self._units[group * GROUP_UNITS : (group + 1) * GROUP_UNITS]
            if self._source.files[0].remote:
                in_parallel(self._source.segments, units)  # Each is a round trip, and the source remembers them.
            random = seeded(*self._seed, group)
            timed = []
            for unit in units:
                count = len(self._source.segments(unit))
                times = (random.permutation(count) + random.random_sample(count)) / count
                timed += [(time, Address(unit, segment, 0)) for segment, time in enumerate(times.tolist())]
            self._group = (group, [address for _, address in sorted(timed)])
        return self._group[1]
