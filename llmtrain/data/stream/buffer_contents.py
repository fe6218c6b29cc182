"""List the documents in a shuffle buffer, so that a resume can find its unread text even if files have changed.

A buffer's documents are concatenated and cut into rows. If one document is removed, every row changes, and the number
of rows taken no longer identifies the text that was read. So a checkpoint lists each document's hash and length.
"""

import base64
import zlib
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from llmtrain.data.sources.source import ChunkAddress
from llmtrain.data.stream.encoding import EncodedDocuments
from llmtrain.data.stream.packing import row_order
from llmtrain.data.stream.position import BufferBoundary

Keys = NDArray[np.int64]  # One key per document: 31 bits of its hash, then 32 bits of its length.
Spans = NDArray[np.int64]  # Slices of documents. The shape is [3, num_spans]: document index, offset and length.

LENGTH_BITS = 32


class BufferContents(msgspec.Struct, frozen=True):
    chunks: list[ChunkAddress] = msgspec.field(name="plan")
    end: BufferBoundary
    stored_keys: bytes  # The compressed `Keys`, in the order of `chunks`.
    stored_spans: bytes | None = None  # The compressed `Spans`. None if the buffer holds every document in full.

    @staticmethod
    def of(chunks: list[ChunkAddress], end: BufferBoundary, keys: Keys, spans: Spans | None = None) -> "BufferContents":
        return BufferContents(chunks, end, _compress(keys), None if spans is None else _compress(spans))

    @staticmethod
    def decode(text: str) -> "BufferContents":
        return msgspec.msgpack.decode(base64.b64decode(text), type=BufferContents)

    def encode(self) -> str:
        return base64.b64encode(msgspec.msgpack.encode(self)).decode()

    @property
    def keys(self) -> Keys:
        return _decompress(self.stored_keys)

    @property
    def spans(self) -> Spans:
        if self.stored_spans is None:
            return _whole_documents(self.keys)
        return _decompress(self.stored_spans).reshape(3, -1)


def document_keys(documents: EncodedDocuments) -> Keys:
    end_offsets, tokens = np.cumsum(documents.lengths).tolist(), documents.tokens
    hashes = (
        xxhash.xxh3_64_intdigest(tokens[start:end].data)
        for start, end in zip([0, *end_offsets], end_offsets, strict=False)
    )
    short_hashes = np.fromiter(hashes, np.uint64, len(end_offsets)).view(np.int64) & 0x7FFF_FFFF
    return short_hashes << LENGTH_BITS | documents.lengths


def unread_spans(
    spans: Spans, fill_tokens: int, seq_len: int, rows_taken: int, rng: np.random.RandomState
) -> tuple[Spans, float]:
    """Replay a buffer's shuffle and packing. Return the spans that are still unread, and the fraction of rows taken."""
    documents, starts, lengths = spans[:, rng.permutation(spans.shape[1])]
    bounds = np.concatenate([[0], np.cumsum(lengths)])
    full_rows = max(0, bounds[-1] - fill_tokens) // seq_len
    rows, is_read = row_order(fill_tokens, full_rows, rng), np.zeros(full_rows + 2, bool)
    is_read[rows[:rows_taken]] = True
    row_ends = fill_tokens + seq_len * np.arange(full_rows + 1)
    cuts = np.union1d(bounds, row_ends[is_read[:-1] != is_read[1:]])  # Do not cut between two adjacent unread rows.
    is_unread = ~is_read[np.searchsorted(row_ends, cuts[:-1], "right")]
    first, size = cuts[:-1][is_unread], np.diff(cuts)[is_unread]
    span = np.searchsorted(bounds, first, "right") - 1
    fraction_taken = min(1.0, rows_taken / max(1, len(rows)))
    return np.stack([documents[span], starts[span] + first - bounds[span], size]), fraction_taken


def remap_spans(spans: Spans, old_keys: Keys, new_keys: Keys) -> Spans:
    """Renumber the spans from `old_keys` to `new_keys`. Drop removed documents, and add new documents in full."""
    old_order, new_order = np.argsort(old_keys, kind="stable"), np.argsort(new_keys, kind="stable")
    old_keys, new_sorted = old_keys[old_order], new_keys[new_order]
    # Among identical documents, the Nth old one is matched with the Nth new one.
    matches = np.searchsorted(new_sorted, old_keys) + np.arange(len(old_keys)) - np.searchsorted(old_keys, old_keys)
    is_matched = matches < np.searchsorted(new_sorted, old_keys, "right")
    new_index = np.full(len(old_keys), -1)
    new_index[old_order[is_matched]] = new_order[matches[is_matched]]
    kept = np.stack([new_index[spans[0]], spans[1], spans[2]])
    added = np.setdiff1d(np.arange(len(new_keys)), new_index)
    return np.concatenate([kept[:, kept[0] >= 0], _whole_documents(new_keys)[:, added]], axis=1)


def extract_spans(documents: EncodedDocuments, spans: Spans) -> EncodedDocuments:
    """Make each span a document of its own."""
    starts = (np.cumsum(documents.lengths) - documents.lengths)[spans[0]] + spans[1]
    parts = [documents.tokens[start : start + size] for start, size in zip(starts, spans[2], strict=True)]
    return EncodedDocuments(np.concatenate([documents.tokens[:0], *parts]), spans[2].astype(np.int32))


def _whole_documents(keys: Keys) -> Spans:
    return np.stack([np.arange(len(keys)), np.zeros_like(keys), keys & (1 << LENGTH_BITS) - 1])


def _compress(numbers: NDArray[Any]) -> bytes:
    """Compress integers after grouping their bytes by significance, which helps because most high bytes are 0."""
    return zlib.compress(numbers.astype("<i8").reshape(-1, 1).view(np.uint8).T.tobytes(), 1)


def _decompress(stored: bytes) -> NDArray[np.int64]:
    return np.frombuffer(zlib.decompress(stored), np.uint8).reshape(8, -1).T.copy().view("<i8").ravel()
