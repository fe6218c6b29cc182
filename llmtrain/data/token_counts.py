"""Count the training tokens in one epoch of each source."""

import json
import logging
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from llmtrain.config.data import DataConfig
from llmtrain.data import format1
from llmtrain.data.corpus.held_out import HeldOut
from llmtrain.data.corpus.pin import COUNTS_FILE, Corpus
from llmtrain.data.formats.chunks import Document
from llmtrain.data.reading.sample import Sample, draw_sample, take_up_to
from llmtrain.data.sources.source import Source
from llmtrain.data.stream.encoding import encode, tokenizer_thread_pool
from llmtrain.data.stream.shard_loader import LoaderContext, ShardLoader
from llmtrain.data.stream.shuffle_buffer import no_training_tokens
from llmtrain.data.stream.special_tokens import is_packed
from llmtrain.storage.atomic import write_atomically
from llmtrain.tokenizer import Tokenizer, fingerprint

log = logging.getLogger(__name__)

# How much of the sample is tokenised to measure the tokens per character:
RATIO_DOCUMENTS = 256
RATIO_CHARACTERS = 1 << 20


def count_tokens(corpus: Corpus, tokenizer: Tokenizer, data: DataConfig, folder: Path) -> dict[str, int]:
    """Count each source's tokens, and save the counts for later starts.

    A count is exact if the source fits in the start-up sample, and estimated otherwise.
    """
    with suppress(OSError, ValueError):
        saved = json.loads((folder / COUNTS_FILE).read_bytes())
        if saved["tokenizer"] == fingerprint(tokenizer):
            return dict(saved["tokens"])
    counts = {}
    with tokenizer_thread_pool() as threads:
        context = LoaderContext(tokenizer, corpus.cache, threads)
        for name, source in corpus.train.items():
            held_out = corpus.held_out[name]
            sample = format1.draw_sample(source) if held_out.format1_sampling else draw_sample(source)
            if sample.complete:
                counts[name] = _count_exactly(source, held_out, context)
            else:
                counts[name] = _estimate(source, sample, held_out, tokenizer)
    write_atomically(folder / COUNTS_FILE, json.dumps({"tokenizer": fingerprint(tokenizer), "tokens": counts}).encode())
    return counts


def _count_exactly(source: Source, held_out: HeldOut, context: LoaderContext) -> int:
    min_tokens = source.config.min_tokens
    with closing(ShardLoader(source, context)) as loader:
        count = sum(
            len(shard.documents(context.tokenizer, held_out).at_least(min_tokens).tokens) for shard in loader.epoch(16)
        )
    if not count:
        raise no_training_tokens(source)
    return count


def _estimate(source: Source, sample: Sample, held_out: HeldOut, tokenizer: Tokenizer) -> int:
    texts = [document for document in sample.documents if isinstance(document, str)]
    # Take the start of many documents, so that one long document does not dominate the estimate.
    max_length = RATIO_CHARACTERS // min(RATIO_DOCUMENTS, max(1, len(texts)))
    prefixes = take_up_to([text[:max_length] for text in texts], RATIO_CHARACTERS)
    tokens_per_character = (len(encode(prefixes, tokenizer).tokens) - len(prefixes)) / max(1, sum(map(len, prefixes)))

    # Pre-tokenised documents change length too, because BOS tokens are dropped and EOS tokens added.
    ids = take_up_to([document for document in sample.documents if not isinstance(document, str)], RATIO_CHARACTERS)
    undivided = sample.undivided or is_packed(ids, tokenizer)
    tokens_per_id = len(encode(ids, tokenizer, undivided=undivided).tokens) / sum(map(len, ids)) if ids else 1.0

    def estimated_length(document: Document) -> float:
        return len(document) * tokens_per_character + 1 if isinstance(document, str) else len(document) * tokens_per_id

    def estimated_tokens(documents: list[Document]) -> float:
        lengths = np.array([estimated_length(document) for document in documents])
        return float(lengths[lengths >= source.config.min_tokens].sum())

    sample_tokens = estimated_tokens(sample.documents)
    if not sample_tokens:
        log.warning(
            f"{source.key}: no sampled document reaches min_tokens={source.config.min_tokens}, so reading may be slow."
        )
        return source.config.min_tokens
    if held_out.all_tails:  # Most of the held-out tails are outside the sample.
        return round(sample_tokens * sample.scale - tokens_per_id * sum(map(len, held_out.documents)))
    return round(sample_tokens * (sample.scale - 1) + estimated_tokens(held_out.removed_from(sample.documents)))
