"""Where a run is in its data. The position is the same on every rank, and a checkpoint keeps it as JSON."""

from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from llmtrain.data.formats import format_for
from llmtrain.data.formats.blocks import likely_chunks
from llmtrain.data.sources.source import Source
from llmtrain.data.stream.order import Order, Place
from llmtrain.errors import UserError

POSITION_FORMAT = 2
FIRST_PIECES = 4  # So that training starts at once. Each shuffle buffer is twice the one before.
MAX_GUESSED_SEGMENTS = 512


@dataclass(frozen=True)
class Mark:
    """Where a shuffle buffer starts. With the seed, this is all it takes to build the buffer again."""

    epoch: int = 0
    place: Place = Place()  # noqa: RUF009
    pieces: int = FIRST_PIECES
    lead: int = 0  # Its first tokens complete the row that earlier buffers left short.
    # Before the buffer, for the log:
    epoch_share: float = 0.0
    empty_rows: int = 0
    bad_rows: int = 0

    def share_at(self, end: "Mark", done: float) -> float:
        """The share of the epoch that is read, once `done` of the buffer from here to `end` is."""
        return self.epoch_share + done * (end.epoch_share - self.epoch_share)


@dataclass(frozen=True)
class Cursor:
    mark: Mark = field(default_factory=Mark)  # Of the buffer that the last row came from.
    row: int = 0  # Rows taken from that buffer.
    tokens: int = 0  # Taken in the whole run.
    amendments: int = 0  # How many the source had when that buffer was built.
    contents: str | None = None  # That buffer's `Contents`, encoded.


@dataclass(frozen=True)
class Position:
    format: int
    seq_len: int
    shares: dict[str, float]
    drawn: dict[str, int]
    cursors: dict[str, Cursor]

    def to_json(self) -> dict[str, Any]:
        """This is done at every step, so the contents, which can be large, are shared and not copied."""
        light = replace(self, cursors={name: replace(each, contents=None) for name, each in self.cursors.items()})
        saved = msgspec.json.decode(msgspec.json.encode(light), type=dict[str, Any])
        for name, cursor in self.cursors.items():
            saved["cursors"][name]["contents"] = cursor.contents
        return saved


def starting_at(saved: dict[str, Any] | None, shares: dict[str, float], seq_len: int) -> Position:
    old = _migrated(saved) if saved else Position(POSITION_FORMAT, seq_len, {}, {}, {})
    cursors = {name: old.cursors.get(name, Cursor()) for name in shares}
    if old.seq_len != seq_len:  # Other rows are cut from the same buffers, so each starts again.
        cursors = {
            name: replace(each, mark=replace(each.mark, lead=0), row=0, contents=None) for name, each in cursors.items()
        }
    return Position(POSITION_FORMAT, seq_len, shares, old.drawn if old.shares == shares else {}, cursors)


def _migrated(saved: dict[str, Any]) -> Position:
    if saved["format"] > POSITION_FORMAT:
        raise UserError("The data position was saved by a newer llmtrain. Upgrade to resume this run.")
    position = msgspec.convert(saved, Position)
    if position.format == 1:  # It lacks the counts of segments. `recover_counts` reads them when a source is opened.
        for name, cursor in position.cursors.items():
            mark = replace(cursor.mark, place=replace(cursor.mark.place, counts=None))
            position.cursors[name] = replace(cursor, mark=mark)
    return position


def recover_counts(place: Place, order: Order, source: Source) -> Place:
    """For format 1. An amended file's old count is lost, so take one that explains which segments are open."""
    units, amended = order.units_in_progress(place), source.amended_units(0)
    counts = order.count_segments([unit for unit in units if unit not in amended])
    unknown = [unit for unit in units if unit in amended]
    by_size = {unit: first_count(source, unit) for unit in unknown}
    if not unknown or not place.started:
        return order.with_counts(place, counts | by_size)
    members = order.units_of(place.group)
    opened = [address for address in place.open if address.unit in members]
    unread = [address for address in opened if address.chunk == 0]
    others = (dict.fromkeys(unknown, count) for count in range(1, MAX_GUESSED_SEGMENTS))
    for guess in (by_size, order.count_segments(unknown), *others):
        segments = order.shuffled(place.group, counts | guess)
        begun = segments[: place.started]
        fits = begun[len(begun) - len(unread) :] == unread and all(each._replace(chunk=0) in begun for each in opened)
        if fits and place.started < len(segments):
            return order.with_counts(place, counts | guess)
    earlier = tuple(address for address in place.open if address.unit not in members)
    return order.with_counts(Place(place.group, 0, earlier), counts | by_size)  # The group starts again.


def first_count(source: Source, unit: int) -> int:
    """How many segments a unit is likely to have had in the first listing."""
    first, now = source.first_listing[source.unit_slots[unit][0]], source.units[unit]
    in_order = source.has_plugin_reader or format_for(first, source.options) in ("csv", "tsv", "arrow")
    if source.is_bundle(unit) or first.compression or in_order:
        return 1
    return len(source.segments(unit)) if now and now[0].size == first.size else likely_chunks(first)
