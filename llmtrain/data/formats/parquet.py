"""Parquet: a segment is a few small row groups or one large one, and only the documents' column is read."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any

import pyarrow.parquet as pq

from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import chunks, columns
from llmtrain.data.formats.chunks import Chunk, ReadOptions, Record


@dataclass
class _Segment:
    first_row: int
    row_groups: list[int]
    rows: int = 0
    text_bytes: int = 0


def segments(file: DataFile, options: ReadOptions) -> list[int]:
    _, _, found = _footer(file, options.text_column, chunks.CHUNK_BYTES)
    return [max(1, math.ceil(segment.text_bytes / chunks.CHUNK_BYTES)) for segment in found]


def read(file: DataFile, options: ReadOptions, segment: int) -> Iterator[Chunk]:
    metadata, names, found = _footer(file, options.text_column, chunks.CHUNK_BYTES)
    wanted = found[segment]
    rows_read = 0

    def counted(batches: Iterable[Any]) -> Iterator[Record]:
        nonlocal rows_read
        for batch in batches:
            for record in columns.records(file, batch, names, wanted.first_row + rows_read):
                rows_read += 1
                yield record
        if rows_read != wanted.rows:
            raise EOFError(f"its footer promises {wanted.rows:,} rows where it has {rows_read:,}")

    with file.open() as (content, _), columns.explained(file, "parquet"):
        # pyarrow's own threads can hang the interpreter's exit.
        batches = _open(content, metadata).iter_batches(
            columns.ROWS_AT_ONCE, wanted.row_groups, names, use_threads=False
        )
        records = counted(batches if wanted.rows else ())
        yield from chunks.cut(records, lambda: file.size * rows_read / max(1, metadata.num_rows), chunks.CHUNK_BYTES)


def _open(content: IO[bytes], metadata: Any = None) -> Any:
    """A row group can be gigabytes, so it is streamed."""
    return pq.ParquetFile(
        content, metadata=metadata, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )


@lru_cache(maxsize=32)
def _footer(file: DataFile, wanted: str, segment_bytes: int) -> tuple[Any, list[str], list[_Segment]]:
    with file.open() as (content, _), columns.explained(file, "parquet"):
        opened = _open(content)
        metadata, names = opened.metadata, columns.chosen(file, opened.schema_arrow, wanted)
        paths = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
        # The values of a list are one level down, as in input_ids.list.element.
        leaf = paths.index(
            names[0] if names[0] in paths else next(path for path in paths if path.startswith(f"{names[0]}."))
        )
        # `RowGroupMetaData.column` aborts the process on damaged metadata. Reading no rows raises an error instead.
        for index in range(metadata.num_row_groups):
            next(opened.reader.iter_batches(0, [index], [leaf], use_threads=False), None)
        found = _segments_of(metadata, leaf, segment_bytes)
        if (rows := sum(segment.rows for segment in found)) < metadata.num_rows:
            raise EOFError(f"its footer promises {metadata.num_rows:,} rows where it has {rows:,}")
    return metadata, names, found


def _segments_of(metadata: Any, leaf: int, segment_bytes: int) -> list[_Segment]:
    found = [_Segment(0, [])]
    for index in range(metadata.num_row_groups):
        group, segment = metadata.row_group(index), found[-1]
        size = group.column(leaf).total_uncompressed_size
        if segment.rows and segment.text_bytes + size > segment_bytes:
            found.append(segment := _Segment(segment.first_row + segment.rows, []))
        segment.row_groups.append(index)
        segment.rows += group.num_rows
        segment.text_bytes += size
    return found
