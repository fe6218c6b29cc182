"""The data position: how far a run has read each source. It is the same on every rank, and is saved as JSON.

A field declared with `name=` is stored under that key in checkpoints.
"""

from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from llmtrain.data import format1
from llmtrain.data.reading.order import EpochCursor
from llmtrain.errors import UserError

POSITION_FORMAT = 2
# The first shuffle buffer is small, so that training starts quickly. Each later buffer doubles in size, up to a limit.
FIRST_BUFFER_SHARDS = 4


class BufferBoundary(Struct, frozen=True):
    """The point between two shuffle buffers. Together with the seed, it is enough to rebuild the next buffer."""

    epoch: int = 0
    cursor: EpochCursor = field(default=EpochCursor(), name="place")
    shards: int = field(default=FIRST_BUFFER_SHARDS, name="pieces")  # The number of cache shards in the next buffer.
    # Earlier buffers leave a partial row. The next buffer's first `fill_tokens` tokens complete it.
    fill_tokens: int = field(default=0, name="lead")
    # Progress up to this boundary, for logging:
    epoch_fraction: float = field(default=0.0, name="epoch_share")
    empty_rows: int = 0
    bad_rows: int = 0

    def epoch_fraction_at(self, end: "BufferBoundary", buffer_fraction: float) -> float:
        """The fraction of the epoch that is done after `buffer_fraction` of the buffer between here and `end`."""
        return self.epoch_fraction + buffer_fraction * (end.epoch_fraction - self.epoch_fraction)


class SourcePosition(Struct, frozen=True):
    """The shuffle buffer that a source's last row came from, and how much of that buffer has been used."""

    buffer_start: BufferBoundary = field(default=BufferBoundary(), name="mark")
    rows_taken: int = field(default=0, name="row")  # Rows taken from this buffer.
    tokens: int = 0  # Tokens taken from the source in the whole run.
    amendments: int = 0  # The number of accepted file changes that the source had when the buffer was built.
    contents: str | None = None  # The buffer's encoded `BufferContents`.


class DataPosition(Struct, frozen=True):
    format: int
    seq_len: int
    shares: dict[str, float]  # The mixture weights, normalised to sum to 1.
    drawn: dict[str, int]  # Rows drawn from each source since the weights last changed.
    sources: dict[str, SourcePosition] = field(name="cursors")

    def to_json(self) -> dict[str, Any]:
        """The position as JSON values. This runs at every step, so it avoids copying the large `contents` strings."""
        without_contents = replace(
            self, sources={name: replace(source, contents=None) for name, source in self.sources.items()}
        )
        saved = msgspec.json.decode(msgspec.json.encode(without_contents), type=dict[str, Any])
        for name, source in self.sources.items():
            saved["cursors"][name]["contents"] = source.contents
        return saved


def start_position(saved: dict[str, Any] | None, shares: dict[str, float], seq_len: int) -> DataPosition:
    """The saved position, if there is one, adapted to the current mixture weights and sequence length."""
    old = _from_json(saved) if saved else DataPosition(POSITION_FORMAT, seq_len, {}, {}, {})
    sources = {name: old.sources.get(name, SourcePosition()) for name in shares}
    if old.seq_len != seq_len:  # The buffers are now cut into different rows, so each current buffer restarts.
        for name, source in sources.items():
            start = replace(source.buffer_start, fill_tokens=0)
            sources[name] = replace(source, buffer_start=start, rows_taken=0, contents=None)
    return DataPosition(POSITION_FORMAT, seq_len, shares, old.drawn if old.shares == shares else {}, sources)


def _from_json(saved: dict[str, Any]) -> DataPosition:
    if saved["format"] > POSITION_FORMAT:
        raise UserError("The data position was saved by a newer llmtrain. Upgrade to resume this run.")
    return msgspec.convert(format1.upgrade_position(saved) if saved["format"] == 1 else saved, DataPosition)
