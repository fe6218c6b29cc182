"""Build the rows that the validation loss is measured on. They are the same for every seed and on every rank."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from llmtrain.config.data import DataConfig
from llmtrain.data import format1
from llmtrain.data.corpus.held_out import HeldOut, relocate_held_out
from llmtrain.data.corpus.pin import Corpus
from llmtrain.data.files import failures
from llmtrain.data.formats import chunks
from llmtrain.data.formats.chunks import Document
from llmtrain.data.reading.sample import hash_of, scan
from llmtrain.data.rows import ValidationSet
from llmtrain.data.sources.source import Source, prefix_errors
from llmtrain.data.stream.cache_shards import SHARD_FORMAT
from llmtrain.data.stream.encoding import EncodedDocuments, batched, encode
from llmtrain.data.stream.packing import PackedRows
from llmtrain.data.stream.special_tokens import is_packed
from llmtrain.data.token_cache import TokenCache, key_of
from llmtrain.errors import UserError
from llmtrain.tokenizer import Tokenizer, fingerprint
from llmtrain.tokenizer.round_trip import preserved_fraction

MAX_BYTES_PER_TOKEN = 8
READ_CHUNKS = 64  # The read budget for `data.val`. It is small because every rank scans it at every start.

Tokens = NDArray[np.int32]


def validation_sets(
    corpus: Corpus, tokenizer: Tokenizer, data: DataConfig, folder: Path, max_tokens: int
) -> dict[str, ValidationSet]:
    """One set per source of `data.val`. Without `data.val`, one per training source, from its held-out documents."""
    sets, cache = {}, TokenCache(data, folder)
    format1_sampling = any(held_out.format1_sampling for held_out in corpus.held_out.values())
    for name, source in (corpus.val or corpus.train).items():
        if corpus.val:
            size = MAX_BYTES_PER_TOKEN * max_tokens
            with failures.record_failures(folder):
                sample = (
                    format1.draw_sample(source, size) if format1_sampling else scan(source, size, READ_CHUNKS).sample
                )
            documents, held_out = sample.documents, HeldOut(undivided=sample.undivided)
        else:
            held_out = _with_text(corpus.held_out[name], source)
            documents = held_out.documents
        min_tokens = source.config.min_tokens if corpus.val else 0
        held_out = replace(held_out, undivided=held_out.undivided or is_packed(documents, tokenizer))
        with prefix_errors(source.key):
            encoded = _encode_cached(documents, tokenizer, cache, held_out.undivided)
            encoded = ((document, tokens) for document, tokens in encoded if len(tokens) >= min_tokens)
            packed = _pack(encoded, held_out, tokenizer, data.seq_len, max_tokens)
        # The model never predicts text that the tokenizer loses, so that text must not count in bits per byte.
        text_bytes = round(packed.text_bytes * preserved_fraction(tokenizer, documents, source.key))
        sets[name] = replace(packed, text_bytes=text_bytes)
    return sets


def _with_text(held_out: HeldOut, source: Source) -> HeldOut:
    """Read the held-out text from the corpus if it is missing, as it is for any user but the run's owner."""
    try:
        return held_out if held_out.text.keys() >= held_out.locations.keys() else relocate_held_out(held_out, source)
    except UserError as error:
        raise UserError(
            f"The run's held-out text is missing or private, and the corpus cannot supply it. {error}\n"
            "To evaluate on other text, set data.val."
        ) from error


def _encode_cached(
    documents: list[Document], tokenizer: Tokenizer, cache: TokenCache, undivided: bool
) -> Iterator[tuple[Document, Tokens]]:
    """Yield each document with its tokens, using the token cache. Batches are encoded lazily, as few may be needed."""
    tokenizer_key = fingerprint(tokenizer)
    for batch in batched(documents, chunks.CHUNK_BYTES // 2):
        key = key_of("validation", SHARD_FORMAT, tokenizer_key, undivided, [hash_of(document) for document in batch])
        if (stored := cache.get(key)) is None:
            encoded = encode(batch, tokenizer, undivided=undivided)
            stored = np.concatenate([encoded.lengths, encoded.tokens]).astype("<i4").data
            cache.put(key, bytes(stored))
        lengths, tokens = np.split(np.frombuffer(stored, "<i4"), [len(batch)])
        yield from zip(batch, np.split(tokens, np.cumsum(lengths)[:-1]), strict=True)


def _pack(
    encoded: Iterator[tuple[Document, Tokens]], held_out: HeldOut, tokenizer: Tokenizer, seq_len: int, max_tokens: int
) -> ValidationSet:
    """Pack up to `max_tokens` tokens into rows, and count the bytes of text in them."""
    parts, text_bytes, tokens_left, previous_token = [], 0, max_tokens, None
    for index, (document, tokens) in enumerate(encoded):
        start = 0  # If only the tail of the first document is held out, skip the part that is trained on.
        if index == 0 and held_out.tail_fraction < 1 and hash_of(document) == held_out.hashes[0]:
            lengths = np.array([len(tokens)], np.int32)
            start = int(held_out.kept_lengths_ignoring_others(lengths, held_out.hashes[:1])[0])
            previous_token = int(tokens[start - 1]) if start < len(tokens) else None
        taken = tokens[start : start + tokens_left]
        text = document if isinstance(document, str) and len(taken) == len(tokens) else tokenizer.decode(taken)
        text_bytes += len(text.encode())
        if len(taken):
            parts.append(taken)
        if (tokens_left := tokens_left - len(taken)) == 0:
            break
    if not parts:
        raise UserError("there is nothing to validate on. Add text, or lower the source's min_tokens.")
    documents = EncodedDocuments(np.concatenate(parts), np.array(list(map(len, parts)), np.int32))
    packed = PackedRows(documents.split_at_eos(tokenizer) if held_out.undivided else documents, seq_len)
    first_row, *other_rows = (row for index in range(packed.full_rows + 2) if len((row := packed.row(index)).tokens))
    return ValidationSet([replace(first_row, before=previous_token), *other_rows], text_bytes)
