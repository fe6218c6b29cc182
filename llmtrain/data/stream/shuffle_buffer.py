"""A source as an endless series of shuffle buffers: a few pieces each, whose documents, and then rows, are shuffled."""

import time
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from llmtrain.data.formats.blocks import likely_chunks
from llmtrain.data.rows import Row
from llmtrain.data.sources.source import Address, Amendment, Source, blaming
from llmtrain.data.stream.cache_shards import Piece
from llmtrain.data.stream.documents import Documents, joined
from llmtrain.data.stream.loader import Loader, LoaderContext
from llmtrain.data.stream.order import Order, Place, seeded
from llmtrain.data.stream.packing import Packed, followed_by, shuffled
from llmtrain.data.stream.position import FIRST_PIECES, Cursor, Mark, first_count, recover_counts
from llmtrain.data.stream.unread import Contents, cut_out, keys_of, moved, row_order, shuffled_order, unread
from llmtrain.data.validation.holdout import HeldOut
from llmtrain.errors import UserError

MAX_PIECES = 64  # Over all sources, which bounds the memory.


@dataclass(frozen=True)
class Origin:
    """What a buffer is made of."""

    mark: Mark
    end: Mark  # Within the same epoch.
    plan: list[Address]
    seed: tuple[object, ...]
    amendments: int
    contents: str | None = None  # Only if it was resumed across an amendment, so that its mark cannot build it again.
    taken: int = 0  # Rows, before a resume.


@dataclass(frozen=True)
class ShuffleBuffer:
    origin: Origin
    documents: Documents  # Shuffled.
    packed: Packed
    order: NDArray[np.int64]
    completed: Row  # Stands for row 0 of `packed`, and comes first, so that a resumed buffer never needs it.
    tokens_per_s: float  # At which it was made.

    def row(self, index: int) -> Row:
        number = self.order.item(index)
        return self.packed.row(number) if number else self.completed

    @cached_property
    def contents(self) -> str:
        """This hashes every document, so it waits until a checkpoint needs it."""
        if self.origin.contents:
            return self.origin.contents
        keys = np.empty(len(self.documents.lengths), np.int64)
        keys[shuffled_order(len(keys), seeded(*self.origin.seed))] = keys_of(self.documents)
        return Contents.of(self.origin.plan, self.origin.end, keys).encode()


