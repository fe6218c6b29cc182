"""Support for runs saved in run format 1, which llmtrain wrote up to version 0.3.1.

The file listing, the data position and the held-out file are converted to the current format when they are loaded. Such
runs also keep the old sampling method, because it chose their validation text.
"""

from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import closing
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from llmtrain.data.formats import chunks, format_by_name, format_for
from llmtrain.data.formats.chunks import Chunk, Document, size_of
from llmtrain.data.formats.text import split_at_separators
from llmtrain.data.reading.chunk_reader import ChunkLocation, read_in_order
from llmtrain.data.reading.locate import FoundDocuments, find_in_chunks, read_segment
from llmtrain.data.reading.order import ChunkOrder, EpochCursor, original_segment_count
from llmtrain.data.reading.sample import SAMPLE_CHUNKS, Sample, hash_of, hashes_of
from llmtrain.data.sources.source import ChunkAddress, Source, prefix_errors

MAX_EXTRA_CHUNKS = 64  # The sampler reads up to this many extra chunks if most rows are empty or the chunks are small.
MAX_GUESSED_SEGMENTS = 512


def upgrade_listing(listing: dict[str, Any]) -> dict[str, Any]:
    """Add the fields that format 1 lacks: the amendments, and the base folder of a relative path."""
    for source in (*listing["train"].values(), *listing["val"].values()):
        name, location, *_ = source["files"][0]
        # File names are relative to a root folder, such as /home/me/data/web for the path data/web. Removing the part
        # that the root shares with the source's path leaves the base folder, /home/me.
        root, path = Path(location.removesuffix(name)).parts, Path(source["settings"]["path"]).parts
        overlap = max(count for count in range(len(path) + 1) if root[len(root) - count :] == path[:count])
        source |= {"amendments": [], "start_folder": str(Path(*root[: len(root) - overlap]))}
    return listing | {"amendments": []}


def upgrade_position(position: dict[str, Any]) -> dict[str, Any]:
    """Mark the segment counts, which format 1 lacks, as unknown. `recover_segment_counts` fills them in later."""
    position = deepcopy(position)
    for source in position["cursors"].values():
        source["mark"]["place"]["counts"] = None
    return position


def recover_segment_counts(cursor: EpochCursor, order: ChunkOrder, source: Source) -> EpochCursor:
    """Fill in the cursor's segment counts by counting the segments in the files.

    If a file has changed, its old count is unknown. Search for a count that is consistent with the cursor's open
    segments.
    """
    units, amended = order.units_in_progress(cursor), source.amended_units(0)
    counts = order.count_segments([unit for unit in units if unit not in amended])
    unknown_units = [unit for unit in units if unit in amended]
    estimates = {unit: original_segment_count(source, unit) for unit in unknown_units}
    if not unknown_units or not cursor.started:
        return order.with_segment_counts(cursor, counts | estimates)
    group_units = order.units_of(cursor.group)
    open_segments = [address for address in cursor.open if address.unit in group_units]
    unread_segments = [address for address in open_segments if address.chunk == 0]
    other_guesses = (dict.fromkeys(unknown_units, count) for count in range(1, MAX_GUESSED_SEGMENTS))
    for guess in (estimates, order.count_segments(unknown_units), *other_guesses):
        segments = order.shuffled_segments(cursor.group, counts | guess)
        started_segments = segments[: cursor.started]
        all_started = all(address._replace(chunk=0) in started_segments for address in open_segments)
        if (
            all_started
            and started_segments[len(started_segments) - len(unread_segments) :] == unread_segments
            and cursor.started < len(segments)
        ):
            return order.with_segment_counts(cursor, counts | guess)
    # No guess fits, so restart the group.
    from_earlier_groups = tuple(address for address in cursor.open if address.unit not in group_units)
    return order.with_segment_counts(EpochCursor(cursor.group, 0, from_earlier_groups), counts | estimates)


def upgrade_held_out(
    saved: dict[str, Any], text: dict[int, Document], source: Source
) -> tuple[dict[str, Any], dict[int, Document]]:
    """Convert a format 1 held-out file, which has only text. Return a locations file entry and the text by hash."""
    hashes, tail_fraction = list(text), saved["tail_share"]
    has_text_files = any(format_by_name(file.name, source.options) == "text" for file in source.files)
    if source.options.text_split == "file" and has_text_files:
        complete_hashes = hashes[1:] if tail_fraction < 1 else hashes
        documents, tail_fraction = _split_at_separators(list(text.values()), tail_fraction)
        text = {hash_of(document): document for document in documents}
        hashes = list(dict.fromkeys([*text, *complete_hashes]))
    entry = {
        "hashes": hashes,
        "locations": [(hash_, None) for hash_ in text],
        "versions": {},
        "tail_share": tail_fraction,
        "all_tails": False,
        "undivided": saved["undivided"],
        "old_sample": True,
    }
    return entry, text


