"""Set up a run's tokenizer: load the one in `tokenizer.path`, or train one on the corpus."""

import logging
import os
from contextlib import suppress
from pathlib import Path

import xxhash

from llmtrain.config.tokenizer import TokenizerConfig
from llmtrain.data.corpus.pin import Corpus
from llmtrain.data.formats import chunks
from llmtrain.data.reading.sample import SAMPLE_CHUNKS, draw_sample, scan, take_up_to
from llmtrain.data.token_cache import key_of
from llmtrain.errors import UserError
from llmtrain.storage.atomic import write_atomically
from llmtrain.tokenizer import (
    SentencePieceTokenizer,
    Tokenizer,
    fingerprint,
    load_tokenizer,
    save_tokenizer,
    train_tokenizer,
)
from llmtrain.tokenizer.interface import JSON_FILE, MODEL_FILE
from llmtrain.tokenizer.round_trip import measure_text_loss, spread_excerpts

log = logging.getLogger(__name__)

ORIGIN_FILE = "tokenizer.origin"  # Holds the `tokenizer.path` of the run's first start.
TRAINER_VERSION = 1  # Part of the cache key. Raise it if the same text would give a different tokenizer.
CHARACTERS_PER_VOCAB_ENTRY = 1000
MAX_SAMPLE_CHARACTERS = 64_000_000
MIN_SAMPLE_CHARACTERS = 2_000_000


def pin_tokenizer(
    config: TokenizerConfig, default_vocab_size: int, corpus: Corpus, folder: Path, *, resuming: bool
) -> Tokenizer:
    """Load or train the tokenizer, and save it in the run folder. Call on rank 0 only.

    On resume, load the saved tokenizer instead, and check that the settings match it.
    """
    tokenizer: Tokenizer
    if resuming:
        tokenizer = load_tokenizer(folder)
        if config.path and not (_is_original_path_gone(config.path, folder) or _matches_saved(config.path, tokenizer)):
            raise UserError(
                f"tokenizer.path: {config.path} is not the tokenizer that this run began with. "
                f"Set tokenizer.path={folder} to resume, or another run.dir to start a new run."
            )
    else:
        tokenizer = (
            load_tokenizer(config.path)
            if config.path
            else train_tokenizer_on_corpus(config, default_vocab_size, corpus)
        )
    if config.vocab_size not in (None, tokenizer.vocab_size):
        raise UserError(
            f"tokenizer.vocab_size={config.vocab_size}, but {config.path or 'the tokenizer of this run'} has "
            f"{tokenizer.vocab_size} tokens. Leave tokenizer.vocab_size out: the model takes the tokenizer's size."
        )
    if not resuming:
        if config.path:
            check_tokenizer(config, tokenizer, corpus)
            write_atomically(folder / ORIGIN_FILE, os.fsencode(config.path))
        save_tokenizer(tokenizer, folder)
    return tokenizer


def check_tokenizer(config: TokenizerConfig, tokenizer: Tokenizer, corpus: Corpus) -> None:
    """Reject a tokenizer that loses text on a sample of any source. Messages never quote the text."""
    samples = {name: spread_excerpts(draw_sample(source).documents) for name, source in corpus.train.items()}
    errors = []
    for name, source in corpus.train.items():
        if (loss := measure_text_loss(tokenizer, samples[name])).is_significant:
            message = f"{source.key}: the tokenizer loses {loss}: it becomes <unk>, or is dropped or changed."
            if config.allow_lossy or not source.config.weight:
                log.warning(message)
            else:
                errors.append(message)
    if errors:
        alternative = (
            "Leave out tokenizer.path to train a tokenizer on this text" if config.path else "Use another model"
        )
        raise UserError("\n".join([*errors, f"{alternative}, or set tokenizer.allow_lossy=true to accept the loss."]))
    if MODEL_FILE in tokenizer.files:
        _check_conversion(tokenizer, [text for texts in samples.values() for text in texts])


