"""One reader per file format. A reader divides a file into segments, and reads a segment as chunks (see `chunks`)."""

from collections.abc import Iterator
from importlib import import_module
from typing import Protocol, cast

from llmtrain.config.data import BuiltInFormat
from llmtrain.data.files.extensions import FORMATS, extensions_of
from llmtrain.data.files.file import DataFile
from llmtrain.data.formats.chunks import Chunk, ReadOptions
from llmtrain.data.formats.plugin import PluginReader

# Each module is a `Reader`. It is imported on first use, so that a run on JSON Lines does not wait for pyarrow.
READER_MODULES: dict[BuiltInFormat, str] = {
    "json": "json_rows",
    "parquet": "parquet",
    "arrow": "arrow",
    "csv": "csv_rows",
    "tsv": "csv_rows",
    "text": "text",
    "code": "text",
    "tokens": "tokens",
}


class Reader(Protocol):
    def segments(self, file: DataFile, options: ReadOptions) -> list[int]:
        """The estimated number of chunks in each of the file's segments."""

    def read(self, file: DataFile, options: ReadOptions, segment: int) -> Iterator[Chunk]:
        """Yield the segment's chunks. The final chunk has `last=True`."""


def is_plugin(format: str | None) -> bool:
    return format is not None and format not in READER_MODULES


def format_by_name(name: str, options: ReadOptions) -> str | None:
    return options.format or FORMATS.get(extensions_of(name)[0])


def format_for(file: DataFile, options: ReadOptions) -> str | None:
    return file.format or format_by_name(file.name, options)


def reader_for(file: DataFile, options: ReadOptions) -> Reader:
    format = format_for(file, options)
    assert format is not None
    if format in READER_MODULES:
        return cast(Reader, import_module(f"{__name__}.{READER_MODULES[format]}"))
    return PluginReader(format)
