"""T5's objective: the encoder reads a document with spans cut out, and the decoder writes the spans.

From `a b c d e f`, with sentinels X, Y and Z, the encoder may read `a X d e Y` and the decoder write `X b c Y f Z`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from llmtrain.data.rows import Row
from llmtrain.kernels.loss import IGNORED
from llmtrain.model.batch import Batch
from llmtrain.model.encoders.t5 import Seq2SeqBatch
from llmtrain.objectives.batch_builder import BatchBuilder, Ids, spans
from llmtrain.objectives.causal import preceding
from llmtrain.objectives.noise import Noise

# Each document adds a sentinel or two to the decoder's targets, so the decoder's rows need spare room.
SPARE_FRACTION, SPARE_TOKENS = 0.125, 16
NOISE_SCALES = (1, 0.85, 0.7, 0.5, 0)  # Tried in turn on the masked fraction, until the targets fit in the row.


def span_batch(rows: Sequence[Row], size: int, seq_len: int, bos_id: int, noise: Noise) -> Batch:
    """The shapes do not depend on the rows, so memory use is constant and nothing is recompiled."""
    width = 8 * math.ceil((noise.config.target_share * seq_len * (1 + SPARE_FRACTION) + SPARE_TOKENS) / 8)
    encoder, decoder = BatchBuilder(size, seq_len, bos_id), BatchBuilder(size, width, bos_id)
    queries, keys = [[width]] * size, [[seq_len]] * size
    for index, (inputs, targets) in enumerate(_corrupt_row(row, width, noise) for row in rows):
        encoder.write(index, inputs.tokens, IGNORED, inputs.lengths)
        decoder.write(index, preceding(targets, bos_id), targets.tokens, targets.lengths)
        # Every query needs a key, so decoder padding attends to the last document. Encoder padding gets no queries.
        queries[index] = [*targets.lengths[:-1], width - targets.lengths[:-1].sum(), 0]
        keys[index] = [*inputs.lengths, seq_len - len(inputs.tokens)]
    cross = spans(np.concatenate(queries).tolist(), np.concatenate(keys).tolist(), width, seq_len)
    batch = Seq2SeqBatch(**vars(decoder.batch()), source=encoder.batch(), cross=cross)
    return replace(batch, positions=batch.positions.clamp(max=seq_len - 1))  # Padding may be longer than the context.


def _corrupt_row(row: Row, width: int, noise: Noise) -> tuple[Row, Row]:
    """Return the encoder's and the decoder's row. If masking less does not make them fit, drop the last documents."""
    rng, texts = noise.generator(row), np.split(row.tokens, row.lengths.cumsum()[:-1])
    for scale in NOISE_SCALES:
        documents = [_corrupt(text, noise.masked_count(scale * len(text)), noise, rng) for text in texts]
        ends = np.cumsum([len(targets) for _, targets in documents])
        if ends[-1] <= width:
            break
    inputs, targets = (
        Row(np.concatenate(side).astype(np.int32), np.array([len(part) for part in side], np.int32), None)
        for side in zip(*documents[: (ends <= width).sum()], strict=True)
    )
    return inputs, targets


def _corrupt(tokens: Ids, masked: int, noise: Noise, rng: np.random.Generator) -> tuple[Ids, Ids]:
    kept = len(tokens) - masked
    # With fewer spans than kept tokens, the decoder writes no more than the document's length.
    count = max(1, min(round(masked / noise.config.span), kept - 1, noise.config.sentinels - 1))
    # Each span goes into a different gap between kept tokens, and has at least one masked token.
    gaps = np.sort(rng.choice(kept + 1, count, replace=False))
    starts = np.append(0, np.sort(rng.choice(masked - 1, count - 1, replace=False)) + 1)
    indices = np.arange(masked) + np.repeat(gaps, np.diff(starts, append=masked))
    sentinels = noise.first_id + np.arange(count + 1)
    inputs = np.insert(np.delete(tokens, indices), gaps, sentinels[:-1])
    return inputs, np.insert(tokens[indices], [*starts, masked], sentinels)
