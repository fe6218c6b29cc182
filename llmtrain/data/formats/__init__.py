"""One reader for each format. A reader divides a file into segments, and reads a segment as chunks."""

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Protocol, cast

from llmtrain.config.data import Format
from llmtrain.data.extensions import FORMATS, extensions_of
from llmtrain.data.files import DataFile
from llmtrain.data.formats.chunks import Chunk, ReadOptions

# Named, not imported, so that a run on JSON Lines does not wait for pyarrow.
READERS: dict[Format, str] = {
    "json": "json_rows",
    "parquet": "parquet",
    "arrow": "arrow",
    "csv": "delimited",
    "tsv": "delimited",
    "text": "text",
    "code": "text",
    "tokens": "tokens",
}


class Reader(Protocol):
    def segments(self, file: DataFile, options: ReadOptions) -> list[int]:
        """How many chunks each of the file's segments is likely to have."""

    def read(self, file: DataFile, options: ReadOptions, segment: int) -> Iterator[Chunk]:
        """The segment's chunks, up to one marked as the last."""


def format_of(name: str, options: ReadOptions) -> Format | None:
    return options.format or FORMATS.get(extensions_of(name)[0])


def format_for(file: DataFile, options: ReadOptions) -> Format | None:
    return file.format or format_of(file.name, options)


def reader_for(file: DataFile, options: ReadOptions) -> Reader:
    kind = format_for(file, options)
    assert kind is not None
    return _reader(kind)


@cache
def _reader(kind: Format) -> Reader:
    return cast(Reader, import_module(f"{__name__}.{READERS[kind]}"))
