"""A bounded sample of a source, the same for every seed."""

from dataclasses import dataclass

import numpy as np
import xxhash

from llmtrain.data.formats import chunks
from llmtrain.data.formats.chunks import Document, size_of
from llmtrain.data.reading import every_chunk
from llmtrain.data.source import Source, blaming
from llmtrain.errors import UserError

SAMPLE_CHUNKS = 8
MAX_CHUNKS = 64  # Where most rows are empty, or chunks are small.


@dataclass(frozen=True)
class Sample:
    documents: list[Document]  # By rising hash, so that any stretch of them is a fair sample too.
    whole: bool  # It is all of the source.
    scale: float  # How many times larger the source is.
    undivided: bool


def hash_of(document: Document) -> int:
    return xxhash.xxh3_64_intdigest(
        document.encode() if isinstance(document, str) else document.astype("<u4").tobytes()
    )


def draw_sample(source: Source, size: int | None = None) -> Sample:
    size = size or SAMPLE_CHUNKS * chunks.CHUNK_BYTES
    documents: list[Document] = []
    gathered, stored, whole, undivided, complaint = 0, 0.0, True, False, None
    with blaming(source.key):
        for count, (chunk, whole) in enumerate(every_chunk(source), 1):  # noqa: B007
            usable = source.usable(chunk)
            documents += usable.documents
            gathered += sum(map(size_of, usable.documents))
            stored += chunk.stored_bytes
            undivided |= chunk.undivided
            complaint = complaint or next(iter(usable.bad_rows), None)
            if gathered >= size or count >= MAX_CHUNKS + size // chunks.CHUNK_BYTES:
                break
        if not documents:
            if complaint:
                raise UserError(f"no row can be used. {complaint}.")
            raise UserError(f"found no text in {source.files[0]}{' or the other files' * (len(source.files) > 1)}.")
    order = np.argsort(np.array([hash_of(document) for document in documents], np.uint64), kind="stable")
    scale = 1.0 if whole else max(1.0, source.stored_bytes / max(stored, 1))
    return Sample([documents[index] for index in order], whole, scale, undivided)


def leading(documents: list[Document], size: float) -> list[Document]:
    """The first documents, up to `size` in all. The last may be cut short."""
    taken = []
    for document in documents:
        if size <= 0:
            break
        taken.append(document[: max(1, int(len(document) * min(1.0, size / size_of(document))))])
        size -= size_of(document)
    return taken
