"""A cache shard is one tokenised chunk, in the form in which the token cache stores it."""

from collections.abc import Callable
from concurrent.futures import Executor

import msgspec
import numpy as np

from llmtrain.data.corpus.held_out import HeldOut
from llmtrain.data.formats.chunks import Chunk
from llmtrain.data.reading.sample import hash_of
from llmtrain.data.sources.source import Source
from llmtrain.data.stream.encoding import EncodedDocuments, start_encoding
from llmtrain.data.stream.special_tokens import fix_file_ends, is_packed
from llmtrain.tokenizer import Tokenizer

SHARD_FORMAT = 2  # Part of every cache key. Raise it if the same file would give different tokens.


class CacheShard(msgspec.Struct, frozen=True):
    """One tokenised chunk. It includes held-out documents, so that runs with different validation sets can share it."""

    tokens: memoryview = memoryview(b"")
    dtype: str = "<u2"
    lengths: memoryview = memoryview(b"")  # int32, one per document.
    hashes: memoryview = memoryview(b"")  # uint64, one per document, computed before tokenising.
    text_bytes: int = 0
    stored_bytes: float = 0
    empty_rows: int = 0
    bad_rows: int = 0
    last: bool = True  # Whether this is the last chunk of its segment.
    undivided: bool = False  # Whether the tokens still have to be split into documents at EOS.

    def documents(self, tokenizer: Tokenizer, held_out: HeldOut | None = None) -> EncodedDocuments:
        documents = EncodedDocuments(np.frombuffer(self.tokens, self.dtype), np.frombuffer(self.lengths, "<i4"))
        if held_out:
            documents = documents.truncated(held_out.kept_lengths(documents.lengths, np.frombuffer(self.hashes, "<u8")))
        # A document can span several packed sequences, so join them and split at EOS.
        if self.undivided and len(documents.tokens):
            return EncodedDocuments(documents.tokens, documents.lengths.sum(keepdims=True)).split_at_eos(tokenizer)
        return documents


def start_shard(chunk: Chunk, source: Source, tokenizer: Tokenizer, threads: Executor) -> Callable[[], CacheShard]:
    """Start tokenising, and return a function that waits for the shard. Meanwhile, the next chunk can be read."""
    usable = source.usable(chunk)
    documents = usable.documents
    undivided = chunk.undivided or is_packed(documents, tokenizer)
    trimmed = [
        document if isinstance(document, str) else fix_file_ends(document, chunk, tokenizer) for document in documents
    ]
    wait_for_tokens = start_encoding(trimmed, tokenizer, threads, undivided=undivided)
    dtype = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"

    def finish() -> CacheShard:
        hashes = np.array([hash_of(document) for document in documents], "<u8")
        text_bytes = sum(len(document.encode()) for document in documents if isinstance(document, str))
        encoded = wait_for_tokens()
        nonempty = encoded.lengths > 0
        return CacheShard(
            tokens=encoded.tokens.astype(dtype).data,
            dtype=dtype,
            lengths=encoded.lengths[nonempty].astype("<i4").data,
            hashes=hashes[nonempty].data,
            text_bytes=text_bytes,
            stored_bytes=chunk.stored_bytes,
            empty_rows=usable.empty_rows,
            bad_rows=len(usable.bad_rows),
            last=chunk.last,
            undivided=undivided,
        )

    return finish
