"""Text and Markdown: a document is a file, a line or a paragraph."""

import io
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial

from llmtrain.config.data import TextSplit
from llmtrain.data.files import DataFile
from llmtrain.data.formats import blocks, chunks
from llmtrain.data.formats.chunks import Chunk, ReadOptions, Record, not_utf8
from llmtrain.errors import UserError

LINE = rb"[^\S\n]*+\S.*"  # That is not blank.
PATTERNS = {"line": re.compile(rb"(?m)^" + LINE), "paragraph": re.compile(rb"(?m)^%b(?:\n%b)*+" % (LINE, LINE))}


def whole_bytes() -> int:
    """The largest file that stays one document. Even with CRLF it fits in one block."""
    return chunks.CHUNK_BYTES // 2


def segments(file: DataFile, options: ReadOptions) -> list[int]:
    return blocks.segments(file)


def read(file: DataFile, options: ReadOptions, segment: int) -> Iterator[Chunk]:
    may_end: dict[TextSplit, blocks.MayEnd | None] = {
        "file": lambda line, overrun: _is_cut(line) or overrun > 2 * chunks.CHUNK_BYTES,
        "line": None,
        "paragraph": lambda line, _: not line.strip(),
    }
    for block in blocks.read(file, segment, may_end[options.text_split]):
        yield Chunk(_records(block, options.text_split), block.stored_bytes, block.last)


def _is_cut(line: bytes) -> bool:
    """Once in an eighth of a chunk, on average. It goes by content, so a byte-order mark or CRLF moves no cut."""
    line = line.rstrip(b"\r\n")
    return zlib.crc32(line) % (chunks.CHUNK_BYTES // 8) < len(line)


def _records(block: blocks.Block, split: TextSplit) -> Iterator[Record]:
    content = block.content.replace(b"\r\n", b"\n")

    def place(offset: int) -> str:
        return block.place(content.count(b"\n", 0, offset))

    if (nul := content.find(b"\0")) >= 0:
        raise UserError(
            f"{block.file}, {place(nul)}: a NUL byte, so this is likely UTF-16 or an archive, not UTF-8 text. "
            "Save it as UTF-8, unpack it, or remove the byte."
        )
    for start, end in _spans(block, content, split):
        try:
            yield content[start:end].decode()
        except UnicodeDecodeError:
            yield from _line_by_line(block.file, content[start:end], start, place)


def _line_by_line(file: DataFile, document: bytes, offset: int, place: Callable[[int], str]) -> Iterator[Record]:
    """A bad row for each line that is not UTF-8, then the document without them."""
    kept = []
    for line in document.split(b"\n"):
        try:
            kept.append(line.decode())
        except UnicodeDecodeError:
            yield not_utf8(file, partial(place, offset))
        offset += len(line) + 1
    if any(kept):
        yield "\n".join(kept)


def _spans(block: blocks.Block, content: bytes, split: TextSplit) -> Iterator[tuple[int, int]]:
    if split != "file":
        yield from (match.span() for match in PATTERNS[split].finditer(content))
        return
    start = end = 0
    if block.offset or not block.last or len(content) > whole_bytes():
        for line in io.BytesIO(content):
            end += len(line)
            if _is_cut(line):
                yield start, end
                start = end
    if start < len(content):
        yield start, len(content)
