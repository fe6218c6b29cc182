"""The data position: how far a run has read each source. It is the same on every rank, and is saved as JSON.

Where a field has a `name`, that is its key in a checkpoint.
"""

from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from llmtrain.data import format1
from llmtrain.data.reading.order import EpochCursor
from llmtrain.errors import UserError

POSITION_FORMAT = 2
FIRST_BUFFER_SHARDS = 4  # Few, so that training starts at once. Each later buffer doubles, up to a limit.


class BufferBoundary(Struct, frozen=True):
    """Where one shuffle buffer ends and the next starts. This and the seed are enough to rebuild the next buffer."""

    epoch: int = 0
    cursor: EpochCursor = field(default=EpochCursor(), name="place")
    shards: int = field(default=FIRST_BUFFER_SHARDS, name="pieces")  # The size of the next buffer.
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
    rows_taken: int = field(default=0, name="row")  # From this buffer.
    tokens: int = 0  # Taken from the source in the whole run.
    amendments: int = 0  # The number of amendments that the source had when the buffer was built.
    contents: str | None = None  # The buffer's encoded `BufferContents`.


class DataPosition(Struct, frozen=True):
    format: int
    seq_len: int
    shares: dict[str, float]  # The mixture weights, normalised to sum to 1.
    drawn: dict[str, int]  # Rows drawn from each source since the weights last changed.
    sources: dict[str, SourcePosition] = field(name="cursors")

    def to_json(self) -> dict[str, Any]:
        """This runs at every step, so it skips encoding and copying `contents`, which can be large."""
        small = replace(self, sources={name: replace(source, contents=None) for name, source in self.sources.items()})
        saved = msgspec.json.decode(msgspec.json.encode(small), type=dict[str, Any])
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
