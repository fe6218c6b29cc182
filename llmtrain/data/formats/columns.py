"""What parquet and Arrow share: taking the text column out of record batches."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from llmtrain.data.files import DataFile
from llmtrain.data.formats import chunks
from llmtrain.data.formats.chunks import Record
from llmtrain.errors import UserError

ROWS_AT_ONCE = 128
TEXT_TYPES = {"string", "large_string", "string_view", "binary", "large_binary", "binary_view", "null"}


@contextmanager
def explained(file: DataFile, kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, UnicodeDecodeError, MemoryError) as error:
        raise UserError(f"{file} is not a whole {kind} file ({error}). Fetch it again.") from error


def require_text(file: DataFile, schema: Any, column: str) -> None:
    if column not in schema.names:
        problem, fix = chunks.no_column(column, schema.names)
        raise UserError(f"{file}: {problem}. {fix}.")
    kind = schema.field(column).type
    if str(kind.value_type if pa.types.is_dictionary(kind) else kind) not in TEXT_TYPES:
        raise UserError(f"{file}: '{column}' holds {kind}. Set data.text_column to a column of text.")


def texts(file: DataFile, batches: Iterable[Any], column: str, first_row: int = 0) -> Iterator[Record]:
    row = first_row
    for batch in batches:
        for start in range(0, batch.num_rows, ROWS_AT_ONCE):
            # As bytes, because writers do not check that a string column holds UTF-8.
            cells = batch[column].slice(start, ROWS_AT_ONCE).cast(pa.large_binary())
            cells.validate(full=True)  # A damaged offset would otherwise crash the process.
            for content in cells.to_pylist():
                row += 1
                if content and len(content) > chunks.MAX_DOCUMENT_BYTES:
                    raise chunks.too_large(file, f"row {row}")
                try:
                    yield content.decode() if content else None
                except UnicodeDecodeError:
                    yield chunks.not_utf8(file, partial("row {}".format, row))
