"""Find the unread text of a shuffle buffer whose files have changed.

A buffer's rows are cut from all of its documents, so without one of them it would give other rows, and a row's number
would no longer tell what was read. A checkpoint therefore lists the buffer's documents, by hash and length.
"""

import base64
import zlib
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from llmtrain.data.sources.source import Address
from llmtrain.data.stream.documents import Documents
from llmtrain.data.stream.packing import shuffled
from llmtrain.data.stream.position import Mark

Keys = NDArray[np.int64]  # For each document, 31 bits of its hash and its length.
Spans = NDArray[np.int64]  # [3, spans]: each one's document, its start there, and its length.

LENGTH_BITS = 32


class Contents(msgspec.Struct, frozen=True):
    plan: list[Address]
    end: Mark
    stored_keys: bytes  # In the order of the plan.
    stored_spans: bytes | None = None  # What the buffer was made of, if not all of each document.

    @staticmethod
    def of(plan: list[Address], end: Mark, keys: Keys, spans: Spans | None = None) -> "Contents":
        return Contents(plan, end, _packed(keys), None if spans is None else _packed(spans))

    @staticmethod
    def decode(text: str) -> "Contents":
        return msgspec.msgpack.decode(base64.b64decode(text), type=Contents)

    def encode(self) -> str:
        return base64.b64encode(msgspec.msgpack.encode(self)).decode()

    @property
    def keys(self) -> Keys:
        return _unpacked(self.stored_keys)

    @property
    def spans(self) -> Spans:
        return _complete(self.keys) if self.stored_spans is None else _unpacked(self.stored_spans).reshape(3, -1)


def keys_of(documents: Documents) -> Keys:
    ends, tokens = np.cumsum(documents.lengths).tolist(), documents.tokens
    hashes = (xxhash.xxh3_64_intdigest(tokens[start:end].data) for start, end in zip([0, *ends], ends, strict=False))
    shortened = np.fromiter(hashes, np.uint64, len(ends)).view(np.int64) & 0x7FFF_FFFF
    return shortened << LENGTH_BITS | documents.lengths


def shuffled_order(count: int, random: np.random.RandomState) -> NDArray[np.int64]:
    """The order in which `shuffled` puts so many documents."""
    return shuffled([Documents(np.arange(count), np.ones(count, np.int32))], random).tokens


def row_order(lead: int, full: int, random: np.random.RandomState) -> NDArray[np.int64]:
    return np.concatenate([np.zeros(int(lead > 0), np.int64), 1 + random.permutation(full)])


def unread(spans: Spans, lead: int, seq_len: int, taken: int, random: np.random.RandomState) -> tuple[Spans, float]:
    """What is left of a buffer after `taken` of its rows, and the share of its rows that those are."""
    documents, starts, lengths = spans[:, shuffled_order(spans.shape[1], random)]
    bounds = np.concatenate([[0], np.cumsum(lengths)])
    full = max(0, bounds[-1] - lead) // seq_len
    rows, is_read = row_order(lead, full, random), np.zeros(full + 2, bool)
    is_read[rows[:taken]] = True
    row_ends = lead + seq_len * np.arange(full + 1)
    cuts = np.union1d(bounds, row_ends[is_read[:-1] != is_read[1:]])  # Unread neighbours stay joined.
    left = ~is_read[np.searchsorted(row_ends, cuts[:-1], "right")]
    first, size = cuts[:-1][left], np.diff(cuts)[left]
    span = np.searchsorted(bounds, first, "right") - 1
    return np.stack([documents[span], starts[span] + first - bounds[span], size]), min(1.0, taken / max(1, len(rows)))


def moved(spans: Spans, old: Keys, new: Keys) -> Spans:
    """The spans of the documents that are still there, and all of each document that is new."""
    old_order, new_order = np.argsort(old, kind="stable"), np.argsort(new, kind="stable")
    old, ordered = old[old_order], new[new_order]
    # Of equal documents, the Nth is matched with the Nth.
    at = np.searchsorted(ordered, old) + np.arange(len(old)) - np.searchsorted(old, old)
    found = at < np.searchsorted(ordered, old, "right")
    now = np.full(len(old), -1)
    now[old_order[found]] = new_order[at[found]]
    kept = np.stack([now[spans[0]], spans[1], spans[2]])
    added = np.setdiff1d(np.arange(len(new)), now)
    return np.concatenate([kept[:, kept[0] >= 0], _complete(new)[:, added]], axis=1)


def cut_out(documents: Documents, spans: Spans) -> Documents:
    """Each span as a document."""
    starts = (np.cumsum(documents.lengths) - documents.lengths)[spans[0]] + spans[1]
    parts = [documents.tokens[start : start + size] for start, size in zip(starts, spans[2], strict=True)]
    return Documents(np.concatenate([documents.tokens[:0], *parts]), spans[2].astype(np.int32))


def _complete(keys: Keys) -> Spans:
    return np.stack([np.arange(len(keys)), np.zeros_like(keys), keys & (1 << LENGTH_BITS) - 1])


def _packed(numbers: NDArray[Any]) -> bytes:
    """Byte by byte of significance, since most of the high ones are 0."""
    return zlib.compress(numbers.astype("<i8").reshape(-1, 1).view(np.uint8).T.tobytes(), 1)


def _unpacked(stored: bytes) -> NDArray[np.int64]:
    return np.frombuffer(zlib.decompress(stored), np.uint8).reshape(8, -1).T.copy().view("<i8").ravel()
