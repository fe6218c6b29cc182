"""What every reader returns, and the limits that all readers share.

- A *chunk* is about 2 MiB of consecutive documents. It is tokenised and cached as one.
- A *segment* is a part of a file that can be read without reading what comes before it, such as a byte range or a
  parquet row group. It has one or more chunks. A compressed file is a single segment.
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
# Returns a row's position, such as "line 7". It is lazy because counting lines is slow, and a skipped row needs none.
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
    stored_bytes: float  # How many of the file's stored bytes it accounts for.
    last: bool  # Whether it ends its segment.
    # For a token file with no index. The only record is a range of ids, in which BOS or EOS separates the documents.
    undivided: bool = False
    starts_file: bool = False  # Whether that range is the file's first.
    first_id_of_file: int | None = None  # Set if that range is the file's last.


def estimated_chunks(file: DataFile) -> int:
    return max(1, math.ceil(file.estimated_size / CHUNK_BYTES))


def size_of(record: Record) -> int:
    if isinstance(record, str):
        return len(record)
    return record.nbytes if isinstance(record, np.ndarray) else 0


def group(records: Iterable[Record], stored_so_far: Callable[[], float], chunk_bytes: int) -> Iterator[Chunk]:
    """Group records into chunks. `stored_so_far` returns how many of the file's stored bytes have been read."""
    pending: list[Record] = []
    size, stored = 0, 0.0
    for record in records:
        pending.append(record)
        size += size_of(record) + 1
        if size >= chunk_bytes:
            before, stored = stored, stored_so_far()
            yield Chunk(pending, stored - before, last=False)
            # Empty chunks follow a huge document, so that a limit on chunks still limits the shuffle buffer's size.
            yield from [Chunk((), 0, last=False)] * (size // chunk_bytes - 1)
            pending, size = [], 0
    yield Chunk(pending, stored_so_far() - stored, last=True)


def too_large(file: DataFile, where: str, fix: str = "Split it into smaller documents.") -> UserError:
    limit = f"{MAX_DOCUMENT_BYTES >> 20} MiB"
    return UserError(f"{file}, {where}: a document or a line is over the limit of {limit}. {fix}")


def not_utf8(file: DataFile, where: Where) -> BadRow:
    return BadRow(file, where, "not UTF-8 text", "Save the file as UTF-8")


def is_utf8(text: str) -> bool:
    """False if it has surrogates, which come from undecodable bytes or from a JSON escape."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
