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
from llmtrain.objectives.batch_builder import Ids, Sheet, spans
from llmtrain.objectives.causal import preceding
from llmtrain.objectives.noise import Noise

# Each document adds a sentinel or two to what the decoder writes, so its rows have some room to spare.
SPARE_SHARE, SPARE_TOKENS = 0.125, 16
EASINGS = (1, 0.85, 0.7, 0.5, 0)


def span_batch(rows: Sequence[Row], size: int, seq_len: int, bos_id: int, noise: Noise) -> Batch:
    """The shapes do not depend on the rows, so what fits in memory once always does, and nothing is compiled again."""
    width = 8 * math.ceil((noise.config.target_share * seq_len * (1 + SPARE_SHARE) + SPARE_TOKENS) / 8)
    source, sheet = Sheet(size, seq_len, bos_id), Sheet(size, width, bos_id)
    queries, keys = [[width]] * size, [[seq_len]] * size
    for index, (read, written) in enumerate(_corrupt_row(row, width, noise) for row in rows):
        source.write(index, read.tokens, IGNORED, read.lengths)
        sheet.write(index, preceding(written, bos_id), written.tokens, written.lengths)
        # Every query needs a key, so the decoder's padding reads the row's last document. None reads the encoder's.
        queries[index] = [*written.lengths[:-1], width - written.lengths[:-1].sum(), 0]
        keys[index] = [*read.lengths, seq_len - len(read.tokens)]
    cross = spans(np.concatenate(queries).tolist(), np.concatenate(keys).tolist(), width, seq_len)
    batch = Seq2SeqBatch(**vars(sheet.batch()), source=source.batch(), cross=cross)
    return replace(batch, positions=batch.positions.clamp(max=seq_len - 1))  # Padding may be longer than the context.


def _corrupt_row(row: Row, width: int, noise: Noise) -> tuple[Row, Row]:
    """A row of very many documents has less hidden. If even a token of each is too much, its last ones are left out."""
    random, texts = noise.generator(row), np.split(row.tokens, row.lengths.cumsum()[:-1])
    for easing in EASINGS:
        documents = [_corrupt(text, noise.hidden(easing * len(text)), noise, random) for text in texts]
        ends = np.cumsum([len(written) for _, written in documents])
        if ends[-1] <= width:
            break
    read, written = (
        Row(np.concatenate(side).astype(np.int32), np.array([len(part) for part in side], np.int32), None)
        for side in zip(*documents[: (ends <= width).sum()], strict=True)
    )
    return read, written


def _corrupt(tokens: Ids, hidden: int, noise: Noise, random: np.random.Generator) -> tuple[Ids, Ids]:
    kept = len(tokens) - hidden
    # With fewer spans than kept tokens, the decoder writes no more than the document's length.
    count = max(1, min(round(hidden / noise.config.span), kept - 1, noise.config.sentinels - 1))
    # Each span lies in another gap between kept tokens, and holds at least one of the hidden ones.
    gaps = np.sort(random.choice(kept + 1, count, replace=False))
    firsts = np.append(0, np.sort(random.choice(hidden - 1, count - 1, replace=False)) + 1)
    places = np.arange(hidden) + np.repeat(gaps, np.diff(firsts, append=hidden))
    sentinels = noise.first_id + np.arange(count + 1)
    read = np.insert(np.delete(tokens, places), gaps, sentinels[:-1])
    return read, np.insert(tokens[places], [*firsts, hidden], sentinels)