def _split_at_separators(documents: list[Document], tail_fraction: float) -> tuple[list[Document], float]:
    """Split held-out documents at separators such as `<|endoftext|>`, which format 1 ignored in text files."""
    parts = [list[Document](split_at_separators(text)) if isinstance(text, str) else [text] for text in documents]
    if tail_fraction < 1 and len(parts[0]) > 1:  # Keep only those parts of the first document that are in its tail.
        tail_length = tail_fraction * len(documents[0])
        count = int(np.searchsorted(np.cumsum([len(part) for part in reversed(parts[0])]), tail_length))
        tail_fraction = 1.0 if count else min(1.0, tail_length / len(parts[0][-1]))
        parts[0] = parts[0][-max(1, count) :]
    return [part for document_parts in parts for part in document_parts], tail_fraction


def draw_sample(source: Source, size: int = 0) -> Sample:
    """Format 1's sampler, which takes the source's first chunks in a fixed shuffled order."""
    size = max(size, SAMPLE_CHUNKS * chunks.CHUNK_BYTES)
    documents: list[Document] = []
    sampled_size, stored_bytes, complete, undivided = 0, 0.0, True, False
    with prefix_errors(source.key):
        for _, chunk, complete in islice(_in_sample_order(source), _max_chunks(size)):  # noqa: B007
            usable = source.usable(chunk).documents
            documents += usable
            sampled_size += sum(map(size_of, usable))
            stored_bytes += chunk.stored_bytes
            undivided |= chunk.undivided
            if sampled_size >= size:
                break
    scale = 1.0 if complete else max(1.0, source.stored_bytes / max(stored_bytes, 1))
    by_hash = [documents[index] for index in np.argsort(hashes_of(documents), kind="stable")]
    return Sample(by_hash, complete, scale, undivided)


def search_sample(source: Source, hashes: Collection[int]) -> tuple[FoundDocuments, bool]:
    """Search the chunks that `draw_sample` reads for held-out documents that have no recorded location.

    Also return whether the search is conclusive: it either found every document or read the whole source.
    """
    if not hashes or not source.stored_bytes:
        return {}, True
    with closing(_in_sample_order(source)) as all_chunks:
        documents = find_in_chunks(_with_locations(source, islice(all_chunks, _max_chunks())), hashes)
        return documents, len(documents) == len(hashes) or next(all_chunks, None) is None


def is_sample_order_known(source: Source) -> bool:
    """Whether format 1's sample order can still be reproduced.

    The order is lost once a parquet file or a JSON array has changed, because the old segment count of such a file
    cannot be derived from its old size.
    """
    return not any(
        format_for(amendment.old, source.options) == "parquet" or amendment.old.name.lower().endswith(".json")
        for amendment in source.amendments
    )


def _max_chunks(size: int = 0) -> int:
    return MAX_EXTRA_CHUNKS + max(SAMPLE_CHUNKS, size // chunks.CHUNK_BYTES)


def _in_sample_order(source: Source) -> Generator[tuple[ChunkAddress, Chunk, bool], None, None]:
    return read_in_order(source, _OrderBeforeAmendments(source, "sample"))


def _with_locations(
    source: Source, addressed_chunks: Iterable[tuple[ChunkAddress, Chunk, bool]]
) -> Iterator[tuple[ChunkLocation, Chunk]]:
    for address, chunk, _ in addressed_chunks:
        files = source.units[address.unit]
        if files and not source.is_bundle(address.unit):
            yield ChunkLocation(files[0].name, address.segment, address.chunk), chunk
        # A bundle of small files does not record which file a document is from, so read each file separately.
        elif address.chunk == 0:
            for file in files:
                for segment in range(len(source.file_segments(file))):
                    yield from read_segment(source, file, segment)


class _OrderBeforeAmendments(ChunkOrder):
    """A chunk order that keeps a changed file's original segment count.

    A new count would reshuffle the other files in its group.
    """

    def count_segments(self, units: list[int]) -> dict[int, int]:
        amended = self._source.amended_units(0).keys() & units
        counts = super().count_segments([unit for unit in units if unit not in amended])
        return counts | {unit: original_segment_count(self._source, unit) for unit in amended}
