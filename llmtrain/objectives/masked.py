"""BERT's objective: predict masked tokens from the context on both sides."""

from collections.abc import Sequence

import numpy as np
import torch

from llmtrain.data.rows import Row
from llmtrain.kernels.loss import IGNORED
from llmtrain.model.batch import Batch
from llmtrain.model.encoders.bert import MaskedBatch
from llmtrain.objectives.batch_builder import BatchBuilder
from llmtrain.objectives.noise import Noise

# Of the tokens to predict, these fractions are replaced by the mask token and by a random token. The rest are left
# unchanged, so that the model also learns about visible tokens.
MASK_FRACTION, RANDOM_FRACTION = 0.8, 0.1


def masked_batch(rows: Sequence[Row], size: int, seq_len: int, bos_id: int, noise: Noise) -> Batch:
    builder = BatchBuilder(size, seq_len, bos_id)
    for index, row in enumerate(rows):
        rng, length = noise.generator(row), len(row.tokens)
        positions = rng.choice(length, noise.masked_count(length), replace=False)
        tokens, targets, uniform = row.tokens.copy(), np.full(length, IGNORED), rng.random(len(positions))
        targets[positions] = row.tokens[positions]
        random_ids = rng.integers(noise.first_id, size=len(positions))
        tokens[positions] = np.select(
            [uniform < MASK_FRACTION, uniform < MASK_FRACTION + RANDOM_FRACTION],
            [noise.first_id, random_ids],
            targets[positions],
        )
        builder.write(index, tokens, targets, row.lengths)
    scored = np.argsort(builder.targets.ravel() == IGNORED, kind="stable")[: size * noise.masked_count(seq_len)]
    return MaskedBatch(**vars(builder.batch()), scored=torch.from_numpy(scored))
