"""Pack lists of token ids end to end into a batch, with no padding. Training builds its batches in `objectives`."""

from collections.abc import Sequence

import torch

from llmtrain.kernels.attention.interface import Spans
from llmtrain.model.batch import Batch
from llmtrain.model.cache import Cache
from llmtrain.model.encoders.t5 import Seq2SeqBatch

Sequences = Sequence[Sequence[int]]


def pack(sequences: Sequences, sources: Sequences = (), cache: Cache | None = None) -> Batch:
    """`sources` has an encoder-decoder's encoder input for each sequence.

    With a cache, the first sequences continue the running ones, whose earlier tokens and sources it already holds.
    """
    past_lengths = list(cache.past_lengths) if cache else []
    running, lengths = len(past_lengths), [len(sequence) for sequence in sequences]
    starts = past_lengths + [0] * (len(sequences) - running)
    tokens = torch.tensor([token for sequence in sequences for token in sequence], dtype=torch.long)
    positions = torch.tensor([start + i for start, length in zip(starts, lengths, strict=True) for i in range(length)])
    spans = Spans.of_lengths(lengths, lengths)
    if not sources:
        return Batch(tokens, tokens, positions, spans, cache=cache)
    source_lengths = [len(source) for source in sources]
    return Seq2SeqBatch(
        tokens,
        tokens,
        positions,
        spans,
        cache=cache,
        source=pack(sources[running:]) if len(sources) > running else None,
        cross=Spans.of_lengths(lengths, [0] * running + source_lengths[running:]),
        cached_source_lengths=source_lengths[:running],
    )
