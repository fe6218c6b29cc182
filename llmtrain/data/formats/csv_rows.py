"""CSV and TSV files with a header. A quoted field may span lines, so a file can only be read from its start.

The `csv` module does the parsing. This module finds the header and the delimiter, and detects stray quotes.
"""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO

import msgspec

from llmtrain.config.data import Quoted
from llmtrain.data.files.extensions import extensions_of
from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import chunks, columns
from llmtrain.data.formats.chunks import BadRow, Chunk, ReadOptions, Record, Where, is_utf8
from llmtrain.data.formats.columns import IDS_COLUMN, MASK_COLUMN, ColumnError, find_column, matching_columns
from llmtrain.data.formats.lines import open_sequential
from llmtrain.errors import UserError

NOT_A_HEADER = re.compile(r"(sep=)?[\s,;|]*")  # An empty row, or Excel's `sep=;` line.
QUOTING_ADVICE = 'Put the text in quotes, with each " in it doubled'
NO_QUOTING_ADVICE = "If quotes are plain text in this file, set data.quoted=no"
BROKEN_QUOTES_ADVICE = f"{QUOTING_ADVICE}. {NO_QUOTING_ADVICE}"
MAX_TITLE_LINES = 10
MAX_HEADER_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: tuple[str, ...]


def segments(file: DataFile, options: ReadOptions) -> list[int]:
    return [chunks.estimated_chunks(file)]


def read(file: DataFile, options: ReadOptions, segment: int) -> Iterator[Chunk]:
    with open_sequential(file) as (content, stored):
        yield from chunks.group(_records(file, content, options), stored.tell, chunks.CHUNK_BYTES)


def _records(file: DataFile, content: IO[bytes], options: ReadOptions) -> Iterator[Record]:
    csv.field_size_limit(chunks.MAX_DOCUMENT_BYTES)
    header, lines = _find_header(file, _read_lines(file, content), options)
    if not header:
        return
    names = header.names
    try:
        column = names.index(find_column(options.text_column, names))
    except ColumnError as error:
        fix = error.fix if matching_columns(options.text_column, names) else f"{error.fix}, or add a header line"
        raise UserError(f"{file}, line {header.line}: {error.problem}. {fix}.") from error
    holds_ids = bool(matching_columns(IDS_COLUMN, [names[column]]))
    for line_number, row in _parse_rows(file, lines, header.line + 1, header.delimiter, len(names), options.quoted):
        where = partial("line {}".format, line_number)
        if row is None:
            yield BadRow(file, where, "broken quotes", BROKEN_QUOTES_ADVICE)
        elif any(row[len(names) :]) or (column >= len(row) and "".join(row).strip()):
            fix = "Fix it" if options.quoted == "no" else QUOTING_ADVICE
            yield BadRow(file, where, f"{len(row)} fields, but the header has {len(names)}", fix)
        elif column < len(row) and holds_ids and row[column]:
            yield _ids(file, where, row[column], dict(zip(names, row, strict=False)).get(MASK_COLUMN))
        elif column < len(row):
            yield row[column] if is_utf8(row[column]) else chunks.not_utf8(file, where)


def _ids(file: DataFile, where: Where, cell: str, mask: str | None) -> Record:
    try:
        return columns.ids_from_json(file, where, msgspec.json.decode(cell), msgspec.json.decode(mask or "null"))
    except (ValueError, RecursionError):
        return BadRow(file, where, "the token ids should be written as in [1, 2, 3]")


