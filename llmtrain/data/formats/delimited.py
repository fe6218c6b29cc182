"""CSV and TSV with a header. A quoted text may span lines, so a file is read from its start."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from functools import partial
from typing import IO

from llmtrain.data.files import DataFile, extensions_of
from llmtrain.data.formats import blocks, chunks
from llmtrain.data.formats.chunks import BadRow, Chunk, ReadOptions, Record
from llmtrain.errors import UserError

NO_HEADER = re.compile(r"(sep=)?[\s,;|]*")  # An empty row, or Excel's hint.
QUOTING = 'Put the text in quotes, with each " in it doubled'


def segments(file: DataFile, options: ReadOptions) -> list[int]:
    return [blocks.likely_chunks(file)]


def read(file: DataFile, options: ReadOptions, segment: int) -> Iterator[Chunk]:
    with file.open() as (content, stored):
        yield from chunks.cut(_rows(file, content, options), stored.tell, chunks.CHUNK_BYTES)


def _rows(file: DataFile, content: IO[bytes], options: ReadOptions) -> Iterator[Record]:
    csv.field_size_limit(chunks.MAX_DOCUMENT_BYTES)
    lines = _lines(file, content)
    header_number, header = next(
        ((n, line) for n, line in enumerate(lines, 1) if not NO_HEADER.fullmatch(line)), (0, "")
    )
    if not header:
        return
    delimiter, names, column = _dialect(file, header, header_number, options)
    rows = csv.reader(lines, delimiter=delimiter, strict=True)
    while True:
        place = partial("line {}".format, header_number + rows.line_num + 1)
        try:
            row = next(rows, None)
            if row is None:
                return
            text = row[column] if column < len(row) else None
            if any(row[len(names) :]) or (text is None and "".join(row).strip()):
                yield BadRow(file, place, f"{len(row)} fields under a header of {len(names)}", QUOTING)
            elif text is not None:
                text.encode()
                yield text
        except UnicodeEncodeError:
            yield chunks.not_utf8(file, place)
        except csv.Error as error:
            if "field limit" in str(error):
                raise chunks.too_large(file, place(), "Close its quotes, or split it.") from error
            yield BadRow(file, place, f"broken quotes ({error})", QUOTING)


def _lines(file: DataFile, content: IO[bytes]) -> Iterator[str]:
    reader = io.TextIOWrapper(content, "utf-8-sig", errors="surrogateescape", newline="")
    try:
        for number in itertools.count(1):
            line = reader.readline(chunks.MAX_DOCUMENT_BYTES + 1)
            if len(line) > chunks.MAX_DOCUMENT_BYTES:
                raise chunks.too_large(file, f"line {number}")
            if not line:
                return
            yield line.replace("\r\n", "\n")
    finally:
        if not content.closed:
            reader.detach()


def _dialect(file: DataFile, header: str, number: int, options: ReadOptions) -> tuple[str, list[str], int]:
    """The delimiter under which the header has the text column. Spreadsheets in many countries use semicolons."""
    tabs = (options.format or extensions_of(file.name)[0]) == "tsv"
    readings = [
        (delimiter, [name.strip() for name in next(csv.reader([header], delimiter=delimiter))])
        for delimiter in ("\t,;|" if tabs else ",;\t|")
    ]
    for delimiter, names in readings:
        for spelling in (str, str.casefold):
            if spelling(options.text_column) in (spelt := list(map(spelling, names))):
                return delimiter, names, spelt.index(spelling(options.text_column))
    place = partial("line {}".format, number)
    if any("\udc80" <= character <= "\udcff" for character in header):
        raise UserError(f"{chunks.not_utf8(file, place)}.")
    _, likeliest = max(readings, key=lambda reading: len(reading[1]))
    problem, fix = chunks.no_column(options.text_column, likeliest)
    raise UserError(f"{file}, {place()}: {problem}. {fix}; the header must come first.")
