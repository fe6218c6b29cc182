"""The types that file readers return, and the size limits that they share.

- A *chunk* is about 2 MiB of consecutive documents. It is the unit of tokenising and caching.
- A *segment* is a part of a file that can be read independently, such as a byte range or a parquet row group. It has
  one or more chunks. A compressed file is a single segment.
- A *record* is one row of a file: a document, a bad row or an empty row.
- *Stored bytes* are a file's bytes on disk, before decompression.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmtrain.config.data import Quoted, TextSplit, TokenDtype
from llmtrain.data.files.file import DataFile
from llmtrain.errors import UserError

# Saved data positions count chunks, so changing this size needs a new `LISTING_FORMAT`.
CHUNK_BYTES = 2 << 20
MAX_DOCUMENT_BYTES = 64 << 20

Document = str | NDArray[np.integer[Any]]
# A function that describes a row's position, such as "line 7". It is called only for an error message, because counting
# lines is slow.
Where = Callable[[], str]


@dataclass(frozen=True)
class ReadOptions:
    text_column: str = "text"
    text_split: TextSplit = "file"
    format: str | None = None
    token_dtype: TokenDtype | None = None
    quoted: Quoted = "auto"


@dataclass(frozen=True)
class BadRow:
    file: DataFile
    where: Where
    problem: str
    fix: str = "Fix it"

    def __str__(self) -> str:
        return f"{self.file}, {self.where()}: {self.problem}. {self.fix}"


Record = Document | BadRow | None  # None is an empty row.


@dataclass(frozen=True)
class Chunk:
    records: Iterable[Record]  # Lazy where possible, because a rank skips the chunks that other ranks tokenise.
    stored_bytes: float  # The chunk's share of the file's size on disk.
    last: bool  # Whether this is the last chunk of its segment.
    # True for a token file with no index. The chunk then has one record: a range of token ids that has not been split
    # into documents at BOS or EOS yet.
    undivided: bool = False
    starts_file: bool = False  # Whether the range is at the start of the file.
    first_id_of_file: int | None = None  # The file's first token id. Set only if the range is at the end of the file.


def estimated_chunks(file: DataFile) -> int:
    return max(1, math.ceil(file.estimated_size / CHUNK_BYTES))


def size_of(record: Record) -> int:
    if isinstance(record, str):
        return len(record)
    return record.nbytes if isinstance(record, np.ndarray) else 0


def group(records: Iterable[Record], stored_bytes_read: Callable[[], float], chunk_bytes: int) -> Iterator[Chunk]:
    """Group records into chunks. `stored_bytes_read` returns how many of the file's stored bytes have been read."""
    pending: list[Record] = []
    size, chunk_end = 0, 0.0
    for record in records:
        pending.append(record)
        size += size_of(record) + 1
        if size >= chunk_bytes:
            chunk_start, chunk_end = chunk_end, stored_bytes_read()
            yield Chunk(pending, chunk_end - chunk_start, last=False)
            # A shuffle buffer limits its memory by taking a fixed number of chunks. So add empty chunks after a huge
            # document, to make it count as several.
            yield from [Chunk((), 0, last=False)] * (size // chunk_bytes - 1)
            pending, size = [], 0
    yield Chunk(pending, stored_bytes_read() - chunk_end, last=True)


def too_large(file: DataFile, where: str, fix: str = "Split it into smaller documents.") -> UserError:
    limit = f"{MAX_DOCUMENT_BYTES >> 20} MiB"
    return UserError(f"{file}, {where}: a document or a line is over the limit of {limit}. {fix}")


def not_utf8(file: DataFile, where: Where) -> BadRow:
    return BadRow(file, where, "not UTF-8 text", "Save the file as UTF-8")


def is_utf8(text: str) -> bool:
    """Whether the text can be encoded as UTF-8. Lone surrogates, from bad bytes or a JSON escape, cannot be."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
