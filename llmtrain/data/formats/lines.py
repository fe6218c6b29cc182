"""Read a line-based file (JSON Lines or text) in ranges that start and end at line breaks, one range per chunk."""

import codecs
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import chunks
from llmtrain.errors import UserError

# Beyond these offsets, an error message counts lines from a byte offset, since counting from the start is too slow.
MAX_COUNTED_BYTES = 8 << 30
MAX_COUNTED_REMOTE_BYTES = 64 << 20
BLANK = b' \t\r\n\v\f,;|"'  # Whitespace, and the delimiters of empty fields and rows.
LOOK_AHEAD_BYTES = 1 << 20

# A callback that keeps a range from ending inside a document. It is called for each line after the range's nominal end,
# with the line and the number of bytes read past that end. It returns the offset in the line at which to end the range,
# or 0 to continue with the next line.
FindEnd = Callable[[bytes, int], int]


@dataclass(frozen=True)
class LineRange:
    file: DataFile
    offset: int
    content: bytes
    stored_bytes: int
    last: bool  # Whether this is the last range of its segment.

    def where(self, line: int) -> str:
        """Describe where a line is in the file, for an error message. `line` is a 0-based index within this range."""
        return _where(self.file, self.offset, line)


def segments(file: DataFile) -> list[int]:
    """One segment per chunk, unless the file is compressed and so can only be read from its start."""
    count = chunks.estimated_chunks(file)
    return [count] if file.compression else [1] * count


def read(file: DataFile, segment: int, find_end: FindEnd | None = None) -> Iterator[LineRange]:
    return _read_compressed(file, find_end) if file.compression else _read_segment(file, segment, find_end)


def _read_segment(file: DataFile, segment: int, find_end: FindEnd | None) -> Iterator[LineRange]:
    with file.open() as (content, _):

        def boundary(offset: int) -> int:
            if offset == 0 or offset >= file.size:
                return min(offset, file.size)
            content.seek(offset - 1)
            return offset - 1 + len(_read_to_boundary(file, content, find_end)[0])

        start, end = (boundary(index * chunks.CHUNK_BYTES) for index in (segment, segment + 1))
        content.seek(start)
        yield LineRange(file, start, _without_bom(content.read(end - start), start), end - start, last=True)


def _read_compressed(file: DataFile, find_end: FindEnd | None) -> Iterator[LineRange]:
    with open_sequential(file) as (content, stored):
        end, last, leftover = 0, False, b""
        while not last:
            start, stored_start, text = content.tell() - len(leftover), stored.tell(), b""
            # Ranges end where they would in the uncompressed file, so that both give the same documents.
            end += chunks.CHUNK_BYTES
            if content.tell() < end:
                text = leftover + content.read(end - 1 - content.tell())
                ending, leftover = _read_to_boundary(file, content, find_end)
                text += ending
            if last := not content.peek(1):
                text += leftover
            yield LineRange(file, start, _without_bom(text, start), stored.tell() - stored_start, last)


def _read_to_boundary(file: DataFile, content: IO[bytes], find_end: FindEnd | None) -> tuple[bytes, bytes]:
    """Read to the end of the current line, and then on to the next valid range boundary.

    Returns the text up to the boundary, and the rest of the line that contains the boundary.
    """
    start, leftover = content.tell(), b""
    text = bytearray(content.readline(chunks.MAX_DOCUMENT_BYTES + 1))
    while find_end and len(text) <= chunks.MAX_DOCUMENT_BYTES:
        line = content.readline(chunks.MAX_DOCUMENT_BYTES + 1)
        text += line
        if not line or (end := find_end(line, len(text))):
            leftover = line and line[end:]
            break
    if len(text) > chunks.MAX_DOCUMENT_BYTES:
        raise chunks.too_large(file, _where(file, start, 0))
    return bytes(text[: len(text) - len(leftover)]), leftover


def _without_bom(text: bytes, offset: int) -> bytes:
    return text.removeprefix(codecs.BOM_UTF8) if offset == 0 else text


def _where(file: DataFile, offset: int, line: int) -> str:
    if offset > (MAX_COUNTED_REMOTE_BYTES if file.remote else MAX_COUNTED_BYTES):
        return f"line {line + 1} counting from byte {offset}"
    with file.open() as (content, _):
        for start in range(0, offset, chunks.CHUNK_BYTES):
            line += content.read(min(chunks.CHUNK_BYTES, offset - start)).count(b"\n")
    return f"line {line + 1}"


@contextmanager
def open_sequential(file: DataFile) -> Iterator[tuple[Any, IO[bytes]]]:
    """Like `file.open`, but raises an error on a huge run of whitespace, as in a decompression bomb."""
    with file.open() as (content, stored), io.BufferedReader(_BlankLimit(file, content)) as limited:
        yield limited, stored


class _BlankLimit(io.RawIOBase):
    """A stream that limits the length of a run of whitespace.

    It reads ahead to the end of each run, which is far faster than parsing the blank lines.
    """

    def __init__(self, file: DataFile, content: IO[bytes]) -> None:
        self._file, self._content = file, content
        self._ahead = memoryview(b"")
        self._offset = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def readinto(self, buffer: Any) -> int:
        if not self._ahead:
            self._ahead = memoryview(self._read_past_blanks(len(buffer)))
        count = min(len(buffer), len(self._ahead))
        buffer[:count], self._ahead = self._ahead[:count], self._ahead[count:]
        self._offset += count
        return count

    def _read_past_blanks(self, size: int) -> bytes:
        parts, blank_bytes = [part := self._content.read(size)], 0
        while part and part[0] in BLANK and part[-1] in BLANK and not part.translate(None, BLANK):
            blank_bytes += len(part)
            if blank_bytes > chunks.MAX_DOCUMENT_BYTES:
                raise UserError(
                    f"{self._file}, byte {self._offset:,}: over {chunks.MAX_DOCUMENT_BYTES >> 20} MiB of blank space "
                    "or empty rows follow. Remove them."
                )
            parts.append(part := self._content.read(min(blank_bytes, LOOK_AHEAD_BYTES)))
        return b"".join(parts)
