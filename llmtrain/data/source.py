"""A source: its settings, its files, and the address of every chunk in them."""

import math
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import NamedTuple

from llmtrain.config.data import SourceConfig
from llmtrain.data.files import DataFile
from llmtrain.data.formats import chunks, format_of, reader_for
from llmtrain.data.formats.chunks import BadRow, Chunk, Document, ReadOptions, Record
from llmtrain.errors import UserError

MIN_FILE_COST = 2048  # So that a unit has a bounded number of files to open.
READER_SETTING = re.compile(rf"(?<= )data\.({'|'.join(option.name for option in fields(ReadOptions))})\b")


class Address(NamedTuple):
    unit: int
    segment: int
    chunk: int

    def shifted(self, count: int) -> "Address":
        return self._replace(chunk=self.chunk + count)


@dataclass(frozen=True)
class Usable:
    documents: list[Document]
    empty_rows: int
    bad_rows: list[BadRow]


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Start the message of any error with the setting that led to it."""
    try:
        yield
    except UserError as error:
        if str(error).startswith(key):
            raise
        # In a mixture, a change to `data.text_column` would break the other sources.
        owner = key if key.count(".") > 1 else "data"
        message = READER_SETTING.sub(lambda setting: f"{owner}.{setting[1]}", str(error))
        raise type(error)(f"{key}: {message}") from error


@dataclass(frozen=True)
class Source:
    name: str
    key: str  # Such as "data.train.web".
    config: SourceConfig  # With the settings of `data` filled in.
    files: list[DataFile]
    skip_bad_rows: bool = False
    _segments: dict[int, list[int]] = field(default_factory=dict, init=False, compare=False, repr=False)

    @cached_property
    def options(self) -> ReadOptions:
        config = self.config
        return ReadOptions(
            config.text_column or "text",
            config.text_split or "file",
            config.format,
            config.token_dtype,
            config.quoted or "auto",
        )

    @cached_property
    def stored_bytes(self) -> int:
        return sum(file.size for file in self.files)

    @cached_property
    def units(self) -> list[list[DataFile]]:
        """What is shuffled: a file, or small files that fill a chunk together."""
        units: list[list[DataFile]] = []
        bundle: list[DataFile] = []
        filled = 0
        for file in self.files:
            cost = max(file.likely_size, MIN_FILE_COST)
            if file.size == 0:
                continue
            if cost > chunks.CHUNK_BYTES // 4 or self.holds_tokens(file):
                units.append([file])
                continue
            if not bundle or filled + cost > chunks.CHUNK_BYTES:
                units.append(bundle := [])
                filled = 0
            bundle.append(file)
            filled += cost
        return units

    def holds_tokens(self, file: DataFile) -> bool:
        return format_of(file.name, self.options) == "tokens"

    def segments(self, unit: int) -> list[int]:
        """How many chunks each of a unit's segments is likely to have."""
        if unit not in self._segments:
            file, *others = self.units[unit]
            self._segments[unit] = [1] if others else reader_for(file, self.options).segments(file, self.options)
        return self._segments[unit]

    def read(self, unit: int, segment: int) -> Generator[Chunk, None, None]:
        file, *others = self.units[unit]
        if others:
            yield from self._read_bundle(self.units[unit])
        else:
            yield from reader_for(file, self.options).read(file, self.options, segment)

    def _read_bundle(self, files: list[DataFile]) -> Iterator[Chunk]:
        stored = 0.0

        def records() -> Iterator[Record]:
            nonlocal stored
            for file in files:
                reader = reader_for(file, self.options)
                for segment in range(len(reader.segments(file, self.options))):
                    for chunk in reader.read(file, self.options, segment):
                        stored += chunk.stored_bytes
                        yield from chunk.records

        # Cut only if the files turn out much larger than they looked.
        return chunks.cut(records(), lambda: stored, math.ceil(1.5 * chunks.CHUNK_BYTES))

    def usable(self, chunk: Chunk) -> Usable:
        documents: list[Document] = []
        empty, bad = 0, []
        for record in chunk.records:
            if isinstance(record, BadRow):
                if not self.skip_bad_rows:
                    raise UserError(f"{record}, or set data.skip_bad_rows=true to leave such rows out.")
                bad.append(record)
            elif record is None or len(record) == 0:
                empty += 1
            else:
                documents.append(record)
        return Usable(documents, empty, bad)
