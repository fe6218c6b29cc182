"""Concatenate lists of token ids into a batch, with no padding. Training uses `llmtrain.objectives` instead."""

from collections.abc import Sequence

import torch

from llmtrain.kernels.attention.interface import Spans
from llmtrain.model.batch import Batch
from llmtrain.model.cache import Cache
from llmtrain.model.encoders.t5 import Seq2SeqBatch

Sequences = Sequence[Sequence[int]]


def pack(sequences: Sequences, sources: Sequences = (), cache: Cache | None = None) -> Batch:
    """Build a batch with one document per sequence. For an encoder-decoder, `sources` holds the encoder inputs.

    With a cache, the first `len(cache.past_lengths)` sequences continue from the tokens and sources in the cache.
    """
    past_lengths = list(cache.past_lengths) if cache else []
    num_running, lengths = len(past_lengths), [len(sequence) for sequence in sequences]
    starts = past_lengths + [0] * (len(sequences) - num_running)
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
        source=pack(sources[num_running:]) if len(sources) > num_running else None,
        cross=Spans.of_lengths(lengths, [0] * num_running + source_lengths[num_running:]),
        cached_source_lengths=source_lengths[:num_running],
    )
