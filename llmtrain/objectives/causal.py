"""The causal objective: predict each token from the earlier tokens in its document."""

from collections.abc import Sequence

import numpy as np

from llmtrain.data.rows import Row
from llmtrain.model.batch import Batch
from llmtrain.objectives.batch_builder import BatchBuilder, Ids


def causal_batch(rows: Sequence[Row], size: int, seq_len: int, bos_id: int) -> Batch:
    builder = BatchBuilder(size, seq_len, bos_id)
    for index, row in enumerate(rows):
        builder.write(index, preceding(row, bos_id), row.tokens, row.lengths)
    return builder.batch()


def preceding(row: Row, bos_id: int) -> Ids:
    """The inputs for a row of targets: the tokens shifted right by one, with BOS at the start of each document."""
    tokens = np.roll(row.tokens, 1)
    tokens[row.lengths.cumsum()[:-1]] = bos_id
    tokens[0] = bos_id if row.before is None else row.before
    return tokens
