"""One reader for each format. A reader divides a file into segments, and reads a segment as chunks."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Protocol, cast, get_args

from llmtrain.config.data import BuiltInFormat
from llmtrain.data.files.extensions import FORMATS, extensions_of
from llmtrain.data.files.file import DataFile
from llmtrain.data.formats.chunks import Chunk, ReadOptions
from llmtrain.data.formats.plugin import PluginReader
from llmtrain.registry import look_up, register

BUILT_IN_FORMATS = get_args(BuiltInFormat)


class Reader(Protocol):
    def segments(self, file: DataFile, options: ReadOptions) -> list[int]:
        """How many chunks each of the file's segments is likely to have."""

    def read(self, file: DataFile, options: ReadOptions, segment: int) -> Iterator[Chunk]:
        """The segment's chunks, up to one marked as the last."""


@dataclass(frozen=True)
class BuiltIn:
    """A module that is a `Reader`. It is imported at first use, so a run on JSON Lines does not wait for pyarrow."""

    module: str


register("reader", "json")(BuiltIn("json_rows"))
register("reader", "parquet")(BuiltIn("parquet"))
register("reader", "arrow")(BuiltIn("arrow"))
register("reader", "csv")(BuiltIn("delimited"))
register("reader", "tsv")(BuiltIn("delimited"))
register("reader", "text")(BuiltIn("text"))
register("reader", "code")(BuiltIn("text"))
register("reader", "tokens")(BuiltIn("tokens"))


def is_plugin(format: str | None) -> bool:
    return format is not None and format not in BUILT_IN_FORMATS


def format_of(name: str, options: ReadOptions) -> str | None:
    return options.format or FORMATS.get(extensions_of(name)[0])


def format_for(file: DataFile, options: ReadOptions) -> str | None:
    return file.format or format_of(file.name, options)


def reader_for(file: DataFile, options: ReadOptions) -> Reader:
    format = format_for(file, options)
    assert format is not None
    return reader_named(format)


def reader_named(format: str) -> Reader:
    registered = look_up("reader", format, "data.format")
    if isinstance(registered, BuiltIn):
        return cast(Reader, import_module(f"{__name__}.{registered.module}"))
    return PluginReader(format, registered)
