"""Turn a source into an endless series of shuffle buffers.

A buffer holds the documents of a few cache shards. The documents are shuffled and packed into rows, and then the rows
are shuffled too. The tokens left over after the last full row start the first row of the next buffer.
"""

import time
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from llmtrain.data import format1
from llmtrain.data.corpus.held_out import HeldOut
from llmtrain.data.formats.chunks import estimated_chunks
from llmtrain.data.reading.order import ChunkOrder, EpochCursor, original_segment_count, seeded_rng
from llmtrain.data.rows import Row
from llmtrain.data.sources.source import Amendment, ChunkAddress, Source, prefix_errors
from llmtrain.data.stream.buffer_contents import (
    BufferContents,
    document_keys,
    extract_spans,
    remap_spans,
    unread_spans,
)
from llmtrain.data.stream.cache_shards import CacheShard
from llmtrain.data.stream.encoding import EncodedDocuments, concat_documents
from llmtrain.data.stream.packing import PackedRows, concat_rows, row_order, shuffle_documents
from llmtrain.data.stream.position import FIRST_BUFFER_SHARDS, BufferBoundary, SourcePosition
from llmtrain.data.stream.shard_loader import LoaderContext, ShardLoader
from llmtrain.errors import UserError

MAX_SHARDS = 64  # Maximum number of shards in all sources' shuffle buffers together. This bounds the memory.


@dataclass(frozen=True)
class BufferSpec:
    """The inputs from which a shuffle buffer is built."""

    start: BufferBoundary
    end: BufferBoundary  # In the same epoch as `start`.
    chunks: list[ChunkAddress]
    seed: tuple[object, ...]
    amendments: int  # The number of accepted changes to the source's files.
    # Set only if the buffer was resumed after its files changed, in which case `start` is not enough to rebuild it.
    contents: str | None = None
    rows_taken: int = 0  # Rows taken before the run was resumed.


@dataclass(frozen=True)
class ShuffleBuffer:
    spec: BufferSpec
    documents: EncodedDocuments  # Already shuffled.
    packed: PackedRows
    row_order: NDArray[np.int64]
    # The previous buffer's leftover tokens, completed by row 0 of `packed`. This row is always taken first, so a
    # resume never needs the previous buffer.
    carried_row: Row
    tokens_per_s: float  # How fast the buffer was built.

    @property
    def row_count(self) -> int:
        return len(self.row_order)

    def row(self, index: int) -> Row:
        packed_index = self.row_order.item(index)
        return self.packed.row(packed_index) if packed_index else self.carried_row

    @cached_property
    def contents(self) -> str:
        """The encoded `BufferContents`. It hashes every document, so it is computed only when a checkpoint needs it."""
        if self.spec.contents:
            return self.spec.contents
        keys = np.empty(len(self.documents.lengths), np.int64)
        keys[seeded_rng(*self.spec.seed).permutation(len(keys))] = document_keys(self.documents)  # Undo the shuffle.
        return BufferContents.of(self.spec.chunks, self.spec.end, keys).encode()


