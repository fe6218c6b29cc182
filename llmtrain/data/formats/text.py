"""Text and Markdown: a document is a file, a line or a paragraph."""

import re
from collections.abc import Iterator
from functools import partial

from llmtrain.config.data import TextSplit
from llmtrain.data.files import DataFile
from llmtrain.data.formats import blocks
from llmtrain.data.formats.chunks import Chunk, ReadOptions, Record, not_utf8

DOCUMENTS: dict[TextSplit, re.Pattern[bytes]] = {
    "file": re.compile(rb"(?s).+"),
    "line": re.compile(rb"(?m)^[^\S\n]*+\S.*"),
    "paragraph": re.compile(rb"(?m)^[^\S\n]*+\S.*(?:\n[^\S\n]*+\S.*)*+"),
}


def segments(file: DataFile, options: ReadOptions) -> list[int]:
    return blocks.segments(file)


def read(file: DataFile, options: ReadOptions, segment: int) -> Iterator[Chunk]:
    for block in blocks.read(file, segment, paragraphs=options.text_split == "paragraph"):
        yield Chunk(_records(block, options.text_split), block.stored_bytes, block.last)


def _records(block: blocks.Block, split: TextSplit) -> Iterator[Record]:
    content = block.content.replace(b"\r\n", b"\n")

    def place(offset: int) -> str:
        return block.place(content.count(b"\n", 0, offset))

    for document in DOCUMENTS[split].finditer(content):
        try:
            yield document[0].decode()
        except UnicodeDecodeError as error:
            yield not_utf8(block.file, partial(place, document.start() + error.start))
