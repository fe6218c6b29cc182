"""The sample as llmtrain drew it up to 0.3.1. Runs begun then keep their validation text, which came from it."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice

import numpy as np

from llmtrain.data.formats import chunks, reader_for
from llmtrain.data.formats.chunks import Chunk, Document, size_of
from llmtrain.data.reading import Location, addressed_chunks, read_segment
from llmtrain.data.sample import SAMPLE_CHUNKS, Sample, hashes_of
from llmtrain.data.source import Source, blaming

MAX_EXTRA_CHUNKS = 64  # Where most rows are empty, or chunks are small.


def draw_old_sample(source: Source, size: int = 0) -> Sample:
    size = max(size, SAMPLE_CHUNKS * chunks.CHUNK_BYTES)
    documents: list[Document] = []
    gathered, stored, whole, undivided = 0, 0.0, True, False
    with blaming(source.key):
        for _, chunk, whole in islice(addressed_chunks(source), MAX_EXTRA_CHUNKS + size // chunks.CHUNK_BYTES):  # noqa: B007
            usable = source.usable(chunk).documents
            documents += usable
            gathered += sum(map(size_of, usable))
            stored += chunk.stored_bytes
            undivided |= chunk.undivided
            if gathered >= size:
                break
    scale = 1.0 if whole else max(1.0, source.stored_bytes / max(stored, 1))
    return Sample([documents[at] for at in np.argsort(hashes_of(documents), kind="stable")], whole, scale, undivided)


def old_sample_chunks(source: Source) -> Iterator[tuple[Location, Chunk]]:
    """Every chunk that such a sample can have come from, first things first."""
    for address, chunk, _ in islice(addressed_chunks(source), MAX_EXTRA_CHUNKS + SAMPLE_CHUNKS):
        files = source.units[address.unit]
        if len(files) == 1:
            yield Location(files[0].name, address.segment, address.chunk), chunk
        elif address.chunk == 0:  # Small files are read together, and their chunk does not say which gave what.
            for file in files:
                for segment in range(len(reader_for(file, source.options).segments(file, source.options))):
                    with closing(read_segment(source, file, segment)) as own:
                        yield from ((Location(file.name, segment, index), each) for index, each in enumerate(own))
