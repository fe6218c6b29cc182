"""How many training tokens an epoch of each source has."""

import json
import logging
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from llmtrain.config.data import DataConfig
from llmtrain.data.corpus.corpus import COUNTS_FILE, Corpus
from llmtrain.data.formats.chunks import Document
from llmtrain.data.sources.source import Source
from llmtrain.data.stream.boundaries import is_packed
from llmtrain.data.stream.documents import encode, tokenising_threads
from llmtrain.data.stream.loader import Loader, LoaderContext
from llmtrain.data.stream.shuffle_buffer import nothing_left
from llmtrain.data.validation.holdout import HeldOut
from llmtrain.data.validation.old_sample import draw_old_sample
from llmtrain.data.validation.sample import Sample, draw_sample, leading
from llmtrain.storage.atomic import write_atomically
from llmtrain.tokenizer import Tokenizer, fingerprint

log = logging.getLogger(__name__)

PROBE_DOCUMENTS = 256
PROBE_CHARACTERS = 1 << 20


def count_tokens(corpus: Corpus, tokenizer: Tokenizer, data: DataConfig, folder: Path) -> dict[str, int]:
    """Exact for a source that fits in its sample, and estimated from the sample otherwise. Kept for later starts."""
    with suppress(OSError, ValueError):
        kept = json.loads((folder / COUNTS_FILE).read_bytes())
        if kept["tokenizer"] == fingerprint(tokenizer):
            return dict(kept["tokens"])
    counts = {}
    with tokenising_threads() as threads:
        context = LoaderContext(tokenizer, corpus.cache, threads)
        for name, source in corpus.train.items():
            held_out = corpus.held_out[name]
            sample = draw_old_sample(source) if held_out.old_sample else draw_sample(source)
            counts[name] = (
                _exact(source, held_out, context) if sample.whole else _estimate(source, sample, held_out, tokenizer)
            )
    write_atomically(folder / COUNTS_FILE, json.dumps({"tokenizer": fingerprint(tokenizer), "tokens": counts}).encode())
    return counts


def _exact(source: Source, held_out: HeldOut, context: LoaderContext) -> int:
    minimum = source.config.min_tokens
    with closing(Loader(source, context)) as loader:
        count = sum(
            len(piece.documents(context.tokenizer, held_out).at_least(minimum).tokens) for piece in loader.epoch(16)
        )
    if not count:
        raise nothing_left(source.key, minimum)
    return count


def _estimate(source: Source, sample: Sample, held_out: HeldOut, tokenizer: Tokenizer) -> int:
    texts = [document for document in sample.documents if isinstance(document, str)]
    # The starts of many documents, so that one long one does not set the rate.
    longest = PROBE_CHARACTERS // min(PROBE_DOCUMENTS, max(1, len(texts)))
    probe = leading([text[:longest] for text in texts], PROBE_CHARACTERS)
    rate = (len(encode(probe, tokenizer).tokens) - len(probe)) / max(1, sum(map(len, probe)))

    # Start and end tokens are dropped from, or added to, documents that are ids already.
    ids = leading([document for document in sample.documents if not isinstance(document, str)], PROBE_CHARACTERS)
    undivided = sample.undivided or is_packed(ids, tokenizer)
    id_rate = len(encode(ids, tokenizer, undivided=undivided).tokens) / sum(map(len, ids)) if ids else 1.0

    def tokens(documents: list[Document]) -> float:
        lengths = np.array(
            [len(each) * rate + 1 if isinstance(each, str) else len(each) * id_rate for each in documents]
        )
        return float(lengths[lengths >= source.config.min_tokens].sum())

    sampled = tokens(sample.documents)
    if not sampled:
        log.warning(
            f"{source.key}: no sampled document has min_tokens={source.config.min_tokens}, so reading may be slow."
        )
        return source.config.min_tokens
    if held_out.all_tails:  # Most of them are outside the sample.
        return round(sampled * sample.scale - id_rate * sum(map(len, held_out.documents)))
    return round(sampled * (sample.scale - 1) + tokens(held_out.removed_from(sample.documents)))