def _check_conversion(tokenizer: Tokenizer, texts: list[str]) -> None:
    """Warn if the exported tokenizer would give different ids, so that the user does not find out after the run."""
    from llmtrain.tokenizer.compare import compare
    from llmtrain.tokenizer.convert import from_sentencepiece

    if texts and (mismatch := compare(tokenizer, from_sentencepiece(tokenizer.files[MODEL_FILE]), texts)):
        log.warning(
            f"A {JSON_FILE} cannot express this sentencepiece model: it gives different ids for {mismatch} samples "
            "of the text. Training is not affected, but `llmtrain export` may need --allow-tokenizer-mismatch."
        )


def corpus_excerpts(corpus: Corpus) -> list[str]:
    """Excerpts of the held-out text and of every source that can still be read without the network."""
    texts = [text for held_out in corpus.held_out.values() for text in spread_excerpts(held_out.text.values())]
    for source in (*corpus.train.values(), *corpus.val.values()):
        if not any(file.remote for file in source.files):
            with suppress(UserError, OSError):
                texts += spread_excerpts(scan(source, read_chunks=SAMPLE_CHUNKS).sample.documents)
    return texts


def _matches_saved(path: str, tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer at `path` matches the run's saved tokenizer.

    It is tried with and without its added tokens, because runs started by llmtrain 0.3.1 ignored them.
    """
    loaded = (load_tokenizer(path, needs_end=False, added_tokens=added) for added in (False, True))
    return fingerprint(tokenizer) in map(fingerprint, loaded)


def _is_original_path_gone(path: str, folder: Path) -> bool:
    """Whether `path` is the run's original `tokenizer.path` and does not exist locally (deleted, or a Hub name)."""
    origin = folder / ORIGIN_FILE
    return origin.exists() and origin.read_bytes() == os.fsencode(path) and not Path(path).expanduser().exists()


def train_tokenizer_on_corpus(config: TokenizerConfig, default_vocab_size: int, corpus: Corpus) -> Tokenizer:
    """Train a tokenizer on a sample of every source, excluding the held-out text."""
    vocab_size = config.vocab_size or default_vocab_size
    texts = _training_texts(
        corpus, min(max(CHARACTERS_PER_VOCAB_ENTRY * vocab_size, MIN_SAMPLE_CHARACTERS), MAX_SAMPLE_CHARACTERS)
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
                f"tokenizer.vocab_size={vocab_size}, but this text yields only {tokenizer.vocab_size} pieces. "
                "Lower it, leave it out, or add text."
            )
        log.info(f"The text yields only {tokenizer.vocab_size:,} pieces, so the vocabulary is reduced to that size.")
    return tokenizer


def _training_texts(corpus: Corpus, characters: int) -> list[str]:
    """Sample the tokenizer's training text.

    All sources contribute equally, whatever their weights, so that every job of a mixture sweep gets the same
    tokenizer.
    """
    texts: list[str] = []
    # Smallest first, so that larger sources can make up for those that cannot fill their share.
    sources = sorted(corpus.train.items(), key=lambda item: (item[1].stored_bytes, item[0]))
    for num_done, (name, source) in enumerate(sources):
        advice = "holds tokens. Set tokenizer.path to the tokenizer that made it."
        if token_file := next(filter(source.holds_tokens, source.files), None):
            raise UserError(f"{source.key}: {token_file} {advice}")
        size = (characters - sum(map(len, texts))) // (len(sources) - num_done)
        sample = draw_sample(source, max(size, SAMPLE_CHUNKS * chunks.CHUNK_BYTES))
        if not all(isinstance(document, str) for document in sample.documents):
            raise UserError(f"{source.key}: its text column {advice}")
        documents = corpus.held_out[name].removed_from(sample.documents)
        # If there are only a few long documents, take the start of each, so that the first does not fill the sample.
        fraction = min(1.0, size / max(1, sum(map(len, documents))))
        prefixes = [document[: max(4096, round(len(document) * fraction))] for document in documents]
        texts += map(str, take_up_to(prefixes, size))
    return texts
