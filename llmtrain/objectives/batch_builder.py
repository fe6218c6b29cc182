"""Build a batch of a fixed size from rows of packed documents."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from llmtrain.kernels.attention.interface import Spans
from llmtrain.kernels.loss import IGNORED
from llmtrain.model.batch import Batch

Ids = NDArray[np.integer[Any]]


class BatchBuilder:
    """Builds a batch row by row. Anything that is not written remains padding.

    A row's padding counts as a separate document, so no real token attends to it.
    """

    def __init__(self, rows: int, width: int, padding_id: int) -> None:
        self.width = width
        self.tokens, self.targets = np.full((rows, width), padding_id), np.full((rows, width), IGNORED)
        self.padding = np.ones((rows, width), dtype=bool)
        self.lengths = [[width]] * rows

    def write(self, row: int, tokens: Ids, targets: Ids | int, lengths: Ids | Sequence[int]) -> None:
        end = len(tokens)
        self.tokens[row, :end], self.targets[row, :end], self.padding[row, :end] = tokens, targets, False
        self.lengths[row] = [*map(int, lengths), *([self.width - end] if end < self.width else [])]

    def batch(self) -> Batch:
        lengths = [length for row in self.lengths for length in row]
        positions = np.arange(self.tokens.size) - np.repeat(np.cumsum([0, *lengths[:-1]]), lengths)
        tokens, targets, padding = (torch.from_numpy(x.ravel()) for x in (self.tokens, self.targets, self.padding))
        self_attention = spans(lengths, lengths, self.width, self.width)
        return Batch(tokens, targets, torch.from_numpy(positions), self_attention, padding)


def spans(queries: Sequence[int], keys: Sequence[int], max_queries: int, max_keys: int) -> Spans:
    """Build `Spans` from document lengths.

    The offsets are padded to a power-of-two length with empty documents, so that a few CUDA graphs cover all batches.
    """
    empty = [0] * (2 ** (len(queries) + 1).bit_length() - len(queries) - 1)
    q_offsets, k_offsets = (np.cumsum([0, *lengths, *empty]).tolist() for lengths in (queries, keys))
    return Spans.of(q_offsets, k_offsets, max_queries, max_keys)
