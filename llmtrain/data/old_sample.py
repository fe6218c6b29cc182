"""The sample as llmtrain drew it up to 0.3.1. Runs begun then keep their validation text, which came from it."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice

import numpy as np

from llmtrain.data.formats import chunks
from llmtrain.data.formats.chunks import Chunk, Document, size_of
from llmtrain.data.reading import Location, addressed_chunks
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
    """Every chunk that such a sample can have come from, in the order that it was drawn."""
    for address, chunk, _ in islice(addressed_chunks(source), MAX_EXTRA_CHUNKS + SAMPLE_CHUNKS):
        files = source.units[address.unit]
        if files and not source.is_bundle(address.unit):
            yield Location(files[0].name, address.segment, address.chunk), chunk
        elif address.chunk == 0:  # Small files are read together, and their chunk does not say which gave what.
            for file in files:
                for segment in range(len(source.file_segments(file))):
                    with closing(source.read_file(file, segment)) as own:
                        yield from ((Location(file.name, segment, index), each) for index, each in enumerate(own))
