"""Tokenised documents, and how texts become them."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmtrain.data.formats.chunks import Document, size_of
from llmtrain.data.stream.boundaries import with_end_tokens_only, without_outer_markers
from llmtrain.errors import UserError
from llmtrain.tokenizer import Tokenizer
from llmtrain.tokenizer.long_text import PART_CHARACTERS, split_for_encoding

BATCH_CHARACTERS = 1 << 17  # Small enough to spread a chunk over the threads, and to stop them quickly.
MAX_THREADS = 16


class ForeignIdError(UserError):
    """A token file holds an id that the tokenizer lacks."""


@dataclass(frozen=True)
class Documents:
    tokens: NDArray[Any]  # End to end.
    lengths: NDArray[np.int32]

    def shortened(self, lengths: NDArray[np.int32]) -> "Documents":
        """The start of each document. One shortened to nothing is gone."""
        if np.array_equal(lengths, self.lengths):
            return self
        runs = np.stack([lengths, self.lengths - lengths], axis=1).ravel()
        return Documents(self.tokens[np.repeat(np.tile([True, False], len(lengths)), runs)], lengths[lengths > 0])

    def at_least(self, length: int) -> "Documents":
        return self.shortened(np.where(self.lengths >= length, self.lengths, 0))

    def divided(self, tokenizer: Tokenizer) -> "Documents":
        """With a document ending at each end token too."""
        marks = np.flatnonzero(self.tokens == tokenizer.eos_id)
        ends = np.union1d(np.cumsum(self.lengths), marks + 1)
        return Documents(self.tokens, np.diff(ends, prepend=0).astype(np.int32))


def tokenising_threads() -> ThreadPoolExecutor:
    """This process's share of the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(MAX_THREADS, max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    return ThreadPoolExecutor(threads, thread_name_prefix="tokenise")


def start_encoding(
    documents: list[Document], tokenizer: Tokenizer, threads: Executor, *, undivided: bool = False
) -> Callable[[], Documents]:
    """Return a function that waits for the result, which has a length for each document: 0 for ids with no text.

    Each document ends with one end token. `undivided` ids are not whole documents, so they get none of their own.
    """
    parts: list[Document] = []
    first_parts = []
    for document in documents:
        first_parts.append(len(parts))
        if isinstance(document, str) and len(document) > PART_CHARACTERS:
            parts += split_for_encoding(document, tokenizer)
        else:
            parts.append(document)
    batches = [threads.submit(_encode, batch, tokenizer) for batch in batched(parts, BATCH_CHARACTERS)]

    def finish() -> Documents:
        encoded = joined([batch.result() for batch in batches])
        lengths = np.add.reduceat(encoded.lengths, np.array(first_parts, np.int64), dtype=np.int32)
        texts = np.array([isinstance(document, str) for document in documents], bool)
        tokens, ended = encoded.tokens, texts
        if undivided and not texts.all():
            tokens, lengths = with_end_tokens_only(tokens, lengths, tokenizer)
        elif not texts.all():
            tokens, lengths = without_outer_markers(tokens, lengths, ~texts, tokenizer)
            ended = texts | (lengths > 0)
        return Documents(np.insert(tokens, np.cumsum(lengths)[ended], tokenizer.eos_id), lengths + ended)

    return finish


def encode(documents: list[Document], tokenizer: Tokenizer, *, undivided: bool = False) -> Documents:
    with tokenising_threads() as threads:
        return start_encoding(documents, tokenizer, threads, undivided=undivided)()


def batched(documents: list[Document], batch_size: int) -> Iterator[list[Document]]:
    start = size = 0
    for end, document in enumerate(documents, 1):
        size += size_of(document)
        if size >= batch_size or end == len(documents):
            yield documents[start:end]
            start, size = end, 0


def joined(parts: list[Documents]) -> Documents:
    parts = parts or [Documents(np.zeros(0, np.int32), np.zeros(0, np.int32))]
    return Documents(np.concatenate([part.tokens for part in parts]), np.concatenate([part.lengths for part in parts]))


def _encode(batch: list[Document], tokenizer: Tokenizer) -> Documents:
    texts = iter(tokenizer.encode([part for part in batch if isinstance(part, str)]))
    ids = [next(texts) if isinstance(part, str) else part for part in batch]
    if pretokenised := [part for part in batch if not isinstance(part, str)]:
        _require_known(np.concatenate(pretokenised), tokenizer)
    return Documents(np.concatenate(ids, dtype=np.int32, casting="unsafe"), np.array(list(map(len, ids)), np.int32))


def _require_known(ids: NDArray[Any], tokenizer: Tokenizer) -> None:
    for extreme in (int(ids.max(initial=0)), int(ids.min(initial=0))):
        if not 0 <= extreme < tokenizer.vocab_size:
            raise ForeignIdError(
                f"found the token id {extreme}, and the tokenizer has {tokenizer.vocab_size} tokens. "
                "Set tokenizer.path to the one that made the token files."
            )
