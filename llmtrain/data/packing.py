"""Shuffle documents, lay them end to end, and cut them into rows."""

import numpy as np

from llmtrain.data.documents import Documents
from llmtrain.data.rows import Row


def shuffled(parts: list[Documents], random: np.random.RandomState) -> Documents:
    lengths = np.concatenate([part.lengths for part in parts])
    order = random.permutation(len(lengths))
    new_lengths = lengths[order]
    new_starts = np.empty(len(lengths), np.int64)
    new_starts[order] = np.cumsum(new_lengths) - new_lengths
    tokens = np.empty(lengths.sum(), np.result_type(*(part.tokens for part in parts)))
    first = 0
    for part in parts:  # One at a time, to keep the index arrays small.
        moves = new_starts[first : first + len(part.lengths)] - (np.cumsum(part.lengths) - part.lengths)
        places = np.repeat(moves, part.lengths)
        places += np.arange(len(places))
        tokens[places] = part.tokens
        first += len(part.lengths)
    return Documents(tokens, new_lengths)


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
        start = self._cuts[index]
        return Row(
            self._tokens[start : self._cuts[index + 1]].astype(np.int32),
            self._lengths[self._first_parts[index] : self._first_parts[index + 1]],
            None if self._starts_document[index] else int(self._tokens[start - 1]),
        )


def followed_by(first: Row, second: Row) -> Row:
    """`second` must start a document."""
    tokens, lengths = np.concatenate([first.tokens, second.tokens]), np.concatenate([first.lengths, second.lengths])
    return Row(tokens, lengths, first.before)
