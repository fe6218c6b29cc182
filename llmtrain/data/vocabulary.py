"""The run's tokenizer: the one that was asked for, or one trained on the corpus."""

import logging
import os
from pathlib import Path

import xxhash

from llmtrain.config.tokenizer import TokenizerConfig
from llmtrain.data.cache import key_of
from llmtrain.data.corpus import Corpus
from llmtrain.data.formats import chunks
from llmtrain.data.sample import SAMPLE_CHUNKS, draw_sample, leading
from llmtrain.errors import UserError
from llmtrain.runtime.files import write_atomically
from llmtrain.tokenizer import (
    SentencePieceTokenizer,
    Tokenizer,
    fingerprint,
    load_tokenizer,
    save_tokenizer,
    train_tokenizer,
)
from llmtrain.tokenizer.interface import MODEL_FILE

log = logging.getLogger(__name__)

ORIGIN_FILE = "tokenizer.origin"
TRAINER_VERSION = 1
CHARACTERS_PER_PIECE = 1000
MAX_SAMPLE_CHARACTERS = 64_000_000
MIN_SAMPLE_CHARACTERS = 2_000_000


def pin_tokenizer(
    config: TokenizerConfig, default_vocab_size: int, corpus: Corpus, folder: Path, *, resuming: bool
) -> Tokenizer:
    """Keep the tokenizer in the run's folder, where `load_tokenizer` finds it. Rank 0 only."""
    if resuming:
        tokenizer = load_tokenizer(folder)
        if config.path and not _is_gone_origin(config.path, folder):  # noqa: SIM102
            if fingerprint(load_tokenizer(config.path)) != fingerprint(tokenizer):
                raise UserError(
                    f"tokenizer.path: {config.path} is not the tokenizer that this run began with. "
                    f"Set tokenizer.path={folder} to resume, or another run.dir to start anew."
                )
    else:
        tokenizer = load_tokenizer(config.path) if config.path else fit_tokenizer(config, default_vocab_size, corpus)
    if config.vocab_size not in (None, tokenizer.vocab_size):
        raise UserError(
            f"tokenizer.vocab_size={config.vocab_size}, but {config.path or 'the tokenizer of this run'} has "
            f"{tokenizer.vocab_size} tokens. Leave tokenizer.vocab_size out: the model takes the tokenizer's size."
        )
    if not resuming:
        save_tokenizer(tokenizer, folder)
        if config.path:
            write_atomically(folder / ORIGIN_FILE, os.fsencode(config.path))
    return tokenizer


def _is_gone_origin(path: str, folder: Path) -> bool:
    """The run has its own copy, so it needs neither the Hub nor a file that was since deleted."""
    origin = folder / ORIGIN_FILE
    return origin.exists() and origin.read_bytes() == os.fsencode(path) and not Path(path).expanduser().exists()


def fit_tokenizer(config: TokenizerConfig, default_vocab_size: int, corpus: Corpus) -> Tokenizer:
    """Train on a bounded sample of every source, in the mixture's proportions and without the held-out text."""
    vocab_size = config.vocab_size or default_vocab_size
    texts = _training_texts(
        corpus, min(max(CHARACTERS_PER_PIECE * vocab_size, MIN_SAMPLE_CHARACTERS), MAX_SAMPLE_CHARACTERS)
    )
    key = key_of(TRAINER_VERSION, vocab_size, xxhash.xxh3_128_hexdigest("\0".join(texts).encode()))
    if (model := corpus.cache.get(key)) is not None:
        tokenizer = SentencePieceTokenizer(bytes(model))
    else:
        log.info(f"Training a tokenizer of {vocab_size:,} pieces on {sum(map(len, texts)):,} characters.")
        tokenizer = train_tokenizer(texts, vocab_size)
        corpus.cache.put(key, tokenizer.files[MODEL_FILE])
    if tokenizer.vocab_size < vocab_size:
        if config.vocab_size:
            raise UserError(
                f"tokenizer.vocab_size={vocab_size}, but this text has only {tokenizer.vocab_size} pieces to learn. "
                "Lower it, leave it out, or add text."
            )
        log.info(f"The text has only {tokenizer.vocab_size:,} pieces to learn, so that is the vocabulary.")
    return tokenizer


def _training_texts(corpus: Corpus, characters: int) -> list[str]:
    texts: list[str] = []
    for name, source in corpus.train.items():
        if tokenised := next(filter(source.holds_tokens, source.files), None):
            raise UserError(
                f"{source.key}: {tokenised} holds tokens. Set tokenizer.path to the tokenizer that made it."
            )
        size = round(characters * corpus.shares[name])
        sample = draw_sample(source, max(size, SAMPLE_CHUNKS * chunks.CHUNK_BYTES))
        documents = corpus.held_out[name].removed_from(sample.documents)
        # Where documents are few and long, some of each, so that the first does not fill the sample.
        kept = min(1.0, size / max(1, sum(map(len, documents))))
        starts = [each[: max(4096, round(len(each) * kept))] for each in documents]
        texts += map(str, leading(starts, size))
    return texts
