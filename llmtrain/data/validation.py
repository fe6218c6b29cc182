"""The rows that the validation loss is measured on: the same for every seed and rank."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from llmtrain.config.data import DataConfig
from llmtrain.data.cache import Cache, key_of
from llmtrain.data.corpus import Corpus
from llmtrain.data.documents import Documents, batched, encode
from llmtrain.data.formats import chunks
from llmtrain.data.formats.chunks import Document
from llmtrain.data.holdout import HeldOut
from llmtrain.data.packing import Packed
from llmtrain.data.pieces import PIECE_FORMAT
from llmtrain.data.rows import ValidationSet
from llmtrain.data.sample import SAMPLE_CHUNKS, draw_sample, hash_of
from llmtrain.data.source import blaming
from llmtrain.errors import UserError
from llmtrain.tokenizer import Tokenizer, fingerprint

MAX_BYTES_PER_TOKEN = 8

Tokens = NDArray[np.int32]


def validation_sets(
    corpus: Corpus, tokenizer: Tokenizer, data: DataConfig, folder: Path, max_tokens: int
) -> dict[str, ValidationSet]:
    """One for each source of `data.val`; without it, one for each training source, of its held-out documents."""
    sets, cache = {}, Cache(data, folder)
    for name, source in (corpus.val or corpus.train).items():
        if corpus.val:
            sample = draw_sample(source, max(SAMPLE_CHUNKS * chunks.CHUNK_BYTES, MAX_BYTES_PER_TOKEN * max_tokens))
            chosen, min_tokens = HeldOut(sample.documents, undivided=sample.undivided), source.config.min_tokens
        else:
            chosen, min_tokens = corpus.held_out[name], 0
        with blaming(source.key):
            encoded = (each for each in _encoded(chosen.documents, tokenizer, cache) if len(each[1]) >= min_tokens)
            sets[name] = _packed(encoded, chosen, tokenizer, data.seq_len, max_tokens)
    return sets


def _encoded(documents: list[Document], tokenizer: Tokenizer, cache: Cache) -> Iterator[tuple[Document, Tokens]]:
    """A batch at a time, since few may be needed, and through the cache, since every start needs them."""
    identity = fingerprint(tokenizer)
    for batch in batched(documents, chunks.CHUNK_BYTES // 2):
        key = key_of("validation", PIECE_FORMAT, identity, [hash_of(document) for document in batch])
        if (stored := cache.get(key)) is None:
            encoded = encode(batch, tokenizer)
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
        if index == 0 and chosen.tail_share < 1:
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
