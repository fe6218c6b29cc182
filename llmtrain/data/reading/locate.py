"""Find documents in a source by their hashes, starting from the chunks where they were last seen."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from itertools import islice

import numpy as np

from llmtrain.data.files.file import DataFile
from llmtrain.data.formats.chunks import Chunk, Document
from llmtrain.data.reading.chunk_reader import ChunkLocation
from llmtrain.data.reading.sample import hash_of
from llmtrain.data.sources.source import Source
from llmtrain.runtime.background import in_parallel

SEARCH_CHUNKS = 512  # Maximum number of chunks to search when a document has moved within an edited file.

FoundDocuments = dict[int, tuple[ChunkLocation, Document]]  # By hash.


def files_by_name(source: Source, names: Collection[str]) -> dict[str, DataFile]:
    """Look up these files in the source, leaving out any that it no longer has."""
    if len(source.files) == len(names) == 1:  # The only file of a source may have been renamed.
        return dict.fromkeys(names, source.files[0])
    return {file.name: file for file in source.files if file.name in names}


def locate(source: Source, wanted: dict[int, ChunkLocation | None], files: dict[str, DataFile]) -> FoundDocuments:
    """Search for each document in the file where it was last seen, and return those that are still there."""
    by_file: dict[DataFile, dict[int, ChunkLocation]] = defaultdict(dict)
    for hash_, location in wanted.items():
        if location and (file := files.get(location.file)):
            by_file[file][hash_] = location
    documents: FoundDocuments = {}

    def search(file: DataFile) -> FoundDocuments:
        return find_in_chunks(_chunks_near(source, file, set(by_file[file].values())), by_file[file])

    is_remote = any(file.remote for file in by_file)
    for file_documents in in_parallel(search, list(by_file)) if is_remote else map(search, by_file):
        documents |= file_documents
    return documents


def read_segment(
    source: Source, file: DataFile, segment: int, count: int | None = None
) -> Iterator[tuple[ChunkLocation, Chunk]]:
    """The first `count` chunks of a segment, or all of them, with their locations."""
    with closing(source.read_file(file, segment)) as chunks:
        yield from (
            (ChunkLocation(file.name, segment, index), chunk) for index, chunk in enumerate(islice(chunks, count))
        )


def find_in_chunks(chunks: Iterable[tuple[ChunkLocation, Chunk]], hashes: Collection[int]) -> FoundDocuments:
    """Find the documents with these hashes, and stop reading as soon as all are found."""
    documents: FoundDocuments = {}
    missing = set(hashes)
    for location, chunk in chunks if missing else ():
        for record in chunk.records:
            if isinstance(record, str | np.ndarray) and (hash_ := hash_of(record)) in missing:
                missing.remove(hash_)
                documents[hash_] = (location, record)
        if not missing:
            break
    return documents


def _chunks_near(
    source: Source, file: DataFile, locations: set[ChunkLocation]
) -> Iterator[tuple[ChunkLocation, Chunk]]:
    """The chunks at these locations, then the file's other chunks, nearest first."""
    segments = np.arange(len(source.file_segments(file)))
    last_chunks = {location.segment: location.chunk for location in sorted(locations)}
    distances = np.full(len(segments), np.inf)
    for segment, last in last_chunks.items():
        distances = np.minimum(distances, abs(segments - segment))
        if segment < len(segments):
            yield from read_segment(source, file, segment, last + 1)
    nearest = np.argsort(distances, kind="stable").tolist()
    yield from islice((entry for segment in nearest for entry in read_segment(source, file, segment)), SEARCH_CHUNKS)
