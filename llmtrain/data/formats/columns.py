"""What parquet and Arrow share: taking the column of text or token ids out of record batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import chunks
from llmtrain.data.formats.chunks import BadRow, Record
from llmtrain.data.formats.column_names import MASK_COLUMN, ColumnError, find_column, may_hold_ids
from llmtrain.data.formats.ids import unpadded
from llmtrain.errors import UserError

ROWS_AT_ONCE = 128
TEXT_TYPES = {"string", "large_string", "string_view", "binary", "large_binary", "binary_view", "null"}


@contextmanager
def explained(file: DataFile, kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, UnicodeDecodeError, MemoryError) as error:
        raise UserError(f"{file} is not a complete {kind} file ({error}). Fetch it again.") from error


def chosen(file: DataFile, schema: Any, wanted: str) -> list[str]:
    """The columns to read: that of the text; or that of the ids, and their attention mask if there is one."""
    try:
        column = find_column(wanted, tuple(schema.names))
    except ColumnError as error:
        raise UserError(f"{file}: {error.problem}. {error.fix}.") from error
    kind = schema.field(column).type
    if _holds_integers(kind) and may_hold_ids(column):
        masked = schema.names.count(MASK_COLUMN) == 1 and _is_list(schema.field(MASK_COLUMN).type)
        return [column, MASK_COLUMN] if masked and column != MASK_COLUMN else [column]
    if str(kind.value_type if pa.types.is_dictionary(kind) else kind) not in TEXT_TYPES:
        raise UserError(f"{file}: '{column}' holds {kind}. Set data.text_column to a column of text or token ids.")
    return [column]


def records(file: DataFile, batch: Any, names: list[str], first_row: int) -> Iterator[Record]:
    """The rows of a record batch. `names` are from `chosen`."""
    read = _ids if _is_list(batch[names[0]].type) else _texts
    for start in range(0, batch.num_rows, ROWS_AT_ONCE):
        yield from read(file, first_row + start, *(batch[name].slice(start, ROWS_AT_ONCE) for name in names))


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _holds_integers(kind: Any) -> bool:
    return _is_list(kind) and pa.types.is_integer(kind.value_type)


def _ids(file: DataFile, row: int, cells: Any, masks: Any = None) -> Iterator[Record]:
    cells.validate(full=True)
    if masks is not None:
        masks.validate(full=True)
    for index, cell in enumerate(cells):
        place = partial("row {}".format, row + index + 1)
        mask = None if masks is None else masks[index].values
        if (values := cell.values) is None:
            yield None
        elif values.null_count:
            yield BadRow(file, place, "a token id is null")
        else:
            yield unpadded(file, place, values.to_numpy(), None if mask is None else np.asarray(mask))


def _texts(file: DataFile, row: int, cells: Any) -> Iterator[Record]:
    # As bytes, because writers do not check that a string column holds UTF-8.
    cells = cells.cast(pa.large_binary())
    cells.validate(full=True)  # A damaged offset would otherwise crash the process.
    for content in cells.to_pylist():
        row += 1
        if content and len(content) > chunks.MAX_DOCUMENT_BYTES:
            raise chunks.too_large(file, f"row {row}")
        try:
            yield content.decode() if content else None
        except UnicodeDecodeError:
            yield chunks.not_utf8(file, partial("row {}".format, row))
