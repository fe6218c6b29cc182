"""CSV and TSV with a header. A quoted text may span lines, so a file is read from its start."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO

from llmtrain.config.data import Quoted
from llmtrain.data.extensions import extensions_of
from llmtrain.data.files import DataFile
from llmtrain.data.formats import blocks, chunks
from llmtrain.data.formats.chunks import BadRow, Chunk, ReadOptions, Record
from llmtrain.errors import UserError

NO_HEADER = re.compile(r"(sep=)?[\s,;|]*")  # An empty row, or Excel's hint.
QUOTE_IT = 'Put the text in quotes, with each " in it doubled'
NO_QUOTING = "If quotes are plain text in this file, set data.quoted=no"
MEND_QUOTES = f"{QUOTE_IT}. {NO_QUOTING}"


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
    for number, row in _fields(file, lines, header_number + 1, delimiter, len(names), options.quoted):
        place = partial("line {}".format, number)
        if row is None:
            yield BadRow(file, place, "broken quotes", MEND_QUOTES)
        elif any(row[len(names) :]) or (column >= len(row) and "".join(row).strip()):
            fix = "Mend it" if options.quoted == "no" else QUOTE_IT
            yield BadRow(file, place, f"{len(row)} fields under a header of {len(names)}", fix)
        elif column < len(row):
            yield row[column] if _is_utf8(row[column]) else chunks.not_utf8(file, place)


def _fields(
    file: DataFile, lines: Iterator[str], number: int, delimiter: str, width: int, quoted: Quoted
) -> Iterator[tuple[int, list[str] | None]]:
    """Each row's line number and fields; None for a single line whose quotes are broken."""
    taken: list[str] = []

    def taking() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    rows = _reader(taking(), delimiter, quoted, strict=True)
    # Many TSV files use no quoting, and in those a text may well start with a quote.
    in_doubt = quoted == "auto" and delimiter == "\t" and width > 1
    while True:
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise chunks.too_large(file, f"line {number}", "Close its quotes, or split it.") from error
            if len(taken) > 1:  # Skipping it would drop every good row that the quote ran over.
                problem = f"broken quotes, running on to line {number + len(taken) - 1}"
                raise UserError(f"{file}, line {number}: {problem}. {MEND_QUOTES}.") from error
            row = None
        if in_doubt and len(taken) > 1:
            if all(line.count("\t") == width - 1 for line in taken if line != "\n"):
                raise UserError(
                    f"{file}, line {number}: the {len(taken)} lines from here may be one quoted row, or a row each. "
                    f"{NO_QUOTING}; if they enclose fields, set data.quoted=yes."
                )
            in_doubt = False  # These lines make sense only as one row, so the file does use quoting.
        yield number, row
        number += len(taken)
        taken.clear()


def _reader(lines: Iterable[str], delimiter: str, quoted: Quoted, *, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(
        lines, delimiter=delimiter, quoting=csv.QUOTE_NONE if quoted == "no" else csv.QUOTE_MINIMAL, strict=strict
    )


def _is_utf8(text: str) -> bool:
    """`_lines` keeps other bytes as surrogates, which cannot be encoded."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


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
        (delimiter, [name.strip() for name in next(_reader([header], delimiter, options.quoted))])
        for delimiter in ("\t,;|" if tabs else ",;\t|")
    ]
    for delimiter, names in readings:
        for spelling in (str, str.casefold):
            if spelling(options.text_column) in (spelt := list(map(spelling, names))):
                return delimiter, names, spelt.index(spelling(options.text_column))
    place = partial("line {}".format, number)
    if not _is_utf8(header):
        raise UserError(f"{chunks.not_utf8(file, place)}.")
    _, likeliest = max(readings, key=lambda reading: len(reading[1]))
    problem, fix = chunks.no_column(options.text_column, likeliest)
    raise UserError(f"{file}, {place()}: {problem}. {fix}; the header must come first.")
