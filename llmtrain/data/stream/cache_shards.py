"""A piece is a tokenised chunk."""

from collections.abc import Callable
from concurrent.futures import Executor

import msgspec
import numpy as np

from llmtrain.data.formats.chunks import Chunk
from llmtrain.data.sources.source import Source
from llmtrain.data.stream.boundaries import is_packed, with_file_edges
from llmtrain.data.stream.documents import Documents, start_encoding
from llmtrain.data.validation.holdout import HeldOut
from llmtrain.data.validation.sample import hash_of
from llmtrain.tokenizer import Tokenizer

PIECE_FORMAT = 2  # Part of every cache key: raise it when the same file would give other tokens.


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
        if held_out:
            documents = documents.shortened(held_out.kept_lengths(documents.lengths, np.frombuffer(self.hashes, "<u8")))
        if self.undivided and len(documents.tokens):  # Packed sequences are joined again, since documents span them.
            return Documents(documents.tokens, documents.lengths.sum(keepdims=True)).divided(tokenizer)
        return documents


def start_piece(chunk: Chunk, source: Source, tokenizer: Tokenizer, threads: Executor) -> Callable[[], Piece]:
    """Start tokenising, and return a function that waits for the piece: meanwhile the next chunk can be read."""
    usable = source.usable(chunk)
    documents = usable.documents
    undivided = chunk.undivided or is_packed(documents, tokenizer)
    edged = [each if isinstance(each, str) else with_file_edges(each, chunk, tokenizer) for each in documents]
    encoding = start_encoding(edged, tokenizer, threads, undivided=undivided)
    dtype = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"

    def finish() -> Piece:
        hashes = np.array([hash_of(document) for document in documents], "<u8")
        text_bytes = sum(len(document.encode()) for document in documents if isinstance(document, str))
        encoded = encoding()
        kept = encoded.lengths > 0
        return Piece(
            encoded.tokens.astype(dtype).data, dtype, encoded.lengths[kept].astype("<i4").data, hashes[kept].data,
            text_bytes, chunk.stored_bytes, usable.empty_rows, len(usable.bad_rows), chunk.last, undivided,
        )  # fmt: skip

    return finish
