"""A source: one entry of `data.train` or `data.val`, with its files.

- A *bundle* is a group of small files that are read together, as one chunk.
- A *unit* is a single file or a bundle. Each epoch reads the units in a shuffled order. A unit consists of segments,
  and a segment of chunks (see `llmtrain.data.formats.chunks`).
- A file's *slot* is its index in the list of files saved at the run's first start (the *first listing*). It stays
  the same when other files are removed.
- An *amendment* records that a file was repaired, edited, removed or skipped during the run.
"""

import json
import math
import re
import shlex
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from llmtrain.config.data import SourceConfig
from llmtrain.data.files.failures import BadFileError
from llmtrain.data.files.file import DataFile, FileAccessError
from llmtrain.data.formats import chunks, format_for, is_plugin, reader_for
from llmtrain.data.formats.chunks import BadRow, Chunk, Document, ReadOptions, Record
from llmtrain.data.token_cache import key_of
from llmtrain.errors import UserError
from llmtrain.storage.remote_files import RefusedError, UnreachableError

MIN_FILE_COST = 2048  # A smaller file counts as this many bytes, which limits the number of files in a bundle.
PER_SOURCE_SETTINGS = ("text_column", "text_split", "format", "token_dtype", "quoted", "include", "exclude")
SETTING_IN_MESSAGE = re.compile(rf"(?<= )data\.({'|'.join(PER_SOURCE_SETTINGS)})\b")

FileAction = Literal["repaired", "edited", "removed", "skipped"]


class ChunkAddress(NamedTuple):
    """Identifies a chunk within a source."""

    unit: int
    segment: int
    chunk: int

    def shifted(self, count: int) -> "ChunkAddress":
        return self._replace(chunk=self.chunk + count)


class Amendment(NamedTuple):
    action: FileAction
    slot: int
    old: DataFile  # The file before the amendment.

    @property
    def drops_file(self) -> bool:
        return self.action in ("removed", "skipped")


@dataclass(frozen=True)
class UsableRows:
    documents: list[Document]
    empty_rows: int
    bad_rows: list[BadRow]


@contextmanager
def prefix_errors(key: str) -> Iterator[None]:
    """Prefix the message of any `UserError` with the source's key, such as `data.train.web`."""
    try:
        yield
    except UserError as error:
        if str(error).startswith(key):
            raise
        # In a mixture, suggest the per-source setting, because a global one such as `data.text_column` affects all
        # sources.
        section = key if key.count(".") > 1 else "data"
        message = SETTING_IN_MESSAGE.sub(lambda setting: f"{section}.{setting[1]}", str(error))
        error.args = (f"{key}: {message}",)
        raise


