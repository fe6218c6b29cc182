"""A piece is a tokenised chunk."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from llmtrain.data.formats.chunks import Chunk, Document, size_of
from llmtrain.data.holdout import HeldOut
from llmtrain.data.sample import hash_of
from llmtrain.data.source import Source
from llmtrain.errors import UserError
from llmtrain.tokenizer import Tokenizer

BATCH_CHARACTERS = 1 << 17  # Small enough to spread a chunk over the threads, and to stop them quickly.
MAX_THREADS = 16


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
        """With a document ending at each end or start token too."""
        marks = np.flatnonzero((self.tokens == tokenizer.eos_id) | (self.tokens == tokenizer.bos_id))
        ends = np.union1d(np.cumsum(self.lengths), marks + 1)
        return Documents(self.tokens, np.diff(ends, prepend=0).astype(np.int32))


class Piece(msgspec.Struct, frozen=True):
    """It holds the held-out documents too, so that runs with different validation sets share it."""

    tokens: memoryview = memoryview(b"")
    dtype: str = "<u2"
    lengths: memoryview = memoryview(b"")
    hashes: memoryview = memoryview(b"")
    text_bytes: int = 0
    stored_bytes: float = 0
    empty_rows: int = 0
    bad_rows: int = 0
    last: bool = True
    undivided: bool = False

    def documents(self, tokenizer: Tokenizer, held_out: HeldOut | None = None) -> Documents:
        documents = Documents(np.frombuffer(self.tokens, self.dtype), np.frombuffer(self.lengths, "<i4"))
        if held_out and held_out.documents:
            documents = documents.shortened(held_out.kept_lengths(documents.lengths, np.frombuffer(self.hashes, "<u8")))
        return documents.divided(tokenizer) if self.undivided else documents


def tokenising_threads() -> ThreadPoolExecutor:
    """This process's share of the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(MAX_THREADS, max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    return ThreadPoolExecutor(threads, thread_name_prefix="tokenise")


def start_piece(chunk: Chunk, source: Source, tokenizer: Tokenizer, threads: Executor) -> Callable[[], Piece]:
    """Start tokenising, and return a function that waits for the piece: meanwhile the next chunk can be read."""
    usable = source.usable(chunk)
    documents = usable.documents
    batches = [threads.submit(encode, batch, tokenizer) for batch in batched(documents)]
    dtype = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"

    def finish() -> Piece:
        hashes = np.array([hash_of(document) for document in documents], "<u8")
        text_bytes = sum(len(document.encode()) for document in documents if isinstance(document, str))
        encoded = joined([batch.result() for batch in batches])
        return Piece(
            encoded.tokens.astype(dtype).data, dtype, encoded.lengths.astype("<i4").data, hashes.data, text_bytes,
            chunk.stored_bytes, usable.empty_rows, len(usable.bad_rows), chunk.last, chunk.undivided,
        )  # fmt: skip

    return finish


def batched(documents: list[Document]) -> Iterator[list[Document]]:
    start = size = 0
    for end, document in enumerate(documents, 1):
        size += size_of(document)
        if size >= BATCH_CHARACTERS or end == len(documents):
            yield documents[start:end]
            start, size = end, 0


def encode(documents: list[Document], tokenizer: Tokenizer) -> Documents:
    """A text gets an end token. What was tokenised already stays as it is."""
    texts = iter(tokenizer.encode([document for document in documents if isinstance(document, str)]))
    end = np.array([tokenizer.eos_id], np.int32)
    parts: list[NDArray[Any]] = []
    lengths = []
    for document in documents:
        ids = (next(texts), end) if isinstance(document, str) else (_checked(document, tokenizer),)
        parts += ids
        lengths.append(sum(map(len, ids)))
    return Documents(np.concatenate([end[:0], *parts], dtype=np.int32, casting="unsafe"), np.array(lengths, np.int32))


def encode_all(documents: list[Document], tokenizer: Tokenizer) -> Documents:
    with tokenising_threads() as threads:
        return joined(list(threads.map(lambda batch: encode(batch, tokenizer), batched(documents))))


def joined(parts: list[Documents]) -> Documents:
    parts = parts or [Documents(np.zeros(0, np.int32), np.zeros(0, np.int32))]
    return Documents(np.concatenate([part.tokens for part in parts]), np.concatenate([part.lengths for part in parts]))


class ForeignIdError(UserError):
    """A token file holds an id that the tokenizer lacks."""


def _checked(ids: NDArray[Any], tokenizer: Tokenizer) -> NDArray[Any]:
    for extreme in (int(ids.max()), int(ids.min())):
        if not 0 <= extreme < tokenizer.vocab_size:
            raise ForeignIdError(
                f"a token file holds the id {extreme:,}, and the tokenizer has {tokenizer.vocab_size:,} tokens. "
                "Set tokenizer.path to the one that made the file."
            )
    return ids
