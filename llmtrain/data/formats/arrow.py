"""Read Arrow streams (written by `save_to_disk`) and Arrow files (Feather). `parquet.py` reuses the batch code."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import chunks
from llmtrain.data.formats.chunks import BadRow, Chunk, ReadOptions, Record
from llmtrain.data.formats.columns import MASK_COLUMN, ColumnError, find_column, may_hold_ids, without_padding
from llmtrain.errors import UserError

ROWS_PER_BATCH = 128
TEXT_TYPES = {"string", "large_string", "string_view", "binary", "large_binary", "binary_view", "null"}
LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def segments(file: DataFile, options: ReadOptions) -> list[int]:
    return [chunks.estimated_chunks(file)]


def read(file: DataFile, options: ReadOptions, segment: int) -> Iterator[Chunk]:
    stored_bytes_read = 0.0

    with file.open() as (content, stored), as_user_errors(file, "Arrow"):
        ipc_options = pa.ipc.IpcReadOptions(use_threads=False)
        is_feather = content.read(6) == b"ARROW1"
        content.seek(0)
        if is_feather:
            reader = pa.ipc.open_file(content, options=ipc_options)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(content, options=ipc_options)
        columns = columns_to_read(file, reader.schema, options.text_column)

        def records() -> Iterator[Record]:
            nonlocal stored_bytes_read
            rows = 0
            for batch in batches:
                bytes_per_row = (stored.tell() - stored_bytes_read) / max(1, batch.num_rows)
                for record in batch_records(file, batch, columns, rows):
                    stored_bytes_read += bytes_per_row
                    yield record
                rows += batch.num_rows

        yield from chunks.group(records(), lambda: stored_bytes_read, chunks.CHUNK_BYTES)


@contextmanager
def as_user_errors(file: DataFile, format: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, UnicodeDecodeError, MemoryError) as error:
        raise UserError(f"{file} is not a complete {format} file ({error}). Download or copy it again.") from error


def columns_to_read(file: DataFile, schema: Any, text_column: str) -> list[str]:
    """Either the text column, or the column of token ids followed by their attention mask, if there is one."""
    try:
        column = find_column(text_column, tuple(schema.names))
    except ColumnError as error:
        raise UserError(f"{file}: {error.problem}. {error.fix}.") from error
    dtype = schema.field(column).type
    if isinstance(dtype, LIST_TYPES) and pa.types.is_integer(dtype.value_type) and may_hold_ids(column):
        has_mask = schema.names.count(MASK_COLUMN) == 1 and isinstance(schema.field(MASK_COLUMN).type, LIST_TYPES)
        return [column, MASK_COLUMN] if has_mask and column != MASK_COLUMN else [column]
    if str(dtype.value_type if pa.types.is_dictionary(dtype) else dtype) not in TEXT_TYPES:
        raise UserError(f"{file}: '{column}' holds {dtype}. Set data.text_column to a column of text or token ids.")
    return [column]


def batch_records(file: DataFile, batch: Any, columns: list[str], first_row: int) -> Iterator[Record]:
    """The rows of a record batch. `columns` comes from `columns_to_read`."""
    convert = _ids if isinstance(batch[columns[0]].type, LIST_TYPES) else _texts
    for start in range(0, batch.num_rows, ROWS_PER_BATCH):
        yield from convert(file, first_row + start, *(batch[name].slice(start, ROWS_PER_BATCH) for name in columns))


def _ids(file: DataFile, first_row: int, cells: Any, masks: Any = None) -> Iterator[Record]:
    cells.validate(full=True)
    if masks is not None:
        masks.validate(full=True)
    for index, cell in enumerate(cells):
        where = partial("row {}".format, first_row + index + 1)
        mask = None if masks is None else masks[index].values
        if (values := cell.values) is None:
            yield None
        elif values.null_count:
            yield BadRow(file, where, "a token id is null")
        else:
            yield without_padding(file, where, values.to_numpy(), None if mask is None else np.asarray(mask))


def _texts(file: DataFile, first_row: int, cells: Any) -> Iterator[Record]:
    cells = cells.cast(pa.large_binary())  # Writers do not check that a string column holds UTF-8.
    cells.validate(full=True)  # A corrupt offset would otherwise crash the process.
    for row, content in enumerate(cells.to_pylist(), first_row + 1):
        if content and len(content) > chunks.MAX_DOCUMENT_BYTES:
            raise chunks.too_large(file, f"row {row}")
        try:
            yield content.decode() if content else None
        except UnicodeDecodeError:
            yield chunks.not_utf8(file, partial("row {}".format, row))
