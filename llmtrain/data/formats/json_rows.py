"""JSON Lines, and JSON files that hold an array of rows."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import IO, Any

import msgspec

from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import chunks, lines
from llmtrain.data.formats.chunks import BadRow, Chunk, ReadOptions, Record, Where
from llmtrain.data.formats.columns import MASK_COLUMN, ColumnError, find_column, ids_from_json, may_hold_ids
from llmtrain.errors import UserError

BETWEEN_ROWS = re.compile(r"[\s,\[\]]*")
RECORDS_ADVICE = "one object per row, as pandas does with to_json(orient='records', lines=True)"


def segments(file: DataFile, options: ReadOptions) -> list[int]:
    return [chunks.estimated_chunks(file)] if file.compression or _is_multiline(file) else lines.segments(file)


def read(file: DataFile, options: ReadOptions, segment: int) -> Iterator[Chunk]:
    if segment == 0 and _is_multiline(file):
        with lines.open_sequential(file) as (content, stored):
            yield from chunks.group(_parse_array(file, content, options.text_column), stored.tell, chunks.CHUNK_BYTES)
    else:
        for part in lines.read(file, segment):
            yield Chunk(_parse_lines(part, options.text_column), part.stored_bytes, part.last)


def _is_multiline(file: DataFile) -> bool:
    """Whether the file holds an array or indented objects, and so cannot be split at line breaks."""
    with file.open() as (content, _):
        return re.match(rb"(\xef\xbb\xbf)?\s*(\[|\{\s*\n)", content.read(4096)) is not None


@cache
def _fast_decoder(column: str) -> Callable[[bytes], Any]:
    """A fast decoder that parses only the text column. It fails unless the row is an object with that exact key."""
    return msgspec.json.Decoder(msgspec.defstruct("Row", [("text", str | None)], rename={"text": column})).decode


def _parse_lines(part: lines.LineRange, column: str) -> Iterator[Record]:
    decode = _fast_decoder(column)
    for number, line in enumerate(part.content.split(b"\n")):
        if not line or line.isspace():
            continue
        try:
            yield decode(line).text
        except (ValueError, RecursionError):
            yield _parse_slowly(part.file, partial(part.where, number), line, column)


def _parse_slowly(file: DataFile, where: Where, line: bytes, column: str) -> Record:
    with suppress(ValueError, RecursionError):
        return _to_record(file, where, msgspec.json.decode(line), column)
    # The standard library is slower, but it accepts NaN and has clearer errors.
    try:
        return _to_record(file, where, json.loads(line.decode("utf-8-sig")), column)
    except UnicodeDecodeError:
        return chunks.not_utf8(file, where)
    except (ValueError, RecursionError) as error:
        return BadRow(file, where, f"not valid JSON ({_reason(error)})")


def _reason(error: ValueError | RecursionError) -> str:
    """The parser's error message, without a trailing "at" or "starting at"."""
    reason = "nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", str(error))
    return reason.removesuffix(" at").removesuffix(" starting")


def _to_record(file: DataFile, where: Where, row: Any, column: str) -> Record:
    text = row
    if isinstance(row, dict):
        try:
            column = column if column in row else find_column(column, tuple(row))
        except ColumnError as error:
            nested_hint = (
                f"; if 'data' holds the rows, write {RECORDS_ADVICE}" if isinstance(row.get("data"), list) else ""
            )
            return BadRow(file, where, error.problem, error.fix + nested_hint)
        text = row[column]
        if isinstance(text, list) and may_hold_ids(column):
            return ids_from_json(file, where, text, row.get(MASK_COLUMN))
    if text is None or text != text:  # pandas writes a missing text as NaN.
        return None
    if not isinstance(text, str):
        fix = f"Write {RECORDS_ADVICE}" if isinstance(text, dict) else "Fix it"
        return BadRow(file, where, f"'{column}' should be text, not {type(text).__name__}", fix)
    if not chunks.is_utf8(text):
        return BadRow(file, where, "not UTF-8 text, or half of a surrogate pair", "Save the text as UTF-8")
    return text


def _parse_array(file: DataFile, content: IO[bytes], column: str) -> Iterator[Record]:
    """Parse an array, or a sequence of indented objects, one row at a time, since the file may not fit in memory."""
    reader = io.TextIOWrapper(content, "utf-8-sig", errors="surrogateescape")
    decoder = json.JSONDecoder()
    text, offset, line = "", 0, 1
    brackets = ""  # The brackets seen so far outside any row.
    try:
        while True:
            gap = BETWEEN_ROWS.match(text, offset)[0]  # type: ignore[index]
            offset, line, brackets = offset + len(gap), line + gap.count("\n"), brackets + re.sub(r"[\s,]", "", gap)
            if not "[]".startswith(brackets):
                raise UserError(f"{file}, line {line}: expected one array of rows. Make each row an object.")
            try:
                row, end = decoder.raw_decode(text, offset)
            except (ValueError, RecursionError) as error:
                pending = text[offset:]
                may_be_incomplete = isinstance(error, ValueError) and len(pending) <= chunks.MAX_DOCUMENT_BYTES
                if may_be_incomplete and (more_text := reader.read(max(1 << 16, len(pending)))):
                    text, offset = pending + more_text, 0
                    continue
                if not pending and brackets != "[":
                    return
                failed_at, reason = getattr(error, "pos", offset), _reason(error)
                if len(pending) > chunks.MAX_DOCUMENT_BYTES and reason.startswith("Unterminated string"):
                    raise chunks.too_large(file, f"line {line}") from error
                line += text.count("\n", offset, failed_at)
                raise UserError(f"{file}, line {line}: not valid JSON ({reason}). Fix it.") from error
            yield _to_record(file, partial("line {}".format, line), row, column)
            offset, line = end, line + text.count("\n", offset, end)
    finally:
        reader.detach()
