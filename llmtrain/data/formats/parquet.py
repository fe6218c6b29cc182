"""Read parquet files, loading only the needed columns. A segment is one large row group or several small ones."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any

import pyarrow.parquet as pq

from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import arrow, chunks
from llmtrain.data.formats.chunks import Chunk, ReadOptions, Record


@dataclass
class _Segment:
    first_row: int
    row_groups: list[int]
    rows: int = 0
    text_bytes: int = 0


def segments(file: DataFile, options: ReadOptions) -> list[int]:
    _, _, all_segments = _read_footer(file, options.text_column, chunks.CHUNK_BYTES)
    return [max(1, math.ceil(segment.text_bytes / chunks.CHUNK_BYTES)) for segment in all_segments]


def read(file: DataFile, options: ReadOptions, segment: int) -> Iterator[Chunk]:
    metadata, columns, all_segments = _read_footer(file, options.text_column, chunks.CHUNK_BYTES)
    current, rows_read = all_segments[segment], 0

    def records_of(batches: Iterable[Any]) -> Iterator[Record]:
        nonlocal rows_read
        for batch in batches:
            for record in arrow.batch_records(file, batch, columns, current.first_row + rows_read):
                rows_read += 1
                yield record
        if rows_read != current.rows:
            raise EOFError(f"its footer lists {current.rows:,} rows, but it has {rows_read:,}")

    with file.open() as (content, _), arrow.as_user_errors(file, "parquet"):
        # Do not use pyarrow's threads, which can hang the interpreter at exit.
        reader = _open(content, metadata)
        batches = reader.iter_batches(arrow.ROWS_PER_BATCH, current.row_groups, columns, use_threads=False)
        records = records_of(batches if current.rows else ())
        yield from chunks.group(records, lambda: file.size * rows_read / max(1, metadata.num_rows), chunks.CHUNK_BYTES)


def _open(content: IO[bytes], metadata: Any = None) -> Any:
    """Open a parquet file for streaming, since a single row group can be gigabytes."""
    return pq.ParquetFile(
        content, metadata=metadata, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )


@lru_cache(maxsize=32)
def _read_footer(file: DataFile, text_column: str, segment_bytes: int) -> tuple[Any, list[str], list[_Segment]]:
    """The file's metadata, the columns to read, and the segments."""
    with file.open() as (content, _), arrow.as_user_errors(file, "parquet"):
        parquet_file = _open(content)
        metadata, columns = parquet_file.metadata, arrow.columns_to_read(file, parquet_file.schema_arrow, text_column)
        name, paths = columns[0], [metadata.schema.column(index).path for index in range(metadata.num_columns)]
        # The values of a list column have a longer path, such as input_ids.list.element.
        column = paths.index(name if name in paths else next(path for path in paths if path.startswith(f"{name}.")))
        # `RowGroupMetaData.column` aborts the process on corrupt metadata. Reading zero rows raises an error instead.
        for index in range(metadata.num_row_groups):
            next(parquet_file.reader.iter_batches(0, [index], [column], use_threads=False), None)
        all_segments = _merge_row_groups(metadata, column, segment_bytes)
        if (rows := sum(segment.rows for segment in all_segments)) < metadata.num_rows:
            raise EOFError(f"its footer lists {metadata.num_rows:,} rows, but it has {rows:,}")
    return metadata, columns, all_segments


def _merge_row_groups(metadata: Any, column: int, segment_bytes: int) -> list[_Segment]:
    merged = [segment := _Segment(0, [])]
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        size = group.column(column).total_uncompressed_size
        if segment.rows and segment.text_bytes + size > segment_bytes:
            merged.append(segment := _Segment(segment.first_row + segment.rows, []))
        segment.row_groups.append(index)
        segment.rows += group.num_rows
        segment.text_bytes += size
    return merged
