"""Text, Markdown and source code: a document is a file, a line, a paragraph, or what lies between separators."""

import codecs
import io
import re
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

from llmtrain.config.data import TextSplit
from llmtrain.data.files.credentials import has_private_key
from llmtrain.data.files.extensions import MARKUP, extensions_of
from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import blocks, chunks, format_for
from llmtrain.data.formats.chunks import Chunk, ReadOptions, Record, not_utf8
from llmtrain.errors import UserError

LINE = rb"[^\S\n]*+\S.*"  # That is not blank.
PATTERNS = {"line": re.compile(rb"(?m)^" + LINE), "paragraph": re.compile(rb"(?m)^%b(?:\n%b)*+" % (LINE, LINE))}
SEPARATOR = re.compile(rb"<\|(?:endoftext|end_of_text|startoftext|begin_of_text)\|>")
REST_OF_LINE = re.compile(rb"[ \t\r]*(\n|\Z)")
QUOTES = {b'""', b"''", b"``", b"()", b"[]"}

Span = tuple[int, int]


def whole_bytes() -> int:
    """The largest file that stays one document. Even with CRLF it fits in one block."""
    return chunks.CHUNK_BYTES // 2


def segments(file: DataFile, options: ReadOptions) -> list[int]:
    return blocks.segments(file)


def read(file: DataFile, options: ReadOptions, segment: int) -> Iterator[Chunk]:
    split, code = options.text_split, format_for(file, options) == "code"

    def end_within(line: bytes, overrun: int) -> int:
        too_far = overrun > 2 * chunks.CHUNK_BYTES
        if not code and _has_separators(file, whole_bytes()):
            return next((end for _, end in _separators(line, _is_markup(file))), len(line) * too_far)
        return len(line) * (_is_cut(line) or too_far if split == "file" else not line.strip())

    for block in blocks.read(file, segment, None if split == "line" else end_within):
        yield Chunk(_records(block, split, code), block.stored_bytes, block.last)


def separated(text: str) -> list[str]:
    """The documents that the separators in a text file's content divide it into."""
    content = text.encode()
    return [content[start:end].decode() for start, end in _between_separators(content, markup=False)]


def _is_markup(file: DataFile) -> bool:
    return extensions_of(file.name)[0] in MARKUP


def _separators(content: bytes, markup: bool) -> Iterator[Span]:
    """A separator in quotes or amid words is only being mentioned. In Markdown, one needs a line of its own."""
    for match in SEPARATOR.finditer(content):
        start, end = match.span()
        before, ends_line = content[max(0, start - 1) : start], REST_OF_LINE.match(content, end)
        if markup:
            mentioned = before not in b"\n" or not ends_line
        else:
            mentioned = before + content[end : end + 1] in QUOTES or (before == b" " and not ends_line)
        if not mentioned:
            yield start, end


@lru_cache(maxsize=256)
def _has_separators(file: DataFile, within: int) -> bool:
    """If so, a large file is cut only at its separators."""
    with file.open() as (content, _):
        return any(_separators(content.read(within), _is_markup(file)))


def _between_separators(content: bytes, markup: bool) -> list[Span]:
    if b"|" not in content or not (separators := list(_separators(content, markup))):
        return [(0, len(content))]
    starts, ends = [0, *(end for _, end in separators)], [*(start for start, _ in separators), len(content)]
    return _trimmed(content, list(zip(starts, ends, strict=True)))


def _trimmed(content: bytes, spans: list[Span]) -> list[Span]:
    """Without the line ends that set the separators apart. A first line keeps its indentation."""
    trimmed = []
    for start, end in spans:
        if text := content[start:end].rstrip():
            blank = len(text) - len(text.lstrip())
            trimmed.append((start + text.rfind(b"\n", 0, blank) + 1, start + len(text)))
    return trimmed


def _is_cut(line: bytes) -> bool:
    """Once in an eighth of a chunk, on average. It goes by content, so a byte-order mark or CRLF moves no cut."""
    line = line.rstrip(b"\r\n")
    return zlib.crc32(line) % (chunks.CHUNK_BYTES // 8) < len(line)


def _records(block: blocks.Block, split: TextSplit, code: bool) -> Iterator[Record]:
    content = block.content
    if b"\r" in content:  # Looking for one byte is many times faster than for two.
        content = content.replace(b"\r\n", b"\n")

    def place(offset: int) -> str:
        return block.place(content.count(b"\n", 0, offset))

    # The listing saw only the file's start. It counts as an empty row.
    if code and (not is_text(content) or has_private_key(content)):
        yield None
        return
    if (nul := content.find(b"\0")) >= 0:
        raise UserError(
            f"{block.file}, {place(nul)}: a NUL byte, so this is likely UTF-16 or an archive, not UTF-8 text. "
            "Save it as UTF-8, unpack it, or remove the byte."
        )
    for start, end in _spans(block, content, split, code):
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


def is_text(content: bytes, *, complete: bool = True) -> bool:
    """Whether it is UTF-8 with no NUL byte. Unless it is `complete`, it may end within a character."""
    try:
        codecs.utf_8_decode(content, "strict", complete)
    except UnicodeDecodeError:
        return False
    return b"\0" not in content


def _spans(block: blocks.Block, content: bytes, split: TextSplit, code: bool) -> Iterator[Span]:
    whole = [(0, len(content))]
    spans = whole if code else _between_separators(content, _is_markup(block.file))
    large = block.offset or not block.last or len(content) > whole_bytes()
    if split != "file":
        for start, end in spans:
            for match in PATTERNS[split].finditer(content[start:end]):
                first, last = match.span()
                yield start + first, start + last
    elif not large:
        yield from spans if content else ()
    elif not code and _has_separators(block.file, whole_bytes()):
        yield from _trimmed(content, spans)
    else:
        for span in spans:
            yield from _cut_by_content(content, *span)


def _cut_by_content(content: bytes, start: int, stop: int) -> Iterator[Span]:
    end = start
    for line in io.BytesIO(content[start:stop]):
        end += len(line)
        if _is_cut(line):
            yield start, end
            start = end
    if start < stop:
        yield start, stop
