"""Get pieces: from the cache, from another rank by way of the cache, or by tokenising them here.

The cache keeps a piece under the hash of its text, and that hash under the chunk's address and the file's times. So a
file that was touched in any way is read again, but only the text that changed is tokenised again. With a
user's reader, every file is read again at each start.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import astuple, dataclass, field, replace

import msgspec
import xxhash

from llmtrain.data.cache import Cache, key_of
from llmtrain.data.files.failures import BadFileError
from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import chunks
from llmtrain.data.formats.chunks import BadRow, Chunk
from llmtrain.data.sources.source import Address, Source, blaming
from llmtrain.data.stream.cache_shards import PIECE_FORMAT, Piece, start_piece
from llmtrain.data.stream.documents import ForeignIdError, encode
from llmtrain.data.stream.order import Order, Place
from llmtrain.data.stream.reading import ChunkReader, StoppedError
from llmtrain.storage.redaction import url_identity
from llmtrain.tokenizer import Tokenizer, fingerprint

CHUNKS_AHEAD = 2  # So that the tokenising threads have work while one piece is written and the next chunk is read.
POLL_S = 0.01
MIN_PATIENCE_S = 0.02


@dataclass(frozen=True)
class LoaderContext:
    """What all of a process's loaders share."""

    tokenizer: Tokenizer
    cache: Cache
    threads: Executor
    rank: int = 0
    ranks: int = 1
    stop: threading.Event = field(default_factory=threading.Event)


