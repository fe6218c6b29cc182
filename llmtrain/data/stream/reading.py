"""Read chunks by address, though many segments can only be read forwards."""

import resource
import threading
from collections.abc import Collection, Generator, Iterable
from contextlib import closing, suppress
from typing import NamedTuple

from llmtrain.data.formats.chunks import Chunk
from llmtrain.data.sources.source import Address, Source
from llmtrain.data.stream.order import Order, Place

PAST_THE_END = Chunk((), 0, last=True)


class Location(NamedTuple):
    """A chunk of one file. Unlike an `Address`, it does not depend on the source's other files."""

    file: str
    segment: int
    chunk: int


class StoppedError(Exception):
    """Ends background work that is no longer wanted."""


class ChunkReader:
    def __init__(self, source: Source, stop: threading.Event | None = None) -> None:
        _allow_more_open_files()
        self._source = source
        self._stop = stop or threading.Event()
        self._open: dict[tuple[int, int], tuple[Generator[Chunk, None, None], int]] = {}
        self._passed: dict[Address, Chunk] = {}

    def read(self, address: Address, wanted_later: Collection[Address] = ()) -> Chunk:
        """Chunks in `wanted_later` are kept if passed on the way, since going back means starting the file again."""
        if address in self._passed:
            return self._passed.pop(address)
        segment = address[:2]
        if segment not in self._open or self._open[segment][1] > address.chunk:
            self._open[segment] = (self._source.read(*segment), 0)
        chunks, first = self._open[segment]
        for index in range(first, address.chunk + 1):
            if self._stop.is_set():
                raise StoppedError
            chunk = next(chunks, PAST_THE_END)
            if chunk.last:
                chunks.close()
            if index < address.chunk and (passed := Address(*segment, index)) in wanted_later:
                self._passed[passed] = chunk
        self._open[segment] = (chunks, address.chunk + 1)
        return chunk

    def close(self, but: Iterable[Address] = ()) -> None:
        self._passed.clear()
        for segment in self._open.keys() - {address[:2] for address in but}:
            self._open.pop(segment)[0].close()


def _allow_more_open_files() -> None:
    """Each source keeps a file open for each lane, and the usual soft limit is only 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):  # macOS refuses its own unlimited hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def addressed_chunks(source: Source, order: Order) -> Generator[tuple[Address, Chunk, bool], None, None]:
    """The whole source in this order, and whether each chunk is the very last."""
    place = Place()
    with closing(ChunkReader(source)) as reader:
        while not order.finished(place):
            (address,), place = order.plan(place, 1)
            chunk = reader.read(address)
            place = place.without([address] if chunk.last else [])
            reader.close(but=place.open)
            yield address, chunk, order.finished(place)
