"""CSV and TSV with a header. A quoted text may span lines, so a file is read from its start."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO

import msgspec

from llmtrain.config.data import Quoted
from llmtrain.data.files.extensions import extensions_of
from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import blank, blocks, chunks, ids
from llmtrain.data.formats.chunks import BadRow, Chunk, ReadOptions, Record
from llmtrain.data.formats.column_names import IDS_COLUMN, MASK_COLUMN, ColumnError, find_column, matching
from llmtrain.errors import UserError

NO_HEADER = re.compile(r"(sep=)?[\s,;|]*")  # An empty row, or Excel's hint.
QUOTE_IT = 'Put the text in quotes, with each " in it doubled'
NO_QUOTING = "If quotes are plain text in this file, set data.quoted=no"
FIX_QUOTES = f"{QUOTE_IT}. {NO_QUOTING}"
MAX_TITLE_LINES = 10
MAX_HEADER_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: tuple[str, ...]


def segments(file: DataFile, options: ReadOptions) -> list[int]:
    return [blocks.likely_chunks(file)]


def read(file: DataFile, options: ReadOptions, segment: int) -> Iterator[Chunk]:
    with blank.opened(file) as (content, stored):
        yield from chunks.cut(_rows(file, content, options), stored.tell, chunks.CHUNK_BYTES)


def _rows(file: DataFile, content: IO[bytes], options: ReadOptions) -> Iterator[Record]:
    csv.field_size_limit(chunks.MAX_DOCUMENT_BYTES)
    header, lines = _find_header(file, _lines(file, content), options)
    if not header:
        return
    names = header.names
    try:
        column = names.index(find_column(options.text_column, names))
    except ColumnError as error:
        fix = error.fix if matching(options.text_column, names) else f"{error.fix}, or add a header line"
        raise UserError(f"{file}, line {header.line}: {error.problem}. {fix}.") from error
    holds_ids = bool(matching(IDS_COLUMN, [names[column]]))
    for number, row in _fields(file, lines, header.line + 1, header.delimiter, len(names), options.quoted):
        place = partial("line {}".format, number)
        if row is None:
            yield BadRow(file, place, "broken quotes", FIX_QUOTES)
        elif any(row[len(names) :]) or (column >= len(row) and "".join(row).strip()):
            fix = "Fix it" if options.quoted == "no" else QUOTE_IT
            yield BadRow(file, place, f"{len(row)} fields under a header of {len(names)}", fix)
        elif column < len(row) and holds_ids and row[column]:
            yield _ids(file, place, row[column], dict(zip(names, row, strict=False)).get(MASK_COLUMN))
        elif column < len(row):
            yield row[column] if _is_utf8(row[column]) else chunks.not_utf8(file, place)


def _ids(file: DataFile, place: Callable[[], str], cell: str, mask: str | None) -> Record:
    try:
        return ids.from_json(file, place, msgspec.json.decode(cell), msgspec.json.decode(mask or "null"))
    except (ValueError, RecursionError):
        return BadRow(file, place, "the token ids should be written as in [1, 2, 3]")


def _fields(
    file: DataFile, lines: Iterator[str], number: int, delimiter: str, width: int, quoted: Quoted
) -> Iterator[tuple[int, list[str] | None]]:
    """Each row's line number and fields; None for a single line whose quotes are broken."""
    taken: list[str] = []

    def taking() -> Iterator[str]:
        nonlocal number
        for line in lines:
            if line == "\n" and not taken:
                number += 1
            else:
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
                raise UserError(f"{file}, line {number}: {problem}. {FIX_QUOTES}.") from error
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
            yield f"{line[:-2]}\n" if line.endswith("\r\n") else line
    finally:
        if not content.closed:
            reader.detach()


def _find_header(file: DataFile, lines: Iterator[str], options: ReadOptions) -> tuple[_Header | None, Iterator[str]]:
    """The header, which may have a title above it, and the lines after it."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if not NO_HEADER.fullmatch(line))
    first_number, first = next(filled, (0, ""))
    if not first:
        return None, lines
    header = _as_header(file, first_number, first, options)
    named = bool(matching(options.text_column, header.names))
    if not named and ("\0" in first or not _is_utf8(first)):
        raise UserError(f"{chunks.not_utf8(file, partial('line {}'.format, first_number))}.")
    if not header.names[0] or (named and _filled(header.names) > 1):
        return header, lines
    top = [first]
    while len(top) <= MAX_TITLE_LINES and (line := next(lines, "")):
        top.append(line)
        if len(line) > MAX_HEADER_CHARACTERS:
            break
        later = _as_header(file, first_number + len(top) - 1, line, options)
        # A title fills fewer cells than the header beneath it.
        above = [_filled(_cells(each, later.delimiter, options)) for each in top[:-1]]
        if matching(options.text_column, later.names) and max(above) < _filled(later.names):
            if not named:
                return later, lines
            if sum(above) == 1 or len(header.names) > 1:
                raise UserError(
                    f"{file}: line {header.line} and line {later.line} could each be the header. "
                    f"If line {header.line} is a title, delete it; if not, put the text of line {later.line} in quotes."
                )
    return header, itertools.chain(top[1:], lines)


def _as_header(file: DataFile, number: int, line: str, options: ReadOptions) -> _Header:
    """Split at the delimiter under which the line names the text column. Many spreadsheets use semicolons."""
    tabs = (options.format or extensions_of(file.name)[0]) == "tsv"
    readings = [_Header(number, each, _cells(line, each, options)) for each in ("\t,;|" if tabs else ",;\t|")]
    named = (reading for reading in readings if matching(options.text_column, reading.names))
    return next(named, max(readings, key=lambda reading: len(reading.names)))


def _cells(line: str, delimiter: str, options: ReadOptions) -> tuple[str, ...]:
    return tuple(cell.strip() for cell in next(_reader([line], delimiter, options.quoted)))


def _filled(cells: tuple[str, ...]) -> int:
    return sum(map(bool, cells))