@dataclass(frozen=True)
class Source:
    name: str
    key: str  # Such as "data.train.web".
    config: SourceConfig  # With the defaults from `data` filled in.
    files: list[DataFile]  # Without those that were removed or skipped.
    skip_bad_rows: bool = False
    amendments: tuple[Amendment, ...] = ()
    start_folder: str = ""  # The working directory in which a relative path was resolved.
    skip_files: tuple[str, ...] | None = None  # The entries of `data.skip_files`. None if skipping is impossible.
    listed_at: int = 0  # With a plug-in reader, the time at which this job started. Otherwise 0.
    _segments: dict[int, list[int]] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def label(self) -> str:
        """The key without "data.", such as "train.web".

        It prefixes file names in `data.skip_files` to make them unique.
        """
        return self.key.removeprefix("data.")

    @property
    def role(self) -> str:
        return self.label.partition(".")[0]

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

    @property
    def has_plugin_reader(self) -> bool:
        return is_plugin(self.config.format)

    @property
    def start_key(self) -> tuple[int, ...]:
        """An extra part for cache keys. With a plug-in reader it changes at each start, as the plug-in may change."""
        return (self.listed_at,) if self.listed_at else ()

    @cached_property
    def stored_bytes(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def is_emptied(self) -> bool:
        return bool(self.amendments) and not self.stored_bytes

    @cached_property
    def slots(self) -> list[DataFile | None]:
        """For each file of the first listing, its current version. None if it was removed or skipped."""
        dropped, files = {amendment.slot for amendment in self.amendments if amendment.drops_file}, iter(self.files)
        return [None if slot in dropped else next(files) for slot in range(len(self.files) + len(dropped))]

    @cached_property
    def first_listing(self) -> list[DataFile]:
        """Every file as it was first listed, including files that were later removed or skipped."""
        originals = {amendment.slot: amendment.old for amendment in reversed(self.amendments)}
        return [original for slot, file in enumerate(self.slots) if (original := originals.get(slot, file))]

    def amended(self, changes: Mapping[int, tuple[FileAction, DataFile | None]]) -> "Source":
        """A copy with the changes applied. `changes` maps a slot to an action and the new file (None if dropped)."""
        slots, amendments = list(self.slots), list(self.amendments)
        for slot, (action, new) in sorted(changes.items()):
            old, slots[slot] = slots[slot], new
            assert old is not None
            amendments.append(Amendment(action, slot, old))
        return replace(self, files=[file for file in slots if file], amendments=tuple(amendments))

    def version(self, slot: int) -> str:
        """An id for a file's content. It stays the same if the corpus is moved, and changes with each amendment."""
        return key_of(self.key, slot, self.first_listing[slot].size, self._times_amended[slot])

    @cached_property
    def _times_amended(self) -> Counter[int]:
        return Counter(amendment.slot for amendment in self.amendments)

    @cached_property
    def unit_slots(self) -> list[list[int]]:
        """The slots in each unit. Grouping uses the original file sizes, so that data positions survive amendments."""
        units: list[list[int]] = []
        bundle: list[int] = []
        bundle_bytes = 0
        for slot, file in enumerate(self.first_listing):
            cost = max(file.estimated_size, MIN_FILE_COST)
            if file.size == 0:
                continue
            if cost > chunks.CHUNK_BYTES // 4 or self.holds_tokens(file):
                units.append([slot])
                continue
            if not bundle or bundle_bytes + cost > chunks.CHUNK_BYTES:
                units.append(bundle := [])
                bundle_bytes = 0
            bundle.append(slot)
            bundle_bytes += cost
        return units

    @cached_property
    def units(self) -> list[list[DataFile]]:
        """Each unit's files. Amendments can leave a unit empty."""
        slots = self.slots
        return [[file for slot in unit if (file := slots[slot]) and file.size] for unit in self.unit_slots]

    def is_bundle(self, unit: int) -> bool:
        return len(self.unit_slots[unit]) > 1

    def amended_units(self, since: int) -> dict[int, list[Amendment]]:
        """Group the amendments by unit, skipping the first `since` amendments."""
        by_unit: dict[int, list[Amendment]] = {}
        if new_amendments := self.amendments[since:]:
            unit_of = {slot: unit for unit, slots in enumerate(self.unit_slots) for slot in slots}
            for amendment in new_amendments:
                if amendment.slot in unit_of:
                    by_unit.setdefault(unit_of[amendment.slot], []).append(amendment)
        return by_unit

    def holds_tokens(self, file: DataFile) -> bool:
        return format_for(file, self.options) == "tokens"

    def segments(self, unit: int) -> list[int]:
        """The estimated number of chunks in each of the unit's segments."""
        if self.is_bundle(unit) or not self.units[unit]:
            return [1]
        if unit not in self._segments:
            self._segments[unit] = self.file_segments(self.units[unit][0])
        return self._segments[unit]

    def read(self, unit: int, segment: int) -> Generator[Chunk, None, None]:
        if not self.units[unit] or segment >= len(self.segments(unit)):  # An amendment removed the segment.
            yield Chunk((), 0, last=True)
        elif self.is_bundle(unit):
            yield from self._read_bundle(self.units[unit])
        else:
            yield from self.read_file(self.units[unit][0], segment)

    def file_segments(self, file: DataFile) -> list[int]:
        reader = reader_for(file, self.options)  # Outside the `with`: a missing plug-in is not the file's fault.
        with self._file_error_context(file):
            return reader.segments(file, self.options)

    def read_file(self, file: DataFile, segment: int | None = None) -> Generator[Chunk, None, None]:
        """The chunks of one segment, or by default of the entire file."""

        def with_error_context(records: Iterable[Record]) -> Iterator[Record]:
            with self._file_error_context(file):
                yield from records

        reader = reader_for(file, self.options)
        for segment_index in range(len(self.file_segments(file))) if segment is None else [segment]:
            with self._file_error_context(file):
                for chunk in reader.read(file, self.options, segment_index):
                    is_lazy = isinstance(chunk.records, Iterator)
                    yield replace(chunk, records=with_error_context(chunk.records)) if is_lazy else chunk

    @contextmanager
    def _file_error_context(self, file: DataFile) -> Iterator[None]:
        """Turn a reader's error into a `BadFileError`, and add a hint on how to skip the file."""
        try:
            yield
        except (UnreachableError, BadFileError):
            raise
        except (FileAccessError, RefusedError) as error:
            error.args = (f"{error}{self.how_to_skip([file.name])}",)
            raise
        except UserError as error:
            with suppress(OSError):
                # A file that was replaced while it was open looks corrupt, so report the change instead.
                file.require_unchanged()
            raise self.bad_file(file, str(error)) from error

    def bad_file(self, file: DataFile, problem: str) -> BadFileError:
        slot = next(slot for slot, current in enumerate(self.slots) if current and current.name == file.name)
        error = BadFileError(
            f"{problem} If you repair the file, the same command works.{self.how_to_skip([file.name])}"
        )
        error.name, error.version = file.name, self.version(slot)
        return error

    def how_to_skip(self, names: list[str]) -> str:
        if self.skip_files is None:
            return ""
        entries = [*self.skip_files, *(f"{self.label}:{name}" for name in names)]
        value = json.dumps(entries, ensure_ascii=False, separators=(",", ":")) if len(entries) > 1 else entries[0]
        return f" To skip {'them' if len(names) > 1 else 'it'}, add {shlex.quote(f'data.skip_files={value}')}"

    def _read_bundle(self, files: list[DataFile]) -> Iterator[Chunk]:
        stored_bytes = 0.0

        def records() -> Iterator[Record]:
            nonlocal stored_bytes
            for file in files:
                for chunk in self.read_file(file):
                    stored_bytes += chunk.stored_bytes
                    yield from chunk.records

        # A bundle is one chunk, unless its files decompress to much more than the estimate.
        return chunks.group(records(), lambda: stored_bytes, math.ceil(1.5 * chunks.CHUNK_BYTES))

    def usable(self, chunk: Chunk) -> UsableRows:
        """Sort a chunk's records into documents, empty rows and bad rows.

        A bad row raises an error unless `skip_bad_rows` is set.
        """
        documents: list[Document] = []
        num_empty, bad_rows = 0, []
        for record in chunk.records:
            if isinstance(record, BadRow):
                if not self.skip_bad_rows:
                    problem = f"{record}, or set data.skip_bad_rows=true to skip such rows."
                    raise self.bad_file(record.file, problem)
                bad_rows.append(record)
            elif record is None or len(record) == 0:
                num_empty += 1
            else:
                documents.append(record)
        return UsableRows(documents, num_empty, bad_rows)