class Loader:
    def __init__(self, source: Source, context: LoaderContext) -> None:
        self.source, self._context = source, context
        self._reader = ChunkReader(source, context.stop)
        self._settings = key_of(
            PIECE_FORMAT, chunks.CHUNK_BYTES, astuple(source.options), fingerprint(context.tokenizer)
        )
        self._epoch: dict[Address, Piece] = {}  # A source that one load covers may repeat very often.
        self._piece_s = 1.0  # How long a piece takes to build; a guess until this rank has built one.

    def load(self, order: Order, place: Place, count: int) -> tuple[dict[Address, Piece], Place]:
        """The next `count` pieces, and the place after them."""
        with blaming(self.source.key):
            plan, after = order.plan(place, count)
        pieces, after = self.load_planned(plan, after)
        if place == Place() and order.finished(after):
            self._epoch = pieces
        return pieces, after

    def load_planned(self, plan: list[Address], after: Place) -> tuple[dict[Address, Piece], Place]:
        with blaming(self.source.key):
            found = self._gather({address: self._key(address) for address in plan})
        after = after.without(address for address, piece in found.items() if piece.last)
        self._reader.close(but=after.open)
        return {address: found[address] for address in plan}, after

    def epoch(self, count: int) -> Iterator[Piece]:
        """Every piece once, loaded `count` at a time."""
        order, place = Order(self.source, "epoch"), Place()
        while not order.finished(place):
            pieces, place = self.load(order, place, count)
            yield from pieces.values()

    def close(self) -> None:
        self._reader.close()

    def _gather(self, keys: dict[Address, str | None]) -> dict[Address, Piece]:
        context = self._context
        found = {address: self._epoch[address] for address in keys.keys() & self._epoch.keys()}

        def missing(addresses: Iterable[Address]) -> Iterator[Address]:
            for address in addresses:
                if address not in found:
                    previous = found.get(address.shifted(-1))
                    piece = Piece() if previous and previous.last else self._cached(keys[address])
                    if piece is None:
                        yield address
                    else:
                        found[address] = piece

        def build(addresses: Iterable[Address]) -> None:
            found.update(self._build(missing(addresses), keys, keys.keys() - found.keys()))

        stride = max(1, context.ranks // max(1, len(keys)))  # With more ranks than pieces, use every node's cores.
        owners = {address: index * stride % context.ranks for index, address in enumerate(keys)}
        build([address for address in missing(keys) if owners[address] == context.rank or keys[address] is None])
        deadline = time.monotonic() + max(self._piece_s, MIN_PATIENCE_S)
        while context.cache.working and next(missing(keys), None) and time.monotonic() < deadline:
            if context.stop.wait(POLL_S):
                raise StoppedError
        # Backwards, to meet a slow rank halfway and not to repeat what it is doing.
        build(reversed(keys))
        return found

    def _build(
        self, addresses: Iterator[Address], keys: dict[Address, str | None], wanted: set[Address]
    ) -> dict[Address, Piece]:
        context = self._context
        built: dict[Address, Piece] = {}
        started: list[tuple[Address, str | None, Callable[[], Piece]]] = []
        began = time.monotonic()

        def finish_one() -> None:
            address, text_key, finish = started.pop(0)
            try:
                built[address] = finish()
            except ForeignIdError as error:
                raise self._blame(address, error) from error
            if text_key:
                context.cache.put(text_key, msgspec.msgpack.encode(built[address]))

        for address in addresses:
            chunk, text_key = self._reader.read(address, wanted), None
            if (key := keys[address]) and context.cache.limit:
                chunk = replace(chunk, records=list(chunk.records))
                text_key = self._text_key(chunk)
                context.cache.put(key, text_key.encode())
                if piece := self._piece(text_key):
                    built[address] = piece
                    continue
            started.append((address, text_key, start_piece(chunk, self.source, context.tokenizer, context.threads)))
            if len(started) > CHUNKS_AHEAD:
                finish_one()
        while started:
            finish_one()
        if built:
            self._piece_s = (time.monotonic() - began) / len(built)
        return built

    def _blame(self, address: Address, error: ForeignIdError) -> BadFileError:
        """A bundle's files are encoded together, so look for the one with the foreign id."""
        source, tokenizer = self.source, self._context.tokenizer

        def is_guilty(file: DataFile) -> bool:
            try:
                for chunk in source.read_file(file):
                    encode([each for each in source.usable(chunk).documents if not isinstance(each, str)], tokenizer)
            except ForeignIdError:
                return True
            return False

        *others, last = source.units[address.unit]
        file = next(filter(is_guilty, others), last)
        return source.bad_file(file, f"{file}: {error}")

    def _cached(self, key: str | None) -> Piece | None:
        if self._context.stop.is_set():
            raise StoppedError
        if key is None or (text_key := self._context.cache.get(key)) is None:
            return None
        return self._piece(str(text_key, "ascii"))

    def _piece(self, text_key: str) -> Piece | None:
        if (content := self._context.cache.get(text_key)) is None:
            return None
        piece = msgspec.msgpack.decode(content, type=Piece)
        # Built again, the piece names its bad row.
        return None if piece.bad_rows and not self.source.skip_bad_rows else piece

    def _key(self, address: Address) -> str | None:
        """None where reading the file is as quick as reading the cache."""
        files, bundled = self.source.units[address.unit], self.source.is_bundle(address.unit)
        if not files or (self.source.holds_tokens(files[0]) and not files[0].remote):
            return None
        identities = [_identity(file) for file in files]
        return key_of(self._settings, identities, bundled, address.segment, address.chunk, *self.source.start_key)

    def _text_key(self, chunk: Chunk) -> str:
        records = [False if isinstance(record, BadRow) else record for record in chunk.records]
        encoded = msgspec.msgpack.encode(records, enc_hook=lambda ids: (ids.dtype.str, ids.tobytes()))
        return key_of(self._settings, xxhash.xxh3_128_hexdigest(encoded), replace(chunk, records=()))


def _identity(file: DataFile) -> tuple[object, ...]:
    # A remote file's sample is small or missing, so its address counts too.
    address = url_identity(file.location) if file.remote else ""
    index = file.index and _identity(file.index)
    return file.name, file.size, file.stamp, file.ctime, file.sample, address, file.format, file.dtype, index
