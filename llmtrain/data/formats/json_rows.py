"""JSON Lines, and a JSON array of rows."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import IO, Any

import msgspec

from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import blank, blocks, chunks, ids
from llmtrain.data.formats.chunks import BadRow, Chunk, ReadOptions, Record
from llmtrain.data.formats.column_names import MASK_COLUMN, ColumnError, find_column, may_hold_ids
from llmtrain.errors import UserError

BETWEEN_ROWS = re.compile(r"[\s,\[\]]*")
AS_RECORDS = "one object for each row, as pandas does with to_json(orient='records', lines=True)"


def segments(file: DataFile, options: ReadOptions) -> list[int]:
    return [blocks.likely_chunks(file)] if file.compression or _spans_lines(file) else blocks.segments(file)


def read(file: DataFile, options: ReadOptions, segment: int) -> Iterator[Chunk]:
    if segment == 0 and _spans_lines(file):
        with blank.opened(file) as (content, stored):
            yield from chunks.cut(_values(file, content, options.text_column), stored.tell, chunks.CHUNK_BYTES)
    else:
        for block in blocks.read(file, segment):
            yield Chunk(_lines(block, options.text_column), block.stored_bytes, block.last)


def _spans_lines(file: DataFile) -> bool:
    """Whether the file is an array, or indented objects, and so cannot be divided at line ends."""
    with file.open() as (content, _):
        return re.match(rb"(\xef\xbb\xbf)?\s*(\[|\{\s*\n)", content.read(4096)) is not None


@cache
def _decoder(column: str) -> Callable[[bytes], Any]:
    return msgspec.json.Decoder(msgspec.defstruct("Row", [("text", str | None)], rename={"text": column})).decode


def _lines(block: blocks.Block, column: str) -> Iterator[Record]:
    decode = _decoder(column)
    for number, line in enumerate(block.content.split(b"\n")):
        if not line or line.isspace():
            continue
        try:
            yield decode(line).text
        except (ValueError, RecursionError):
            yield _unusual_line(block.file, partial(block.place, number), line, column)


def _unusual_line(file: DataFile, place: Callable[[], str], line: bytes, column: str) -> Record:
    with suppress(ValueError, RecursionError):
        return _text_of(file, place, msgspec.json.decode(line), column)
    # The standard library is slower, but it accepts the NaN that it writes, and explains the rest.
    try:
        return _text_of(file, place, json.loads(line.decode("utf-8-sig")), column)
    except UnicodeDecodeError:
        return chunks.not_utf8(file, place)
    except (ValueError, RecursionError) as error:
        return BadRow(file, place, f"not valid JSON ({_reason(error)})")


def _reason(error: ValueError | RecursionError) -> str:
    """Some of the standard library's reasons end in words that lead up to a position."""
    reason = "nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", str(error))
    return reason.removesuffix(" at").removesuffix(" starting")


def _text_of(file: DataFile, place: Callable[[], str], row: Any, column: str) -> Record:
    text = row
    if isinstance(row, dict):
        try:
            column = column if column in row else find_column(column, tuple(row))
        except ColumnError as error:
            nested = f"; if 'data' holds the rows, write {AS_RECORDS}" * isinstance(row.get("data"), list)
            return BadRow(file, place, error.problem, error.fix + nested)
        text = row[column]
        if isinstance(text, list) and may_hold_ids(column):
            return ids.from_json(file, place, text, row.get(MASK_COLUMN))
    if text is None or text != text:  # pandas writes a missing text as NaN.
        return None
    if not isinstance(text, str):
        fix = f"Write {AS_RECORDS}" if isinstance(text, dict) else "Fix it"
        return BadRow(file, place, f"'{column}' should be text, not {type(text).__name__}", fix)
    try:
        text.encode()
    except UnicodeEncodeError:
        return BadRow(file, place, "not UTF-8 text, or half of a surrogate pair", "Save the text as UTF-8")
    return text


def _values(file: DataFile, content: IO[bytes], column: str) -> Iterator[Record]:
    """The rows of an array, without ever holding all of it."""
    reader = io.TextIOWrapper(content, "utf-8-sig", errors="surrogateescape")
    decoder = json.JSONDecoder()
    text, at, line, brackets = "", 0, 1, ""
    try:
        while True:
            gap = BETWEEN_ROWS.match(text, at)[0]  # type: ignore[index]
            at, line, brackets = at + len(gap), line + gap.count("\n"), brackets + re.sub(r"[\s,]", "", gap)
            if not "[]".startswith(brackets):
                raise UserError(f"{file}, line {line}: expected one array of rows. Make each row an object.")
            try:
                row, end = decoder.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                pending = text[at:]
                may_be_cut = isinstance(error, ValueError) and len(pending) <= chunks.MAX_DOCUMENT_BYTES
                if may_be_cut and (more := reader.read(max(1 << 16, len(pending)))):
                    text, at = pending + more, 0
                    continue
                if not pending and brackets != "[":
                    return
                failed_at, reason = getattr(error, "pos", at), _reason(error)
                if len(pending) > chunks.MAX_DOCUMENT_BYTES and reason.startswith("Unterminated string"):
                    raise chunks.too_large(file, f"line {line}") from error
                line += text.count("\n", at, failed_at)
                raise UserError(f"{file}, line {line}: not valid JSON ({reason}). Fix it.") from error
            yield _text_of(file, partial("line {}".format, line), row, column)
            at, line = end, line + text.count("\n", at, end)
    finally:
        reader.detach()