def shuffle_buffers(
    source: Source, context: LoaderContext, held_out: HeldOut, start: Cursor, *, seed: int, seq_len: int, sources: int
) -> Generator[ShuffleBuffer, None, None]:
    short = Row(np.zeros(0, np.int32), np.zeros(0, np.int32), None)
    with closing(Loader(source, context)) as loader:
        filler = _Filler(loader, context, held_out, seed, seq_len, max(2 * FIRST_PIECES, MAX_PIECES // sources))
        began = time.perf_counter()
        with blaming(source.key):
            origin, parts = filler.resume(start)
        has_tokens = start.row > 0 or origin.mark.place != Place()
        while True:
            mark, random = origin.mark, seeded(*origin.seed)
            documents = shuffled(parts, random)
            del parts
            count = len(documents.tokens)
            has_tokens |= count > 0
            packed = Packed(documents, seq_len, mark.lead)
            short = followed_by(short, packed.row(0))
            if count >= mark.lead:
                rows = row_order(mark.lead, packed.full, random)
                buffer = ShuffleBuffer(origin, documents, packed, rows, short, count / (time.perf_counter() - began))
                short = packed.row(packed.full + 1)
                if len(rows):
                    yield buffer
            mark = replace(origin.end, lead=(mark.lead - count) % seq_len)
            if filler.order(mark.epoch).finished(mark.place):
                if not has_tokens:
                    raise nothing_left(source.key, source.config.min_tokens)
                mark, has_tokens = replace(mark, epoch=mark.epoch + 1, place=Place(), epoch_share=0.0), False
            began = time.perf_counter()
            origin, parts = filler.fill(mark)


def nothing_left(key: str, min_tokens: int) -> UserError:
    fix = f"No document has min_tokens={min_tokens}: lower it." if min_tokens else "Add text, or give data.val."
    return UserError(f"{key}: nothing is left to train on. {fix}")


class _Filler:
    """Gathers the documents of a source's buffers."""

    def __init__(
        self, loader: Loader, context: LoaderContext, held_out: HeldOut, seed: int, seq_len: int, max_pieces: int
    ) -> None:
        self._loader, self._source, self._tokenizer = loader, loader.source, context.tokenizer
        self._held_out, self._seed, self._seq_len, self._max_pieces = held_out, seed, seq_len, max_pieces
        self._orders: dict[int, Order] = {}

    def order(self, epoch: int) -> Order:
        if epoch not in self._orders:
            self._orders = {epoch: Order(self._source, self._seed, self._source.name, epoch)}
        return self._orders[epoch]

    def fill(self, mark: Mark, taken: int = 0) -> tuple[Origin, list[Documents]]:
        loaded, place = self._loader.load(self.order(mark.epoch), mark.place, mark.pieces)
        pieces = loaded.values()
        end = Mark(
            mark.epoch,
            place,
            min(2 * mark.pieces, self._max_pieces),
            0,
            min(1.0, mark.epoch_share + sum(piece.stored_bytes for piece in pieces) / self._source.stored_bytes),
            mark.empty_rows + sum(piece.empty_rows for piece in pieces),
            mark.bad_rows + sum(piece.bad_rows for piece in pieces),
        )
        origin = Origin(mark, end, list(loaded), self._seed_of(mark), len(self._source.amendments), None, taken)
        return origin, self._documents(pieces)

    def resume(self, start: Cursor) -> tuple[Origin, list[Documents]]:
        """The buffer that `start` is in. If its files have changed, what is left of it."""
        mark, source = start.mark, self._source
        if mark.place.counts is None:
            mark = replace(mark, place=recover_counts(mark.place, self.order(mark.epoch), source))
        amended = source.amended_units(start.amendments)
        contents = Contents.decode(start.contents) if start.contents else None
        if contents and source.has_plugin_reader:  # It may have been edited, and give other text for any file.
            amended = {address.unit: [] for address in contents.plan} | amended
        if contents and (amended or contents.stored_spans is not None):
            return self._rest(mark, start.row, contents, amended)
        if amended and self._may_differ(mark, amended):  # Nothing tells what was read of it, so it starts again.
            place = _rewound(mark.place, self._shifted_bundles(mark.place, amended))
            return self.fill(replace(mark, place=place, lead=0))
        return self.fill(mark, start.row)

    def _rest(
        self, mark: Mark, taken: int, old: Contents, amended: dict[int, list[Amendment]]
    ) -> tuple[Origin, list[Documents]]:
        shifted = self._shifted_bundles(mark.place, amended)
        # A segment that ended in this buffer may go on now. Loading closes it again if not.
        following = {address[:2]: address for address in old.end.place.open}
        following |= {address[:2]: address.shifted(1) for address in old.plan if address.unit in amended}
        pieces, place = self._loader.load_planned(old.plan, replace(old.end.place, open=tuple(following.values())))
        documents = joined(self._documents(pieces.values()))
        keys, spans, end = keys_of(documents), old.spans, replace(old.end, place=_rewound(place, shifted))
        if not np.array_equal(keys, old.keys):
            spans, done = unread(spans, mark.lead, self._seq_len, taken, seeded(*self._seed_of(mark)))
            spans, taken = moved(spans, old.keys, keys), 0
            mark = replace(mark, lead=0, epoch_share=mark.share_at(end, done))
        elif old.stored_spans is None and not shifted and self._plan(mark)[0] == old.plan:
            return self.fill(mark, taken)  # As if the files had always been so.
        contents = Contents.of(old.plan, end, keys, spans).encode()
        origin = Origin(mark, end, old.plan, self._seed_of(mark), len(self._source.amendments), contents, taken)
        return origin, [cut_out(documents, spans)]

    def _shifted_bundles(self, place: Place, amended: dict[int, list[Amendment]]) -> set[int]:
        """Bundles that were partly read, and whose unread files may now lie in the chunks that were."""
        return {
            unit
            for unit, _, chunk in place.open
            if chunk and self._source.is_bundle(unit) and any(map(_moves_text, amended.get(unit, ())))
        }

    def _may_differ(self, mark: Mark, amended: dict[int, list[Amendment]]) -> bool:
        """Whether amendments can have changed a buffer of which only the mark is known."""
        source, order = self._source, self.order(mark.epoch)
        plan, after = self._plan(mark)
        for unit, _, chunk in plan:
            for each in amended.get(unit, ()):
                resized = each.old.size != sum(file.size for file in source.units[unit]) and not source.is_bundle(unit)
                # What lies before the damage stays in place only if the file is read from its start.
                is_early = len(source.segments(unit)) == 1 and chunk < likely_chunks(each.old)
                if _moves_text(each) or (resized and not is_early):
                    return True
        groups = range(mark.place.group + bool(mark.place.started), after.group + bool(after.started))
        begun = [unit for group in groups for unit in order.units_of(group) if unit in amended]
        recounted = any(first_count(source, unit) != len(source.segments(unit)) for unit in begun)
        return recounted or bool(self._shifted_bundles(mark.place, amended))

    def _plan(self, mark: Mark) -> tuple[list[Address], Place]:
        return self.order(mark.epoch).plan(mark.place, mark.pieces)

    def _documents(self, pieces: Iterable[Piece]) -> list[Documents]:
        minimum = self._source.config.min_tokens
        return [piece.documents(self._tokenizer, self._held_out).at_least(minimum) for piece in pieces]

    def _seed_of(self, mark: Mark) -> tuple[object, ...]:
        place = mark.place
        numbers = (number for address in place.open for number in address)
        return self._seed, self._source.name, mark.epoch, place.group, place.started, *numbers


def _moves_text(amendment: Amendment) -> bool:
    """A repair leaves the text before the damage as it was, and no more than that was read."""
    return amendment.action != "repaired"


def _rewound(place: Place, bundles: set[int]) -> Place:
    others = (address for address in place.open if address.unit not in bundles)
    return replace(place, open=(*others, *(Address(unit, 0, 0) for unit in sorted(bundles))))
