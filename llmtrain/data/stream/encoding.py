"""Tokenise documents on a thread pool."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmtrain.data.formats.chunks import Document, size_of
from llmtrain.data.stream.special_tokens import merge_special_tokens, strip_special_tokens
from llmtrain.errors import UserError
from llmtrain.tokenizer import Tokenizer
from llmtrain.tokenizer.long_text import PART_CHARACTERS, split_for_encoding

BATCH_CHARACTERS = 1 << 17  # Small enough to spread one chunk over all threads, and to cancel the work quickly.
MAX_THREADS = 16


class UnknownTokenIdError(UserError):
    """A token file has an id that is outside the tokenizer's vocabulary."""


@dataclass(frozen=True)
class EncodedDocuments:
    tokens: NDArray[Any]  # All documents, concatenated.
    lengths: NDArray[np.int32]

    def truncated(self, lengths: NDArray[np.int32]) -> "EncodedDocuments":
        """Cut each document to its new length, and drop those whose new length is 0."""
        if np.array_equal(lengths, self.lengths):
            return self
        run_lengths = np.stack([lengths, self.lengths - lengths], axis=1).ravel()
        keep = np.repeat(np.tile([True, False], len(lengths)), run_lengths)
        return EncodedDocuments(self.tokens[keep], lengths[lengths > 0])

    def at_least(self, length: int) -> "EncodedDocuments":
        """Keep only the documents with at least `length` tokens."""
        return self.truncated(np.where(self.lengths >= length, self.lengths, 0))

    def split_at_eos(self, tokenizer: Tokenizer) -> "EncodedDocuments":
        """Split the documents after every EOS token."""
        eos_indices = np.flatnonzero(self.tokens == tokenizer.eos_id)
        end_offsets = np.union1d(np.cumsum(self.lengths), eos_indices + 1)
        return EncodedDocuments(self.tokens, np.diff(end_offsets, prepend=0).astype(np.int32))


def tokenizer_thread_pool() -> ThreadPoolExecutor:
    """A thread pool that uses this rank's share of the node's CPU cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(MAX_THREADS, max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    return ThreadPoolExecutor(threads, thread_name_prefix="tokenise")


def start_encoding(
    documents: list[Document], tokenizer: Tokenizer, threads: Executor, *, undivided: bool = False
) -> Callable[[], EncodedDocuments]:
    """Start tokenising, and return a function that waits for the result.

    Each document ends with one EOS token. A pre-tokenised document that has only special tokens gets length 0. With
    `undivided`, the token arrays are arbitrary slices of a token file, not documents, so no EOS is appended.
    """
    parts: list[Document] = []
    first_part_indices = []  # The index of each document's first part. A long text is encoded in several parts.
    for document in documents:
        first_part_indices.append(len(parts))
        if isinstance(document, str) and len(document) > PART_CHARACTERS:
            parts += split_for_encoding(document, tokenizer)
        else:
            parts.append(document)
    batches = [threads.submit(_encode, batch, tokenizer) for batch in batched(parts, BATCH_CHARACTERS)]

    def finish() -> EncodedDocuments:
        encoded = concat_documents([batch.result() for batch in batches])
        lengths = np.add.reduceat(encoded.lengths, np.array(first_part_indices, np.int64), dtype=np.int32)
        is_text = np.array([isinstance(document, str) for document in documents], bool)
        tokens, needs_eos = encoded.tokens, is_text
        if undivided and not is_text.all():
            tokens, lengths = merge_special_tokens(tokens, lengths, tokenizer)
        elif not is_text.all():
            tokens, lengths = strip_special_tokens(tokens, lengths, ~is_text, tokenizer)
            needs_eos = is_text | (lengths > 0)
        return EncodedDocuments(np.insert(tokens, np.cumsum(lengths)[needs_eos], tokenizer.eos_id), lengths + needs_eos)

    return finish


def encode(documents: list[Document], tokenizer: Tokenizer, *, undivided: bool = False) -> EncodedDocuments:
    with tokenizer_thread_pool() as threads:
        return start_encoding(documents, tokenizer, threads, undivided=undivided)()


def batched(documents: list[Document], batch_size: int) -> Iterator[list[Document]]:
    """Group the documents into batches of about `batch_size` characters."""
    start = size = 0
    for end, document in enumerate(documents, 1):
        size += size_of(document)
        if size >= batch_size or end == len(documents):
            yield documents[start:end]
            start, size = end, 0


def concat_documents(parts: list[EncodedDocuments]) -> EncodedDocuments:
    parts = parts or [EncodedDocuments(np.zeros(0, np.int32), np.zeros(0, np.int32))]
    return EncodedDocuments(
        np.concatenate([part.tokens for part in parts]), np.concatenate([part.lengths for part in parts])
    )


def _encode(batch: list[Document], tokenizer: Tokenizer) -> EncodedDocuments:
    texts = iter(tokenizer.encode([part for part in batch if isinstance(part, str)]))
    ids = [next(texts) if isinstance(part, str) else part for part in batch]
    if pretokenised := [part for part in batch if not isinstance(part, str)]:
        _check_ids(np.concatenate(pretokenised), tokenizer)
    return EncodedDocuments(
        np.concatenate(ids, dtype=np.int32, casting="unsafe"), np.array(list(map(len, ids)), np.int32)
    )


def _check_ids(ids: NDArray[Any], tokenizer: Tokenizer) -> None:
    for token_id in (int(ids.max(initial=0)), int(ids.min(initial=0))):
        if not 0 <= token_id < tokenizer.vocab_size:
            raise UnknownTokenIdError(
                f"found the token id {token_id}, but the tokenizer has only {tokenizer.vocab_size} tokens. "
                "Set tokenizer.path to the tokenizer that made the token files."
            )
