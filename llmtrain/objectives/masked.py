"""BERT's objective: predict hidden tokens from both sides."""

from collections.abc import Sequence

import numpy as np
import torch

from llmtrain.data.rows import Row
from llmtrain.kernels.loss import IGNORED
from llmtrain.model.batch import Batch
from llmtrain.model.encoders.bert import MaskedBatch
from llmtrain.objectives.batch_builder import Sheet
from llmtrain.objectives.noise import Noise

# Of the tokens to predict. The rest stay as they are, so that the model learns about tokens that it can see.
MASKED, RANDOM = 0.8, 0.1


def masked_batch(rows: Sequence[Row], size: int, seq_len: int, bos_id: int, noise: Noise) -> Batch:
    sheet = Sheet(size, seq_len, bos_id)
    for index, row in enumerate(rows):
        random, length = noise.generator(row), len(row.tokens)
        chosen = random.choice(length, noise.hidden(length), replace=False)
        tokens, targets, fate = row.tokens.copy(), np.full(length, IGNORED), random.random(len(chosen))
        targets[chosen] = row.tokens[chosen]
        others = random.integers(noise.first_id, size=len(chosen))
        tokens[chosen] = np.select([fate < MASKED, fate < MASKED + RANDOM], [noise.first_id, others], targets[chosen])
        sheet.write(index, tokens, targets, row.lengths)
    scored = np.argsort(sheet.targets.ravel() == IGNORED, kind="stable")[: size * noise.hidden(seq_len)]
    return MaskedBatch(**vars(sheet.batch()), scored=torch.from_numpy(scored))
