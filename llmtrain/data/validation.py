"""The rows that the validation loss is measured on: the same for every seed and rank."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from llmtrain.config.data import DataConfig
from llmtrain.data.corpus import Corpus
from llmtrain.data.documents import Documents, batched, encode, joined
from llmtrain.data.formats import chunks
from llmtrain.data.formats.chunks import Document
from llmtrain.data.holdout import HeldOut
from llmtrain.data.packing import Packed
from llmtrain.data.rows import ValidationSet
from llmtrain.data.sample import SAMPLE_CHUNKS, draw_sample
from llmtrain.data.source import Source, blaming
from llmtrain.errors import UserError
from llmtrain.tokenizer import Tokenizer

MAX_BYTES_PER_TOKEN = 8

Tokens = NDArray[np.int32]


def validation_sets(
    corpus: Corpus, tokenizer: Tokenizer, data: DataConfig, folder: Path, max_tokens: int
) -> dict[str, ValidationSet]:
    """One for each source of `data.val`; without it, one for each training source, of its held-out documents."""
    if corpus.val:
        return {
            name: validation_set(source, tokenizer, data.seq_len, max_tokens) for name, source in corpus.val.items()
        }
    return {
        name: _packed(corpus.train[name].key, held_out, 0, tokenizer, data.seq_len, max_tokens)
        for name, held_out in corpus.held_out.items()
    }


def validation_set(source: Source, tokenizer: Tokenizer, seq_len: int, max_tokens: int) -> ValidationSet:
    sample = draw_sample(source, max(SAMPLE_CHUNKS * chunks.CHUNK_BYTES, MAX_BYTES_PER_TOKEN * max_tokens))
    everything = HeldOut(sample.documents, undivided=sample.undivided)
    return _packed(source.key, everything, source.config.min_tokens, tokenizer, seq_len, max_tokens)


def _packed(
    key: str, held_out: HeldOut, min_tokens: int, tokenizer: Tokenizer, seq_len: int, max_tokens: int
) -> ValidationSet:
    parts, text_bytes, room, before = [], 0, max_tokens, None
    with blaming(key):
        for index, (document, tokens) in enumerate(_encoded(held_out.documents, min_tokens, tokenizer)):
            start = 0
            if index == 0 and held_out.tail_share < 1:
                start = int(held_out.kept_lengths(np.array([len(tokens)], np.int32), held_out.hashes[:1])[0])
                before = int(tokens[start - 1]) if start < len(tokens) else None
            taken = tokens[start : start + room]
            whole = isinstance(document, str) and len(taken) == len(tokens)
            text_bytes += len((str(document) if whole else tokenizer.decode(taken)).encode())
            if len(taken):
                parts.append(Documents(taken, np.array([len(taken)], np.int32)))
            if (room := room - len(taken)) <= 0:
                break
        if not parts:
            raise UserError("there is nothing to validate on. Add text, or lower the source's min_tokens.")
    documents = joined(parts)
    packed = Packed(documents.divided(tokenizer) if held_out.undivided else documents, seq_len)
    first, *others = (row for index in range(packed.full + 2) if len((row := packed.row(index)).tokens))
    return ValidationSet([replace(first, before=before), *others], text_bytes)


def _encoded(documents: list[Document], min_tokens: int, tokenizer: Tokenizer) -> Iterator[tuple[Document, Tokens]]:
    for batch in batched(documents, chunks.CHUNK_BYTES // 4):
        encoded = encode(batch, tokenizer)
        for document, tokens in zip(batch, np.split(encoded.tokens, np.cumsum(encoded.lengths)[:-1]), strict=True):
            if len(tokens) >= min_tokens:
                yield document, tokens