def shuffle_buffers(
    source: Source,
    context: LoaderContext,
    held_out: HeldOut,
    position: SourcePosition,
    *,
    seed: int,
    seq_len: int,
    source_count: int,
) -> Generator[ShuffleBuffer, None, None]:
    """The buffer that `position` is in, and all later ones."""
    partial_row = Row(np.zeros(0, np.int32), np.zeros(0, np.int32), None)
    max_shards = max(2 * FIRST_BUFFER_SHARDS, MAX_SHARDS // source_count)
    with closing(ShardLoader(source, context)) as loader:
        filler = _BufferFiller(loader, context, held_out, seed, seq_len, max_shards)
        start_time = time.perf_counter()
        with prefix_errors(source.key):
            spec, parts = filler.resume(position)
        epoch_has_tokens = position.rows_taken > 0 or spec.start.cursor != EpochCursor()
        while True:
            fill_tokens, rng = spec.start.fill_tokens, seeded_rng(*spec.seed)
            documents = shuffle_documents(parts, rng)
            del parts
            num_tokens = len(documents.tokens)
            epoch_has_tokens |= num_tokens > 0
            packed = PackedRows(documents, seq_len, fill_tokens)
            partial_row = concat_rows(partial_row, packed.row(0))
            if num_tokens >= fill_tokens:
                order = row_order(fill_tokens, packed.full_rows, rng)
                tokens_per_s = num_tokens / (time.perf_counter() - start_time)
                buffer = ShuffleBuffer(spec, documents, packed, order, partial_row, tokens_per_s)
                partial_row = packed.row(packed.full_rows + 1)
                if buffer.row_count:
                    yield buffer
            start = replace(spec.end, fill_tokens=(fill_tokens - num_tokens) % seq_len)
            if filler.order(start.epoch).finished(start.cursor):
                if not epoch_has_tokens:
                    raise no_training_tokens(source)
                start = replace(start, epoch=start.epoch + 1, cursor=EpochCursor(), epoch_fraction=0.0)
                epoch_has_tokens = False
            start_time = time.perf_counter()
            spec, parts = filler.fill(start)


def no_training_tokens(source: Source) -> UserError:
    min_tokens = source.config.min_tokens
    fix = f"No document reaches min_tokens={min_tokens}. Lower it." if min_tokens else "Add text, or set data.val."
    return UserError(f"{source.key}: nothing is left to train on. {fix}")


_Filled = tuple[BufferSpec, list[EncodedDocuments]]
_Amended = dict[int, list[Amendment]]  # By unit.


class _BufferFiller:
    """Loads the documents of each of a source's shuffle buffers."""

    def __init__(
        self, loader: ShardLoader, context: LoaderContext, held_out: HeldOut, seed: int, seq_len: int, max_shards: int
    ) -> None:
        self._loader, self._source, self._tokenizer = loader, loader.source, context.tokenizer
        self._held_out, self._seed, self._seq_len, self._max_shards = held_out, seed, seq_len, max_shards
        self._orders: dict[int, ChunkOrder] = {}

    def order(self, epoch: int) -> ChunkOrder:
        if epoch not in self._orders:
            self._orders = {epoch: ChunkOrder(self._source, self._seed, self._source.name, epoch)}
        return self._orders[epoch]

    def fill(self, start: BufferBoundary, rows_taken: int = 0) -> _Filled:
        shards_by_address, cursor = self._loader.load_next(self.order(start.epoch), start.cursor, start.shards)
        shards = shards_by_address.values()
        fraction_read = sum(shard.stored_bytes for shard in shards) / self._source.stored_bytes
        end = BufferBoundary(
            epoch=start.epoch,
            cursor=cursor,
            shards=min(2 * start.shards, self._max_shards),
            epoch_fraction=min(1.0, start.epoch_fraction + fraction_read),
            empty_rows=start.empty_rows + sum(shard.empty_rows for shard in shards),
            bad_rows=start.bad_rows + sum(shard.bad_rows for shard in shards),
        )
        return self._spec(start, end, list(shards_by_address), None, rows_taken), self._documents(shards)

    def resume(self, position: SourcePosition) -> _Filled:
        """Rebuild the buffer that `position` is in. If its files have changed, keep only its unread text."""
        start, source = position.buffer_start, self._source
        if start.cursor.segment_counts is None:
            start = replace(start, cursor=format1.recover_segment_counts(start.cursor, self.order(start.epoch), source))
        amended = source.amended_units(position.amendments)
        contents = BufferContents.decode(position.contents) if position.contents else None
        if contents and source.has_plugin_reader:  # If the reader was edited, any file may now give different text.
            amended = {address.unit: [] for address in contents.chunks} | amended
        if contents and (amended or contents.stored_spans is not None):
            return self._fill_with_unread_text(start, position.rows_taken, contents, amended)
        if amended and self._may_have_changed(start, amended):
            # The position has no document list, so there is no way to tell which text was read. Restart the buffer.
            cursor = _rewind_bundles(start.cursor, self._shifted_bundles(start.cursor, amended))
            return self.fill(replace(start, cursor=cursor, fill_tokens=0))
        return self.fill(start, position.rows_taken)

    def _fill_with_unread_text(
        self, start: BufferBoundary, rows_taken: int, old: BufferContents, amended: _Amended
    ) -> _Filled:
        shifted_bundles = self._shifted_bundles(start.cursor, amended)
        # A segment that ended in this buffer may be longer if its file has changed, so reopen it. If it has not grown,
        # `load` closes it again.
        still_open = {address[:2]: address for address in old.end.cursor.open}
        still_open |= {address[:2]: address.shifted(1) for address in old.chunks if address.unit in amended}
        shards, cursor = self._loader.load(old.chunks, replace(old.end.cursor, open=tuple(still_open.values())))
        documents = concat_documents(self._documents(shards.values()))
        keys, spans = document_keys(documents), old.spans
        end = replace(old.end, cursor=_rewind_bundles(cursor, shifted_bundles))
        if not np.array_equal(keys, old.keys):
            rng = seeded_rng(*self._seed_of(start))
            spans, fraction_read = unread_spans(spans, start.fill_tokens, self._seq_len, rows_taken, rng)
            spans, rows_taken = remap_spans(spans, old.keys, keys), 0
            start = replace(start, fill_tokens=0, epoch_fraction=start.epoch_fraction_at(end, fraction_read))
        elif old.stored_spans is None and not shifted_bundles and self._chunks_from(start)[0] == old.chunks:
            return self.fill(start, rows_taken)  # The amendments did not affect this buffer.
        contents = BufferContents.of(old.chunks, end, keys, spans).encode()
        return self._spec(start, end, old.chunks, contents, rows_taken), [extract_spans(documents, spans)]

    def _shifted_bundles(self, cursor: EpochCursor, amended: _Amended) -> set[int]:
        """Partly read bundles in which an amendment may have moved unread files into chunks that were already read."""
        return {
            unit
            for unit, _, chunk in cursor.open
            if chunk and self._source.is_bundle(unit) and any(map(_moves_text, amended.get(unit, ())))
        }

    def _may_have_changed(self, start: BufferBoundary, amended: _Amended) -> bool:
        """Whether the amendments could have changed the buffer that begins at `start`."""
        source, order = self._source, self.order(start.epoch)
        chunks, end_cursor = self._chunks_from(start)
        for unit, _, chunk in chunks:
            for amendment in amended.get(unit, ()):
                size_now = sum(file.size for file in source.units[unit])
                resized = amendment.old.size != size_now and not source.is_bundle(unit)
                # A repair that changes a file's size can change any of its chunks. The exception is a file that is read
                # sequentially, whose chunks before the damaged part stay the same.
                before_damage = len(source.segments(unit)) == 1 and chunk < estimated_chunks(amendment.old)
                if _moves_text(amendment) or (resized and not before_damage):
                    return True
        new_groups = range(start.cursor.group + bool(start.cursor.started), end_cursor.group + bool(end_cursor.started))
        new_units = [unit for group in new_groups for unit in order.units_of(group) if unit in amended]
        counts_changed = any(original_segment_count(source, unit) != len(source.segments(unit)) for unit in new_units)
        return counts_changed or bool(self._shifted_bundles(start.cursor, amended))

    def _chunks_from(self, start: BufferBoundary) -> tuple[list[ChunkAddress], EpochCursor]:
        return self.order(start.epoch).next_chunks(start.cursor, start.shards)

    def _documents(self, shards: Iterable[CacheShard]) -> list[EncodedDocuments]:
        min_tokens = self._source.config.min_tokens
        return [shard.documents(self._tokenizer, self._held_out).at_least(min_tokens) for shard in shards]

    def _spec(
        self,
        start: BufferBoundary,
        end: BufferBoundary,
        chunks: list[ChunkAddress],
        contents: str | None,
        rows_taken: int,
    ) -> BufferSpec:
        return BufferSpec(start, end, chunks, self._seed_of(start), len(self._source.amendments), contents, rows_taken)

    def _seed_of(self, start: BufferBoundary) -> tuple[object, ...]:
        cursor = start.cursor
        numbers = (number for address in cursor.open for number in address)
        return self._seed, self._source.name, start.epoch, cursor.group, cursor.started, *numbers


def _moves_text(amendment: Amendment) -> bool:
    """Whether the amendment may have moved text that the run has already read.

    A repair never does, because the run read only up to the damaged part, and the text before it stays in place.
    """
    return amendment.action != "repaired"


def _rewind_bundles(cursor: EpochCursor, bundles: set[int]) -> EpochCursor:
    other_segments = (address for address in cursor.open if address.unit not in bundles)
    return replace(cursor, open=(*other_segments, *(ChunkAddress(unit, 0, 0) for unit in sorted(bundles))))
