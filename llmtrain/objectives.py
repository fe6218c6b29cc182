"""From rows of tokens to what the model is asked to predict."""

from collections.abc import Sequence

import numpy as np
import torch

from llmtrain.data.rows import Row
from llmtrain.kernels.attention.interface import Spans
from llmtrain.kernels.loss import IGNORED
from llmtrain.model.batch import Batch


def causal_batch(rows: Sequence[Row], size: int, seq_len: int, bos_id: int) -> Batch:
    """Predict every token from those before it in its document. Padding brings the batch to `size` full rows."""
    tokens, targets = np.full((size, seq_len), bos_id), np.full((size, seq_len), IGNORED)
    starts = np.zeros((size, seq_len), dtype=bool)
    starts[:, 0] = True
    for index, row in enumerate(rows):
        length, ends = len(row.tokens), row.lengths.cumsum()
        targets[index, :length] = row.tokens
        tokens[index, 1:length] = row.tokens[:-1]
        tokens[index, ends[:-1]] = bos_id
        tokens[index, 0] = bos_id if row.before is None else row.before
        starts[index, ends[ends < seq_len]] = True

    offsets = np.append(np.flatnonzero(starts), starts.size)
    positions = np.arange(starts.size) - np.repeat(offsets[:-1], np.diff(offsets))
    # Empty documents round the count up to a power of two, so that few CUDA graphs serve all batches.
    padded = np.pad(offsets, (0, 2 ** len(offsets).bit_length() - len(offsets)), mode="edge").tolist()
    spans = Spans.of(padded, padded, seq_len, seq_len)
    return Batch(
        torch.from_numpy(tokens.ravel()), torch.from_numpy(targets.ravel()), torch.from_numpy(positions), spans
    )


def causal_batches(rows: Sequence[Row], passes: int, size: int, seq_len: int, bos_id: int) -> list[Batch]:
    """Always `passes` batches, even from no rows: under FSDP every rank must make the same number of passes."""
    return [causal_batch(rows[index * size : (index + 1) * size], size, seq_len, bos_id) for index in range(passes)]
