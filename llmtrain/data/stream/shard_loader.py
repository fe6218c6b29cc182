"""Load cache shards (tokenised chunks). The ranks split the tokenising, and share the results via the token cache.

A cache lookup has two steps. The chunk's address and its file's timestamps map to the hash of its text, and that hash
maps to the shard. So a file with new timestamps is read again, but only text that really changed is tokenised again.
With a reader plug-in, every file is read again at each start.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import astuple, dataclass, field, replace

import msgspec
import xxhash

from llmtrain.data.files.failures import BadFileError
from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import chunks
from llmtrain.data.formats.chunks import BadRow, Chunk
from llmtrain.data.reading.chunk_reader import ChunkReader, StoppedError
from llmtrain.data.reading.order import ChunkOrder, EpochCursor
from llmtrain.data.sources.source import ChunkAddress, Source, prefix_errors
from llmtrain.data.stream.cache_shards import SHARD_FORMAT, CacheShard, start_shard
from llmtrain.data.stream.encoding import UnknownTokenIdError, encode
from llmtrain.data.token_cache import TokenCache, key_of
from llmtrain.storage.redaction import url_identity
from llmtrain.tokenizer import Tokenizer, fingerprint

CHUNKS_AHEAD = 2  # Keeps the tokenizer threads busy while one shard is written and the next chunk is read.
POLL_S = 0.01
MIN_WAIT_S = 0.02  # The minimum wait for other ranks' shards, before this rank builds them itself.


@dataclass(frozen=True)
class LoaderContext:
    """State shared by the loaders of all sources in one process."""

    tokenizer: Tokenizer
    cache: TokenCache
    threads: Executor
    rank: int = 0
    ranks: int = 1
    stop: threading.Event = field(default_factory=threading.Event)


class ShardLoader:
    def __init__(self, source: Source, context: LoaderContext) -> None:
        self.source, self._context = source, context
        self._reader = ChunkReader(source, context.stop)
        self._settings_key = key_of(
            SHARD_FORMAT, chunks.CHUNK_BYTES, astuple(source.options), fingerprint(context.tokenizer)
        )
        # A source that fits in one load stays in memory, since it may be repeated for very many epochs.
        self._whole_epoch: dict[ChunkAddress, CacheShard] = {}
        self._seconds_per_shard = 1.0  # A guess, until this rank has built a shard.

    def load_next(
        self, order: ChunkOrder, cursor: EpochCursor, count: int
    ) -> tuple[dict[ChunkAddress, CacheShard], EpochCursor]:
        """The next `count` shards in `order`, and the cursor after them."""
        with prefix_errors(self.source.key):
            addresses, next_cursor = order.next_chunks(cursor, count)
        shards, next_cursor = self.load(addresses, next_cursor)
        if cursor == EpochCursor() and order.finished(next_cursor):
            self._whole_epoch = shards
        return shards, next_cursor

    def load(
        self, addresses: list[ChunkAddress], next_cursor: EpochCursor
    ) -> tuple[dict[ChunkAddress, CacheShard], EpochCursor]:
        """Load the shards at `addresses`. Also return `next_cursor`, with the segments that have now ended removed."""
        with prefix_errors(self.source.key):
            shards = self._gather({address: self._address_key(address) for address in addresses})
        next_cursor = next_cursor.with_segments_closed(address for address, shard in shards.items() if shard.last)
        self._reader.close(keep_open=next_cursor.open)
        return {address: shards[address] for address in addresses}, next_cursor

    def epoch(self, count: int) -> Iterator[CacheShard]:
        """Yield every shard of the source once, loading `count` at a time."""
        order, cursor = ChunkOrder(self.source, "epoch"), EpochCursor()
        while not order.finished(cursor):
            shards, cursor = self.load_next(order, cursor, count)
            yield from shards.values()

    def close(self) -> None:
        self._reader.close()

    def _gather(self, keys: dict[ChunkAddress, str | None]) -> dict[ChunkAddress, CacheShard]:
        """Build this rank's share of the missing shards, wait briefly for other ranks, then build the rest."""
        context = self._context
        shards = {address: self._whole_epoch[address] for address in keys.keys() & self._whole_epoch.keys()}

        def missing_after_lookup(addresses: Iterable[ChunkAddress]) -> Iterator[ChunkAddress]:
            """Add cached shards to `shards`, and yield the cache misses. Addresses past a segment's end are empty."""
            for address in addresses:
                if address not in shards:
                    previous = shards.get(address.shifted(-1))
                    shard = CacheShard() if previous and previous.last else self._get_by_address(keys[address])
                    if shard is None:
                        yield address
                    else:
                        shards[address] = shard

        def build(addresses: Iterable[ChunkAddress]) -> None:
            shards.update(self._build(missing_after_lookup(addresses), keys, keys.keys() - shards.keys()))

        # If there are more ranks than shards, spread the work over all nodes.
        stride = max(1, context.ranks // max(1, len(keys)))
        owner_ranks = {address: index * stride % context.ranks for index, address in enumerate(keys)}
        to_build = missing_after_lookup(keys)
        build([address for address in to_build if owner_ranks[address] == context.rank or keys[address] is None])
        deadline = time.monotonic() + max(self._seconds_per_shard, MIN_WAIT_S)
        while context.cache.writable and next(missing_after_lookup(keys), None) and time.monotonic() < deadline:
            if context.stop.wait(POLL_S):
                raise StoppedError
        # Work backwards, so as not to duplicate the shard that a slow rank is working on.
        build(reversed(keys))
        return shards

    def _build(
        self, addresses: Iterator[ChunkAddress], keys: dict[ChunkAddress, str | None], wanted: set[ChunkAddress]
    ) -> dict[ChunkAddress, CacheShard]:
        context = self._context
        shards: dict[ChunkAddress, CacheShard] = {}
        pending: list[tuple[ChunkAddress, str | None, Callable[[], CacheShard]]] = []
        start_time = time.monotonic()

        def finish_oldest() -> None:
            address, text_key, finish = pending.pop(0)
            try:
                shards[address] = finish()
            except UnknownTokenIdError as error:
                raise self._bad_file_error(address, error) from error
            if text_key:
                context.cache.put(text_key, msgspec.msgpack.encode(shards[address]))

        for address in addresses:
            chunk, text_key = self._reader.read(address, wanted), None
            if (key := keys[address]) and context.cache.limit:
                chunk = replace(chunk, records=list(chunk.records))
                text_key = self._text_key(chunk)
                context.cache.put(key, text_key.encode())
                if shard := self._get_shard(text_key):
                    shards[address] = shard
                    continue
            pending.append((address, text_key, start_shard(chunk, self.source, context.tokenizer, context.threads)))
            if len(pending) > CHUNKS_AHEAD:
                finish_oldest()
        while pending:
            finish_oldest()
        if shards:
            self._seconds_per_shard = (time.monotonic() - start_time) / len(shards)
        return shards

    def _bad_file_error(self, address: ChunkAddress, error: UnknownTokenIdError) -> BadFileError:
        """Build the error for the file with the unknown token id.

        A bundle's files are encoded together, so they have to be encoded again one by one to find that file.
        """
        source, tokenizer = self.source, self._context.tokenizer

        def has_unknown_id(file: DataFile) -> bool:
            try:
                for chunk in source.read_file(file):
                    encode(
                        [document for document in source.usable(chunk).documents if not isinstance(document, str)],
                        tokenizer,
                    )
            except UnknownTokenIdError:
                return True
            return False

        *other_files, last_file = source.units[address.unit]
        file = next(filter(has_unknown_id, other_files), last_file)
        return source.bad_file(file, f"{file}: {error}")

    def _get_by_address(self, key: str | None) -> CacheShard | None:
        if self._context.stop.is_set():
            raise StoppedError
        if key is None or (text_key := self._context.cache.get(key)) is None:
            return None
        return self._get_shard(str(text_key, "ascii"))

    def _get_shard(self, text_key: str) -> CacheShard | None:
        if (content := self._context.cache.get(text_key)) is None:
            return None
        shard = msgspec.msgpack.decode(content, type=CacheShard)
        # Treat a shard with bad rows as a cache miss, so that rebuilding it raises an error that names the row.
        return None if shard.bad_rows and not self.source.skip_bad_rows else shard

    def _address_key(self, address: ChunkAddress) -> str | None:
        """The cache key of a chunk's address. None for a local token file, which is as fast to read as the cache."""
        files, bundled = self.source.units[address.unit], self.source.is_bundle(address.unit)
        if not files or (self.source.holds_tokens(files[0]) and not files[0].remote):
            return None
        identities = [_identity(file) for file in files]
        return key_of(self._settings_key, identities, bundled, address.segment, address.chunk, *self.source.start_key)

    def _text_key(self, chunk: Chunk) -> str:
        """The cache key of a chunk's shard, which depends on the chunk's text and not on its file."""
        records = [False if isinstance(record, BadRow) else record for record in chunk.records]
        encoded = msgspec.msgpack.encode(records, enc_hook=lambda ids: (ids.dtype.str, ids.tobytes()))
        return key_of(self._settings_key, xxhash.xxh3_128_hexdigest(encoded), replace(chunk, records=()))


def _identity(file: DataFile) -> tuple[object, ...]:
    # A remote file's fingerprint is missing or hashes only a few bytes, so the key also includes its URL.
    url = url_identity(file.location) if file.remote else ""
    index = file.index and _identity(file.index)
    return file.name, file.size, file.stamp, file.ctime, file.fingerprint, url, file.format, file.dtype, index
