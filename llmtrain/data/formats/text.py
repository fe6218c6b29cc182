"""Read text, Markdown and source code.

A document is a file, a line, a paragraph, or the text between separators such as `<|endoftext|>`.
"""

import codecs
import io
import re
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

from llmtrain.config.data import TextSplit
from llmtrain.data.files.extensions import MARKUP, extensions_of
from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import chunks, lines
from llmtrain.data.formats.chunks import Chunk, ReadOptions, Record, not_utf8
from llmtrain.errors import UserError

LINE = rb"[^\S\n]*+\S.*"  # A line that is not blank.
PATTERNS = {"line": re.compile(rb"(?m)^" + LINE), "paragraph": re.compile(rb"(?m)^%b(?:\n%b)*+" % (LINE, LINE))}
SEPARATOR = re.compile(rb"<\|(?:endoftext|end_of_text|startoftext|begin_of_text)\|>")
REST_OF_LINE = re.compile(rb"[ \t\r]*(\n|\Z)")
QUOTES = {b'""', b"''", b"``", b"()", b"[]"}
# Matches a private key's header followed by the start of its body. The header alone is not enough, because it also
# appears in code that handles keys. The line break between them may be escaped, as in JSON.
PRIVATE_KEY = re.compile(rb"PRIVATE KEY(?: BLOCK)?-----(?:[\s\"'+,]|\\[rn])*(?:[A-Za-z0-9+/]{32}|Proc-Type:|Version:)")

Span = tuple[int, int]


def max_unsplit_bytes() -> int:
    """The maximum size of a file that is kept as one document. Such a file fits in one chunk even with CRLF endings."""
    return chunks.CHUNK_BYTES // 2


def segments(file: DataFile, options: ReadOptions) -> list[int]:
    return lines.segments(file)


def read(file: DataFile, options: ReadOptions, segment: int) -> Iterator[Chunk]:
    split, is_code = options.text_split, (file.format or options.format) == "code"

    def find_end(line: bytes, overrun: int) -> int:
        too_far = overrun > 2 * chunks.CHUNK_BYTES
        if not is_code and _has_separators(file, max_unsplit_bytes()):
            return next((end for _, end in _separators(line, _is_markup(file))), len(line) if too_far else 0)
        ends_document = (_is_split_point(line) or too_far) if split == "file" else not line.strip()
        return len(line) if ends_document else 0

    for part in lines.read(file, segment, None if split == "line" else find_end):
        yield Chunk(_records(part, split, is_code), part.stored_bytes, part.last)


def split_at_separators(text: str) -> list[str]:
    """Split a text file's content into documents at its separators."""
    content = text.encode()
    return [content[start:end].decode() for start, end in _between_separators(content, markup=False)]


def _is_markup(file: DataFile) -> bool:
    return extensions_of(file.name)[0] in MARKUP


def _separators(content: bytes, markup: bool) -> Iterator[Span]:
    """Yield the spans of the document separators.

    A separator in quotes or in mid-sentence is ordinary text. In Markdown, a separator must be on a line of its own.
    """
    for match in SEPARATOR.finditer(content):
        start, end = match.span()
        before, ends_line = content[max(0, start - 1) : start], REST_OF_LINE.match(content, end)
        if markup:
            is_ordinary_text = before not in b"\n" or not ends_line
        else:
            is_ordinary_text = before + content[end : end + 1] in QUOTES or (before == b" " and not ends_line)
        if not is_ordinary_text:
            yield start, end


@lru_cache(maxsize=256)
def _has_separators(file: DataFile, first_bytes: int) -> bool:
    """Whether a separator occurs near the start of the file. If so, a large file is split only at separators."""
    with file.open() as (content, _):
        return any(_separators(content.read(first_bytes), _is_markup(file)))


def _between_separators(content: bytes, markup: bool) -> list[Span]:
    if b"|" not in content or not (separators := list(_separators(content, markup))):
        return [(0, len(content))]
    starts, ends = [0, *(end for _, end in separators)], [*(start for start, _ in separators), len(content)]
    return _trimmed(content, list(zip(starts, ends, strict=True)))


def _trimmed(content: bytes, spans: list[Span]) -> list[Span]:
    """Strip the whitespace around each span, but keep its first line's indentation."""
    trimmed = []
    for start, end in spans:
        if text := content[start:end].rstrip():
            leading_whitespace = len(text) - len(text.lstrip())
            trimmed.append((start + text.rfind(b"\n", 0, leading_whitespace) + 1, start + len(text)))
    return trimmed


def _is_split_point(line: bytes) -> bool:
    """Whether to split a large file after this line, which happens about 8 times per chunk.

    The result depends on a hash of the line's text, so a byte-order mark or CRLF endings do not move the split points.
    """
    line = line.rstrip(b"\r\n")
    return zlib.crc32(line) % (chunks.CHUNK_BYTES // 8) < len(line)


def _records(part: lines.LineRange, split: TextSplit, is_code: bool) -> Iterator[Record]:
    content = part.content
    if b"\r" in content:  # Searching for one byte is many times faster than searching for two.
        content = content.replace(b"\r\n", b"\n")

    def where(offset: int) -> str:
        return part.where(content.count(b"\n", 0, offset))

    # File selection checked at most the start of a code file. If the rest is binary or has a private key, count it as
    # an empty row.
    if is_code and (not is_text(content) or PRIVATE_KEY.search(content)):
        yield None
        return
    if (nul := content.find(b"\0")) >= 0:
        raise UserError(
            f"{part.file}, {where(nul)}: a NUL byte, so this is likely UTF-16 or an archive, not UTF-8 text. "
            "Save it as UTF-8, unpack it, or remove the byte."
        )
    for start, end in _document_spans(part, content, split, is_code):
        try:
            yield content[start:end].decode()
        except UnicodeDecodeError:
            yield from _without_bad_lines(part.file, content[start:end], start, where)


def _without_bad_lines(file: DataFile, document: bytes, offset: int, where: Callable[[int], str]) -> Iterator[Record]:
    """Yields a bad row for each line that is not UTF-8, and then the document without those lines."""
    kept = []
    for line in document.split(b"\n"):
        try:
            kept.append(line.decode())
        except UnicodeDecodeError:
            yield not_utf8(file, partial(where, offset))
        offset += len(line) + 1
    if any(kept):
        yield "\n".join(kept)


def is_text(content: bytes, *, complete: bool = True) -> bool:
    """Whether the content is UTF-8 with no NUL byte. If it is not `complete`, it may end inside a character."""
    try:
        codecs.utf_8_decode(content, "strict", complete)
    except UnicodeDecodeError:
        return False
    return b"\0" not in content


def _document_spans(part: lines.LineRange, content: bytes, split: TextSplit, is_code: bool) -> Iterator[Span]:
    spans = [(0, len(content))] if is_code else _between_separators(content, _is_markup(part.file))
    is_large = part.offset or not part.last or len(content) > max_unsplit_bytes()
    if split != "file":
        for start, end in spans:
            for match in PATTERNS[split].finditer(content[start:end]):
                first, last = match.span()
                yield start + first, start + last
    elif not is_large:
        yield from spans if content else ()
    elif not is_code and _has_separators(part.file, max_unsplit_bytes()):
        yield from _trimmed(content, spans)
    else:
        for span in spans:
            yield from _split_by_content(content, *span)


def _split_by_content(content: bytes, start: int, stop: int) -> Iterator[Span]:
    end = start
    for line in io.BytesIO(content[start:stop]):
        end += len(line)
        if _is_split_point(line):
            yield start, end
            start = end
    if start < stop:
        yield start, stop
