"""The rows that the validation loss is measured on: the same for every seed and rank."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from llmtrain.config.data import DataConfig
from llmtrain.data.cache import Cache, key_of
from llmtrain.data.corpus.corpus import Corpus
from llmtrain.data.files import failures
from llmtrain.data.formats import chunks
from llmtrain.data.formats.chunks import Document
from llmtrain.data.rows import ValidationSet
from llmtrain.data.sources.source import Source, blaming
from llmtrain.data.stream.boundaries import is_packed
from llmtrain.data.stream.cache_shards import PIECE_FORMAT
from llmtrain.data.stream.documents import Documents, batched, encode
from llmtrain.data.stream.packing import Packed
from llmtrain.data.validation.holdout import HeldOut, found_again
from llmtrain.data.validation.old_sample import draw_old_sample
from llmtrain.data.validation.sample import hash_of, scan
from llmtrain.errors import UserError
from llmtrain.tokenizer import Tokenizer, fingerprint
from llmtrain.tokenizer.round_trip import spelled_share

MAX_BYTES_PER_TOKEN = 8
READ_CHUNKS = 64  # Of a large `data.val`. Every rank reads them at every start.

Tokens = NDArray[np.int32]


def validation_sets(
    corpus: Corpus, tokenizer: Tokenizer, data: DataConfig, folder: Path, max_tokens: int
) -> dict[str, ValidationSet]:
    """One for each source of `data.val`; without it, one for each training source, of its held-out documents."""
    sets, cache = {}, Cache(data, folder)
    old_sample = any(held.old_sample for held in corpus.held_out.values())
    for name, source in (corpus.val or corpus.train).items():
        if corpus.val:
            size = MAX_BYTES_PER_TOKEN * max_tokens
            with failures.recorded(folder):
                sample = draw_old_sample(source, size) if old_sample else scan(source, size, READ_CHUNKS).sample
            documents, chosen = sample.documents, HeldOut(undivided=sample.undivided)
        else:
            chosen = _with_text(corpus.held_out[name], source)
            documents = chosen.documents
        min_tokens = source.config.min_tokens if corpus.val else 0
        chosen = replace(chosen, undivided=chosen.undivided or is_packed(documents, tokenizer))
        with blaming(source.key):
            encoded = _encoded(documents, tokenizer, cache, chosen.undivided)
            encoded = (each for each in encoded if len(each[1]) >= min_tokens)
            packed = _packed(encoded, chosen, tokenizer, data.seq_len, max_tokens)
        # Text that the tokenizer loses is not predicted, so it must not lower the bits per byte.
        text_bytes = round(packed.text_bytes * spelled_share(tokenizer, documents, source.key))
        sets[name] = replace(packed, text_bytes=text_bytes)
    return sets


def _with_text(held: HeldOut, source: Source) -> HeldOut:
    """Only the run's owner can read its held-out text. Anyone else reads it from the corpus, if they may."""
    try:
        return held if held.text.keys() >= held.locations.keys() else found_again(held, source)
    except UserError as error:
        raise UserError(
            f"The run's held-out text is missing or private, and the corpus cannot supply it. {error}\n"
            "To evaluate on other text, set data.val."
        ) from error


def _encoded(
    documents: list[Document], tokenizer: Tokenizer, cache: Cache, undivided: bool
) -> Iterator[tuple[Document, Tokens]]:
    """A batch at a time, since few may be needed, and through the cache, since every start needs them."""
    identity = fingerprint(tokenizer)
    for batch in batched(documents, chunks.CHUNK_BYTES // 2):
        key = key_of("validation", PIECE_FORMAT, identity, undivided, [hash_of(document) for document in batch])
        if (stored := cache.get(key)) is None:
            encoded = encode(batch, tokenizer, undivided=undivided)
            stored = np.concatenate([encoded.lengths, encoded.tokens]).astype("<i4").data
            cache.put(key, bytes(stored))
        lengths, tokens = np.split(np.frombuffer(stored, "<i4"), [len(batch)])
        yield from zip(batch, np.split(tokens, np.cumsum(lengths)[:-1]), strict=True)


def _packed(
    encoded: Iterator[tuple[Document, Tokens]], chosen: HeldOut, tokenizer: Tokenizer, seq_len: int, max_tokens: int
) -> ValidationSet:
    parts, text_bytes, room, before = [], 0, max_tokens, None
    for index, (document, tokens) in enumerate(encoded):
        start = 0
        if index == 0 and chosen.tail_share < 1 and hash_of(document) == chosen.hashes[0]:
            start = int(chosen.lengths_before(np.array([len(tokens)], np.int32), chosen.hashes[:1])[0])
            before = int(tokens[start - 1]) if start < len(tokens) else None
        taken = tokens[start : start + room]
        text = document if isinstance(document, str) and len(taken) == len(tokens) else tokenizer.decode(taken)
        text_bytes += len(text.encode())
        if len(taken):
            parts.append(taken)
        if (room := room - len(taken)) == 0:
            break
    if not parts:
        raise UserError("there is nothing to validate on. Add text, or lower the source's min_tokens.")
    documents = Documents(np.concatenate(parts), np.array(list(map(len, parts)), np.int32))
    packed = Packed(documents.divided(tokenizer) if chosen.undivided else documents, seq_len)
    first, *others = (row for index in range(packed.full + 2) if len((row := packed.row(index)).tokens))
    return ValidationSet([replace(first, before=before), *others], text_bytes)
