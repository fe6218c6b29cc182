"""Cut a file of lines into blocks of whole lines, or of whole runs of lines."""

import codecs
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

from llmtrain.data.files import DataFile
from llmtrain.data.formats import chunks

# Past these offsets, counting lines would hold up an error for too long.
MAX_COUNTED_BYTES = 8 << 30
MAX_COUNTED_REMOTE_BYTES = 64 << 20

# Whether a block may end after this line, given how many bytes it has run over.
MayEnd = Callable[[bytes, int], bool]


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


def read(file: DataFile, segment: int, may_end: MayEnd | None = None) -> Iterator[Block]:
    with file.open() as (content, stored):

        def boundary(offset: int) -> int:
            if offset == 0 or offset >= file.size:
                return min(offset, file.size)
            content.seek(offset - 1)
            return offset - 1 + len(_finish(file, content, may_end))

        if not file.compression:
            start, end = (boundary(index * chunks.CHUNK_BYTES) for index in (segment, segment + 1))
            content.seek(start)
            yield Block(file, start, _without_mark(content.read(end - start), start), end - start, last=True)
            return
        end, last = 0, False
        while not last:
            start, stored_start = content.tell(), stored.tell()
            # Blocks end where they would in the plain file, so that both give the same documents.
            end += chunks.CHUNK_BYTES
            block = content.read(end - 1 - start) + _finish(file, content, may_end) if start < end else b""
            last = not content.peek(1)  # type: ignore[attr-defined]
            yield Block(file, start, _without_mark(block, start), stored.tell() - stored_start, last)


def _finish(file: DataFile, content: IO[bytes], may_end: MayEnd | None) -> bytes:
    """Read to the end of this line, and on to one that a block may end with."""
    start = content.tell()
    read = bytearray(content.readline(chunks.MAX_DOCUMENT_BYTES + 1))
    while may_end and len(read) <= chunks.MAX_DOCUMENT_BYTES:
        line = content.readline(chunks.MAX_DOCUMENT_BYTES + 1)
        read += line
        if not line or may_end(line, len(read)):
            break
    if len(read) > chunks.MAX_DOCUMENT_BYTES:
        raise chunks.too_large(file, _place(file, start, 0))
    return bytes(read)


def _without_mark(block: bytes, offset: int) -> bytes:
    return block.removeprefix(codecs.BOM_UTF8) if offset == 0 else block


def _place(file: DataFile, offset: int, line: int) -> str:
    if offset > (MAX_COUNTED_REMOTE_BYTES if file.remote else MAX_COUNTED_BYTES):
        return f"line {line + 1} counting from byte {offset}"
    with file.open() as (content, _):
        for start in range(0, offset, chunks.CHUNK_BYTES):
            line += content.read(min(chunks.CHUNK_BYTES, offset - start)).count(b"\n")
    return f"line {line + 1}"
