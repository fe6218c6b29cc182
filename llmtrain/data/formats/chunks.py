"""What every format's reader returns, and the limits that they share."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmtrain.config.data import Quoted, TextSplit, TokenDtype
from llmtrain.data.files.file import DataFile
from llmtrain.errors import UserError

# Saved positions count chunks, so another size needs another listing format.
CHUNK_BYTES = 2 << 20
MAX_DOCUMENT_BYTES = 64 << 20

Document = str | NDArray[np.integer[Any]]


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
    place: Callable[[], str]  # Finding a line's number can be slow, and skipped rows do not need one.
    problem: str
    fix: str = "Fix it"

    def __str__(self) -> str:
        return f"{self.file}, {self.place()}: {self.problem}. {self.fix}"


Record = Document | BadRow | None  # None is an empty row.


@dataclass(frozen=True)
class Chunk:
    records: Iterable[Record]  # Lazy where possible: a rank passes over the chunks that other ranks tokenise.
    stored_bytes: float  # How much of the file it stands for.
    last: bool  # Of its segment.
    undivided: bool = False  # A stretch of a token file, in which only start and end tokens separate the documents.
    starts_file: bool = False  # Set only for undivided tokens.
    first_id_of_file: int | None = None  # Set only for the undivided tokens that end a file.


def size_of(record: Record) -> int:
    if isinstance(record, str):
        return len(record)
    return record.nbytes if isinstance(record, np.ndarray) else 0


def cut(records: Iterable[Record], stored_so_far: Callable[[], float], chunk_bytes: int) -> Iterator[Chunk]:
    """Group records that can only be read in order."""
    gathered: list[Record] = []
    size, stored = 0, 0.0
    for record in records:
        gathered.append(record)
        size += size_of(record) + 1
        if size >= chunk_bytes:
            before, stored = stored, stored_so_far()
            yield Chunk(gathered, stored - before, last=False)
            # A huge document counts as several chunks, so that counting chunks bounds a shuffle buffer's size.
            yield from [Chunk((), 0, last=False)] * (size // chunk_bytes - 1)
            gathered, size = [], 0
    yield Chunk(gathered, stored_so_far() - stored, last=True)


def too_large(file: DataFile, place: str, fix: str = "Split it into smaller documents.") -> UserError:
    limit = f"{MAX_DOCUMENT_BYTES >> 20} MiB"
    return UserError(f"{file}, {place}: a document or a line is over the limit of {limit}. {fix}")


def not_utf8(file: DataFile, place: Callable[[], str]) -> BadRow:
    return BadRow(file, place, "not UTF-8 text", "Save the file as UTF-8")