def _parse_rows(
    file: DataFile, lines: Iterator[str], line_number: int, delimiter: str, num_columns: int, quoted: Quoted
) -> Iterator[tuple[int, list[str] | None]]:
    """Yields each row's line number and fields. The fields are None if the row is one line with broken quotes."""
    row_lines: list[str] = []  # The lines that `csv` has consumed for the current row.

    def tracked_lines() -> Iterator[str]:
        nonlocal line_number
        for line in lines:
            if line == "\n" and not row_lines:
                line_number += 1
            else:
                row_lines.append(line)
                yield line

    rows = _csv_reader(tracked_lines(), delimiter, quoted, strict=True)
    # Many TSV files use no quoting, so a field that starts with a quote may be plain text.
    ambiguous = quoted == "auto" and delimiter == "\t" and num_columns > 1
    while True:
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise chunks.too_large(file, f"line {line_number}", "Close its quotes, or split it.") from error
            # A stray quote makes the lines after it part of this row, so skipping the row would drop good rows too.
            if len(row_lines) > 1:
                problem = f"broken quotes, continuing to line {line_number + len(row_lines) - 1}"
                raise UserError(f"{file}, line {line_number}: {problem}. {BROKEN_QUOTES_ADVICE}.") from error
            row = None
        if ambiguous and len(row_lines) > 1:
            if all(line.count("\t") == num_columns - 1 for line in row_lines if line != "\n"):
                raise UserError(
                    f"{file}, line {line_number}: the {len(row_lines)} lines from here may be one quoted row, "
                    f"or separate rows. {NO_QUOTING_ADVICE}; if they enclose fields, set data.quoted=yes."
                )
            ambiguous = False  # These lines make sense only as one row, so the file does use quoting.
        yield line_number, row
        line_number += len(row_lines)
        row_lines.clear()


def _csv_reader(lines: Iterable[str], delimiter: str, quoted: Quoted, *, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(
        lines, delimiter=delimiter, quoting=csv.QUOTE_NONE if quoted == "no" else csv.QUOTE_MINIMAL, strict=strict
    )


def _read_lines(file: DataFile, content: IO[bytes]) -> Iterator[str]:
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
    """Returns the header and the lines after it. Title lines above the header are skipped."""
    candidates = ((number, line) for number, line in enumerate(lines, 1) if not NOT_A_HEADER.fullmatch(line))
    first_number, first_line = next(candidates, (0, ""))
    if not first_line:
        return None, lines
    header = _parse_header(file, first_number, first_line, options)
    has_column = bool(matching_columns(options.text_column, header.names))
    if not has_column and ("\0" in first_line or not is_utf8(first_line)):
        raise UserError(f"{chunks.not_utf8(file, partial('line {}'.format, first_number))}.")
    if not header.names[0] or (has_column and _count_filled(header.names) > 1):
        return header, lines
    # The first line may be a title, so look for a better header in the next few.
    first_lines = [first_line]
    while len(first_lines) <= MAX_TITLE_LINES and (line := next(lines, "")):
        first_lines.append(line)
        if len(line) > MAX_HEADER_CHARACTERS:
            break
        candidate = _parse_header(file, first_number + len(first_lines) - 1, line, options)
        # A title fills fewer cells than the header beneath it.
        counts_above = [_count_filled(_cells(title, candidate.delimiter, options)) for title in first_lines[:-1]]
        if matching_columns(options.text_column, candidate.names) and max(counts_above) < _count_filled(
            candidate.names
        ):
            if not has_column:
                return candidate, lines
            if sum(counts_above) == 1 or len(header.names) > 1:
                raise UserError(
                    f"{file}: line {header.line} and line {candidate.line} could each be the header. "
                    f"If line {header.line} is a title, delete it; "
                    f"if not, put the text of line {candidate.line} in quotes."
                )
    return header, itertools.chain(first_lines[1:], lines)


def _parse_header(file: DataFile, number: int, line: str, options: ReadOptions) -> _Header:
    """Use the first delimiter that yields the text column, or else the one that yields the most columns."""
    is_tsv = (options.format or extensions_of(file.name)[0]) == "tsv"
    headers = [
        _Header(number, delimiter, _cells(line, delimiter, options)) for delimiter in ("\t,;|" if is_tsv else ",;\t|")
    ]
    with_column = (header for header in headers if matching_columns(options.text_column, header.names))
    return next(with_column, max(headers, key=lambda header: len(header.names)))


def _cells(line: str, delimiter: str, options: ReadOptions) -> tuple[str, ...]:
    return tuple(cell.strip() for cell in next(_csv_reader([line], delimiter, options.quoted)))


def _count_filled(cells: tuple[str, ...]) -> int:
    return sum(map(bool, cells))
