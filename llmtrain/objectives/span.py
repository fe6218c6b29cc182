"""T5's span corruption: the encoder reads a document with spans removed, and the decoder predicts those spans.

For example, with the document `a b c d e f` and the sentinel tokens X, Y and Z, the encoder's input could be `a X d e
Y` and the decoder's target `X b c Y f Z`.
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
# The masked fraction is multiplied by each of these in turn, until the targets fit in the decoder's row.
NOISE_SCALES = (1, 0.85, 0.7, 0.5, 0)


def span_batch(rows: Sequence[Row], size: int, seq_len: int, bos_id: int, noise: Noise) -> Batch:
    """Build an encoder-decoder batch. Its shapes are fixed, so memory use is constant and nothing is recompiled."""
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
    """Return the encoder's inputs and the decoder's targets.

    If the targets do not fit in `width` even with the least masking, the last documents are dropped.
    """
    rng, texts = noise.generator(row), np.split(row.tokens, row.lengths.cumsum()[:-1])
    for scale in NOISE_SCALES:
        documents = [_corrupt(text, noise.masked_count(scale * len(text)), noise, rng) for text in texts]
        offsets = np.cumsum([len(targets) for _, targets in documents])
        if offsets[-1] <= width:
            break
    inputs, targets = (
        Row(np.concatenate(side).astype(np.int32), np.array([len(part) for part in side], np.int32), None)
        for side in zip(*documents[: (offsets <= width).sum()], strict=True)
    )
    return inputs, targets


def _corrupt(tokens: Ids, num_masked: int, noise: Noise, rng: np.random.Generator) -> tuple[Ids, Ids]:
    """Replace spans of one document with sentinels. Return the encoder's input and the decoder's target."""
    num_kept = len(tokens) - num_masked
    # With fewer spans than kept tokens, the target is no longer than the document.
    num_spans = max(1, min(round(num_masked / noise.config.span), num_kept - 1, noise.config.sentinels - 1))
    # Each span goes into a different gap between kept tokens, and has at least one masked token.
    gaps = np.sort(rng.choice(num_kept + 1, num_spans, replace=False))
    starts = np.append(0, np.sort(rng.choice(num_masked - 1, num_spans - 1, replace=False)) + 1)
    indices = np.arange(num_masked) + np.repeat(gaps, np.diff(starts, append=num_masked))
    sentinels = noise.first_id + np.arange(num_spans + 1)
    inputs = np.insert(np.delete(tokens, indices), gaps, sentinels[:-1])
    return inputs, np.insert(tokens[indices], [*starts, num_masked], sentinels)
