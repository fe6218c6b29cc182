"""Shuffle documents, lay them end to end, and cut them into rows."""

import numpy as np

from llmtrain.data.rows import Row
from llmtrain.data.stream.documents import Documents

DOCUMENTS_AT_ONCE = 4096


def shuffled(parts: list[Documents], random: np.random.RandomState) -> Documents:
    lengths = np.concatenate([part.lengths for part in parts])
    ends = np.concatenate([np.cumsum(part.lengths, dtype=np.int32) for part in parts])
    owners = np.repeat(np.arange(len(parts), dtype=np.int32), [len(part.lengths) for part in parts])
    order = random.permutation(len(lengths))
    tokens, filled = np.empty(lengths.sum(), np.result_type(*(part.tokens for part in parts))), 0
    for first in range(0, len(order), DOCUMENTS_AT_ONCE):
        some = order[first : first + DOCUMENTS_AT_ONCE]
        spans = zip(owners[some].tolist(), ends[some].tolist(), lengths[some].tolist(), strict=True)
        start, filled = filled, filled + int(lengths[some].sum())
        np.concatenate([parts[owner].tokens[end - size : end] for owner, end, size in spans], out=tokens[start:filled])
    return Documents(tokens, lengths[order])


class Packed:
    """Row 0 is the first `lead` tokens, rows 1 to `full` are full, and row `full + 1` is what is left."""

    def __init__(self, documents: Documents, seq_len: int, lead: int = 0) -> None:
        self._tokens = documents.tokens
        total = len(documents.tokens)
        lead = min(lead, total)
        self.full = (total - lead) // seq_len
        self._cuts = np.concatenate([[0], lead + seq_len * np.arange(self.full + 1), [total]])
        document_bounds = np.concatenate([[0], np.cumsum(documents.lengths)])
        self._starts_document = document_bounds[np.searchsorted(document_bounds, self._cuts)] == self._cuts
        bounds = np.sort(
            np.concatenate([document_bounds, np.unique(self._cuts[~self._starts_document])]), kind="stable"
        )
        self._lengths = np.diff(bounds).astype(np.int32)
        self._first_parts = np.searchsorted(bounds, self._cuts)

    def row(self, index: int) -> Row:
        start, part = self._cuts.item, self._first_parts.item  # Python's ints slice much faster than NumPy's.
        return Row(
            self._tokens[start(index) : start(index + 1)].astype(np.int32),
            self._lengths[part(index) : part(index + 1)],
            None if self._starts_document.item(index) else self._tokens.item(start(index) - 1),
        )


def followed_by(first: Row, second: Row) -> Row:
    """`second` must start a document."""
    tokens, lengths = np.concatenate([first.tokens, second.tokens]), np.concatenate([first.lengths, second.lengths])
    return Row(tokens, lengths, first.before)
