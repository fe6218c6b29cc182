"""A source as an endless series of windows: runs of pieces whose documents, and then rows, are shuffled together."""

import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from llmtrain.data.holdout import HeldOut
from llmtrain.data.loader import Loader, Workshop
from llmtrain.data.order import Order, Place, seeded
from llmtrain.data.packing import Packed, followed_by, shuffled
from llmtrain.data.rows import Row
from llmtrain.data.source import Source
from llmtrain.errors import UserError

FIRST_PIECES = 4  # So that training starts at once. Each window is twice the one before.
MAX_PIECES = 64  # Over all sources, which bounds the memory.


@dataclass(frozen=True)
class Mark:
    """Where a window starts. With the seed, this is all it takes to build the window again."""

    epoch: int = 0
    place: Place = Place()  # noqa: RUF009
    pieces: int = FIRST_PIECES
    lead: int = 0  # Its first tokens complete the row that earlier windows left short.
    # Before the window, for the log:
    epoch_share: float = 0.0
    empty_rows: int = 0
    bad_rows: int = 0


@dataclass(frozen=True)
class Window:
    mark: Mark
    end: Mark  # Within the same epoch.
    packed: Packed
    order: NDArray[np.int64]
    completed: Row  # Stands for row 0 of `packed`, and comes first, so that a resumed window never needs it.
    tokens_per_s: float  # At which it was made.

    def row(self, index: int) -> Row:
        number = self.order.item(index)
        return self.packed.row(number) if number else self.completed


def windows(
    source: Source, workshop: Workshop, held_out: HeldOut, mark: Mark, *, seed: int, seq_len: int, sources: int
) -> Generator[Window, None, None]:
    short = Row(np.zeros(0, np.int32), np.zeros(0, np.int32), None)
    with closing(Loader(source, workshop)) as loader:
        while True:
            order = Order(source, seed, source.name, mark.epoch)
            has_tokens = mark.place != Place()
            while not order.finished(mark.place):
                began = time.perf_counter()
                pieces, place = loader.load(order, mark.place, mark.pieces)
                random = seeded(seed, source.name, mark.epoch, *_numbers(mark.place))
                documents = shuffled(
                    [
                        piece.documents(workshop.tokenizer, held_out).at_least(source.config.min_tokens)
                        for piece in pieces
                    ],
                    random,
                )
                count = len(documents.tokens)
                end = Mark(
                    mark.epoch,
                    place,
                    min(2 * mark.pieces, max(2 * FIRST_PIECES, MAX_PIECES // sources)),
                    (mark.lead - count) % seq_len,
                    min(1.0, mark.epoch_share + sum(piece.stored_bytes for piece in pieces) / source.stored_bytes),
                    mark.empty_rows + sum(piece.empty_rows for piece in pieces),
                    mark.bad_rows + sum(piece.bad_rows for piece in pieces),
                )
                del pieces
                has_tokens |= count > 0
                packed = Packed(documents, seq_len, mark.lead)
                short = followed_by(short, packed.row(0))
                if count >= mark.lead:
                    rows = np.concatenate([np.zeros(int(mark.lead > 0), np.int64), 1 + random.permutation(packed.full)])
                    window = Window(mark, end, packed, rows, short, count / (time.perf_counter() - began))
                    short = packed.row(packed.full + 1)
                    if len(rows):
                        yield window
                mark = end
            if not has_tokens:
                raise nothing_left(source.key, source.config.min_tokens)
            mark = replace(mark, epoch=mark.epoch + 1, place=Place(), epoch_share=0.0)


def nothing_left(key: str, min_tokens: int) -> UserError:
    fix = f"No document has min_tokens={min_tokens}: lower it." if min_tokens else "Add text, or give data.val."
    return UserError(f"{key}: nothing is left to train on. {fix}")


def _numbers(place: Place) -> list[int]:
    return [place.group, place.started, *(number for address in place.open for number in address)]
