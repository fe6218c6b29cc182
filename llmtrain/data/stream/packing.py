"""Shuffle documents, concatenate them, and cut them into rows."""

import numpy as np
from numpy.typing import NDArray

from llmtrain.data.rows import Row
from llmtrain.data.stream.encoding import EncodedDocuments

DOCUMENTS_PER_COPY = 4096


def shuffle_documents(parts: list[EncodedDocuments], rng: np.random.RandomState) -> EncodedDocuments:
    """Concatenate the documents in the order `rng.permutation(count)`. `buffer_contents.py` relies on that order."""
    lengths = np.concatenate([part.lengths for part in parts])
    end_offsets = np.concatenate([np.cumsum(part.lengths, dtype=np.int32) for part in parts])
    part_indices = np.repeat(np.arange(len(parts), dtype=np.int32), [len(part.lengths) for part in parts])
    order = rng.permutation(len(lengths))
    tokens, num_copied = np.empty(lengths.sum(), np.result_type(*(part.tokens for part in parts))), 0
    for first in range(0, len(order), DOCUMENTS_PER_COPY):
        batch = order[first : first + DOCUMENTS_PER_COPY]
        spans = zip(part_indices[batch].tolist(), end_offsets[batch].tolist(), lengths[batch].tolist(), strict=True)
        start, num_copied = num_copied, num_copied + int(lengths[batch].sum())
        np.concatenate(
            [parts[part].tokens[end - size : end] for part, end, size in spans], out=tokens[start:num_copied]
        )
    return EncodedDocuments(tokens, lengths[order])


class PackedRows:
    """Documents cut into rows.

    Row 0 has the first `fill_tokens` tokens, which complete the previous shuffle buffer's partial row. Rows 1 to
    `full_rows` have `seq_len` tokens each. The last row has the remaining tokens.
    """

    def __init__(self, documents: EncodedDocuments, seq_len: int, fill_tokens: int = 0) -> None:
        self._tokens = documents.tokens
        total = len(documents.tokens)
        fill_tokens = min(fill_tokens, total)
        self.full_rows = (total - fill_tokens) // seq_len
        self._cuts = np.concatenate([[0], fill_tokens + seq_len * np.arange(self.full_rows + 1), [total]])
        document_bounds = np.concatenate([[0], np.cumsum(documents.lengths)])
        self._starts_document = document_bounds[np.searchsorted(document_bounds, self._cuts)] == self._cuts
        bounds = np.sort(
            np.concatenate([document_bounds, np.unique(self._cuts[~self._starts_document])]), kind="stable"
        )
        self._lengths = np.diff(bounds).astype(np.int32)
        self._first_documents = np.searchsorted(bounds, self._cuts)

    def row(self, index: int) -> Row:
        # Slicing is much faster with Python ints than with NumPy ints.
        token_offset, first_document = self._cuts.item, self._first_documents.item
        return Row(
            self._tokens[token_offset(index) : token_offset(index + 1)].astype(np.int32),
            self._lengths[first_document(index) : first_document(index + 1)],
            None if self._starts_document.item(index) else self._tokens.item(token_offset(index) - 1),
        )


def row_order(fill_tokens: int, full_rows: int, rng: np.random.RandomState) -> NDArray[np.int64]:
    """The order in which to take `PackedRows`: row 0 if it has tokens, then the full rows, shuffled."""
    return np.concatenate([np.zeros(int(fill_tokens > 0), np.int64), 1 + rng.permutation(full_rows)])


def concat_rows(first: Row, second: Row) -> Row:
    """Join two partial rows. `second` must begin at the start of a document."""
    tokens, lengths = np.concatenate([first.tokens, second.tokens]), np.concatenate([first.lengths, second.lengths])
    return Row(tokens, lengths, first.before)
