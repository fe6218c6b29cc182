"""Find documents in a source again, by their hashes and the locations where they were last seen."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from itertools import islice

import numpy as np

from llmtrain.data.files.file import DataFile
from llmtrain.data.formats.chunks import Chunk, Document
from llmtrain.data.sources.source import Address, Source
from llmtrain.data.stream.reading import Location
from llmtrain.data.validation import old_sample
from llmtrain.data.validation.sample import hash_of
from llmtrain.storage.remote_files import in_parallel

SEARCH_CHUNKS = 512  # How much of an edited file is searched for a document that has moved.

Found = dict[int, tuple[Location, Document]]


def files_by_name(source: Source, names: Collection[str]) -> dict[str, DataFile]:
    """Those of the files that the source still has."""
    if len(source.files) == len(names) == 1:  # A lone file may have been renamed.
        return dict.fromkeys(names, source.files[0])
    return {file.name: file for file in source.files if file.name in names}


def locate(source: Source, wanted: dict[int, Location | None], files: dict[str, DataFile]) -> Found:
    """Those of the documents that are still in the files of their locations."""
    by_file: dict[DataFile, dict[int, Location]] = defaultdict(dict)
    for hash_, location in wanted.items():
        if location and (file := files.get(location.file)):
            by_file[file][hash_] = location
    found: Found = {}

    def search(file: DataFile) -> Found:
        return _among(_around(source, file, set(by_file[file].values())), by_file[file])

    for each in in_parallel(search, list(by_file)) if any(file.remote for file in by_file) else map(search, by_file):
        found |= each
    return found


def search_old_sample(source: Source, hashes: Collection[int]) -> tuple[Found, bool]:
    """Look for what 0.3.1 held out where it drew its sample. Also say whether the search covered all of the source."""
    if not hashes or not source.stored_bytes:
        return {}, True
    with closing(old_sample.in_old_order(source)) as every:
        found = _among(_by_file(source, islice(every, old_sample.most_chunks())), hashes)
        return found, len(found) == len(hashes) or next(every, None) is None


def _by_file(source: Source, chunks: Iterable[tuple[Address, Chunk, bool]]) -> Iterator[tuple[Location, Chunk]]:
    for address, chunk, _ in chunks:
        files = source.units[address.unit]
        if files and not source.is_bundle(address.unit):
            yield Location(files[0].name, address.segment, address.chunk), chunk
        elif address.chunk == 0:  # Small files are read together, and their chunk does not say which gave what.
            for file in files:
                for segment in range(len(source.file_segments(file))):
                    yield from _read(source, file, segment)


def _read(source: Source, file: DataFile, segment: int, count: int | None = None) -> Iterator[tuple[Location, Chunk]]:
    with closing(source.read_file(file, segment)) as chunks:
        yield from ((Location(file.name, segment, at), chunk) for at, chunk in enumerate(islice(chunks, count)))


def _among(chunks: Iterable[tuple[Location, Chunk]], hashes: Collection[int]) -> Found:
    found: Found = {}
    missing = set(hashes)
    for location, chunk in chunks if missing else ():
        for record in chunk.records:
            if isinstance(record, str | np.ndarray) and (hash_ := hash_of(record)) in missing:
                missing.remove(hash_)
                found[hash_] = (location, record)
        if not missing:
            break
    return found


def _around(source: Source, file: DataFile, locations: set[Location]) -> Iterator[tuple[Location, Chunk]]:
    """The chunks at these locations, and then the file's others, nearest first."""
    segments = np.arange(len(source.file_segments(file)))
    last_chunks = {location.segment: location.chunk for location in sorted(locations)}
    distances = np.full(len(segments), np.inf)
    for segment, last in last_chunks.items():
        distances = np.minimum(distances, abs(segments - segment))
        if segment < len(segments):
            yield from _read(source, file, segment, last + 1)
    nearest = np.argsort(distances, kind="stable").tolist()
    yield from islice((each for segment in nearest for each in _read(source, file, segment)), SEARCH_CHUNKS)
