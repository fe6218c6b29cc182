"""Cut a file of lines into blocks of whole lines, or of whole runs of lines."""

import codecs
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import blank, chunks

# Past these offsets, counting lines would hold up an error for too long.
MAX_COUNTED_BYTES = 8 << 30
MAX_COUNTED_REMOTE_BYTES = 64 << 20

# Given a line and the bytes that a block has run over: how much of the line ends the block, or 0 to read on.
EndWithin = Callable[[bytes, int], int]


@dataclass(frozen=True)
class Block:
    file: DataFile
    offset: int
    content: bytes
    stored_bytes: int
    last: bool

    def place(self, line: int) -> str:
        """Where the block's line, counted from 0, is in the file."""
        return _place(self.file, self.offset, line)


def likely_chunks(file: DataFile) -> int:
    return max(1, math.ceil(file.likely_size / chunks.CHUNK_BYTES))


def segments(file: DataFile) -> list[int]:
    """Byte ranges; but a compressed file can only be read from its start."""
    return [likely_chunks(file)] if file.compression else [1] * likely_chunks(file)


def read(file: DataFile, segment: int, end_within: EndWithin | None = None) -> Iterator[Block]:
    return _in_order(file, end_within) if file.compression else _range(file, segment, end_within)


def _range(file: DataFile, segment: int, end_within: EndWithin | None) -> Iterator[Block]:
    with file.open() as (content, _):

        def boundary(offset: int) -> int:
            if offset == 0 or offset >= file.size:
                return min(offset, file.size)
            content.seek(offset - 1)
            return offset - 1 + len(_finish(file, content, end_within)[0])

        start, end = (boundary(index * chunks.CHUNK_BYTES) for index in (segment, segment + 1))
        content.seek(start)
        yield Block(file, start, _without_mark(content.read(end - start), start), end - start, last=True)


def _in_order(file: DataFile, end_within: EndWithin | None) -> Iterator[Block]:
    with blank.opened(file) as (content, stored):
        end, last, carried = 0, False, b""
        while not last:
            start, stored_start, block = content.tell() - len(carried), stored.tell(), b""
            # Blocks end where they would in the plain file, so that both give the same documents.
            end += chunks.CHUNK_BYTES
            if content.tell() < end:
                block = carried + content.read(end - 1 - content.tell())
                ending, carried = _finish(file, content, end_within)
                block += ending
            if last := not content.peek(1):
                block += carried
            yield Block(file, start, _without_mark(block, start), stored.tell() - stored_start, last)


def _finish(file: DataFile, content: IO[bytes], end_within: EndWithin | None) -> tuple[bytes, bytes]:
    """Read to the end of this line, and on to where a block may end. Also return the rest of that last line."""
    start, rest = content.tell(), b""
    read = bytearray(content.readline(chunks.MAX_DOCUMENT_BYTES + 1))
    while end_within and len(read) <= chunks.MAX_DOCUMENT_BYTES:
        line = content.readline(chunks.MAX_DOCUMENT_BYTES + 1)
        read += line
        if not line or (kept := end_within(line, len(read))):
            rest = line and line[kept:]
            break
    if len(read) > chunks.MAX_DOCUMENT_BYTES:
        raise chunks.too_large(file, _place(file, start, 0))
    return bytes(read[: len(read) - len(rest)]), rest


def _without_mark(block: bytes, offset: int) -> bytes:
    return block.removeprefix(codecs.BOM_UTF8) if offset == 0 else block


def _place(file: DataFile, offset: int, line: int) -> str:
    if offset > (MAX_COUNTED_REMOTE_BYTES if file.remote else MAX_COUNTED_BYTES):
        return f"line {line + 1} counting from byte {offset}"
    with file.open() as (content, _):
        for start in range(0, offset, chunks.CHUNK_BYTES):
            line += content.read(min(chunks.CHUNK_BYTES, offset - start)).count(b"\n")
    return f"line {line + 1}"
