"""Random access to chunks by address, on top of segments that can only be read sequentially."""

import resource
import threading
from collections.abc import Collection, Generator, Iterable
from contextlib import closing, suppress
from typing import NamedTuple

from llmtrain.data.formats.chunks import Chunk
from llmtrain.data.reading.order import ChunkOrder, EpochCursor
from llmtrain.data.sources.source import ChunkAddress, Source

PAST_THE_END = Chunk((), 0, last=True)


class ChunkLocation(NamedTuple):
    """Identifies a chunk by file name. Unlike a `ChunkAddress`, it does not depend on the source's other files."""

    file: str
    segment: int
    chunk: int


class StoppedError(Exception):
    """Raised in a background thread to end its work when the stream is closed."""


class ChunkReader:
    def __init__(self, source: Source, stop: threading.Event | None = None) -> None:
        _raise_open_file_limit()
        self._source = source
        self._stop = stop or threading.Event()
        # By (unit, segment): the generator of its chunks, and the index of its next chunk.
        self._open: dict[tuple[int, int], tuple[Generator[Chunk, None, None], int]] = {}
        self._read_early: dict[ChunkAddress, Chunk] = {}

    def read(self, address: ChunkAddress, wanted_later: Collection[ChunkAddress] = ()) -> Chunk:
        """Read the chunk at `address`.

        Reaching it may require reading earlier chunks of its segment. Those that are in `wanted_later` are kept in
        memory, since going back for them would mean rereading the file.
        """
        if address in self._read_early:
            return self._read_early.pop(address)
        segment = address[:2]
        if segment not in self._open or self._open[segment][1] > address.chunk:
            self._open[segment] = (self._source.read(*segment), 0)
        chunks, next_index = self._open[segment]
        for index in range(next_index, address.chunk + 1):
            if self._stop.is_set():
                raise StoppedError
            chunk = next(chunks, PAST_THE_END)
            if chunk.last:
                chunks.close()
            if index < address.chunk and (skipped := ChunkAddress(*segment, index)) in wanted_later:
                self._read_early[skipped] = chunk
        self._open[segment] = (chunks, address.chunk + 1)
        return chunk

    def close(self, keep_open: Iterable[ChunkAddress] = ()) -> None:
        self._read_early.clear()
        for segment in self._open.keys() - {address[:2] for address in keep_open}:
            self._open.pop(segment)[0].close()


def _raise_open_file_limit() -> None:
    """Raise the open file limit to its maximum. Each source keeps up to 16 files open, and the usual limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):  # macOS reports an unlimited hard limit, but refuses it as the soft limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def read_in_order(source: Source, order: ChunkOrder) -> Generator[tuple[ChunkAddress, Chunk, bool], None, None]:
    """Yield (address, chunk, is_final) for every chunk of the source, in the given order."""
    cursor = EpochCursor()
    with closing(ChunkReader(source)) as reader:
        while not order.finished(cursor):
            (address,), cursor = order.next_chunks(cursor, 1)
            chunk = reader.read(address)
            cursor = cursor.with_segments_closed([address] if chunk.last else [])
            reader.close(keep_open=cursor.open)
            yield address, chunk, order.finished(cursor)
