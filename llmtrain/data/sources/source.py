"""A source: its settings, its files, and the address of every chunk in them."""

import json
import math
import re
import shlex
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Literal, NamedTuple

from llmtrain.config.data import SourceConfig
from llmtrain.data.cache import key_of
from llmtrain.data.files.failures import BadFileError
from llmtrain.data.files.file import DataFile, FileAccessError
from llmtrain.data.formats import chunks, format_for, is_plugin, reader_for
from llmtrain.data.formats.chunks import BadRow, Chunk, Document, ReadOptions, Record
from llmtrain.errors import UserError
from llmtrain.storage.remote_files import RefusedError, UnreachableError

MIN_FILE_COST = 2048  # So that a unit has a bounded number of files to open.
READER_SETTING = re.compile(rf"(?<= )data\.({'|'.join(option.name for option in fields(ReadOptions))})\b")

FileAction = Literal["repaired", "edited", "removed", "skipped"]


class Address(NamedTuple):
    unit: int
    segment: int
    chunk: int

    def shifted(self, count: int) -> "Address":
        return self._replace(chunk=self.chunk + count)


class Amendment(NamedTuple):
    action: FileAction
    slot: int  # The file's index in the source's first listing.
    old: DataFile  # As it was before.

    @property
    def drops_file(self) -> bool:
        return self.action in ("removed", "skipped")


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
        error.args = (f"{key}: {message}",)
        raise


@dataclass(frozen=True)
class Source:
    name: str
    key: str  # Such as "data.train.web".
    config: SourceConfig  # With the settings of `data` filled in.
    files: list[DataFile]  # Without those that were removed or skipped.
    skip_bad_rows: bool = False
    amendments: tuple[Amendment, ...] = ()
    start_folder: str = ""  # From which a relative path led to the files.
    skip_files: tuple[str, ...] | None = None  # What `data.skip_files` has so far. None if no more can be skipped.
    listed_at: int = 0  # If it has a user's reader, the time of this start. See `with_listing_times`.
    _segments: dict[int, list[int]] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def label(self) -> str:
        """Such as "train.web". `data.skip_files` puts it before a file's name, which two sources may share."""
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
        """Part of the key of whatever is remembered about a file's text, so that an edited reader finds none of it."""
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
        dropped, files = {each.slot for each in self.amendments if each.drops_file}, iter(self.files)
        return [None if slot in dropped else next(files) for slot in range(len(self.files) + len(dropped))]

    @cached_property
    def first_listing(self) -> list[DataFile]:
        first = {each.slot: each.old for each in reversed(self.amendments)}
        return [listed for slot, file in enumerate(self.slots) if (listed := first.get(slot, file))]

    def amended(self, changes: Mapping[int, tuple[FileAction, DataFile | None]]) -> "Source":
        """With these slots changed: each by an action, to a new version or to none."""
        slots, amendments = list(self.slots), list(self.amendments)
        for slot, (action, new) in sorted(changes.items()):
            old, slots[slot] = slots[slot], new
            assert old is not None
            amendments.append(Amendment(action, slot, old))
        return replace(self, files=[file for file in slots if file], amendments=tuple(amendments))

    def version(self, slot: int) -> str:
        """Names a file's content. It survives a move of the corpus, and changes with each amendment of the file."""
        return key_of(self.key, slot, self.first_listing[slot].size, self._times_amended[slot])

    @cached_property
    def _times_amended(self) -> Counter[int]:
        return Counter(each.slot for each in self.amendments)

    @cached_property
    def unit_slots(self) -> list[list[int]]:
        """By the sizes of the first listing, so that no amendment changes what a saved position refers to."""
        units: list[list[int]] = []
        bundle: list[int] = []
        filled = 0
        for slot, file in enumerate(self.first_listing):
            cost = max(file.likely_size, MIN_FILE_COST)
            if file.size == 0:
                continue
            if cost > chunks.CHUNK_BYTES // 4 or self.holds_tokens(file):
                units.append([slot])
                continue
            if not bundle or filled + cost > chunks.CHUNK_BYTES:
                units.append(bundle := [])
                filled = 0
            bundle.append(slot)
            filled += cost
        return units

    @cached_property
    def units(self) -> list[list[DataFile]]:
        """What is shuffled: a file, or a bundle of small files that fill a chunk. Amendments can leave one empty."""
        slots = self.slots
        return [[file for slot in unit if (file := slots[slot]) and file.size] for unit in self.unit_slots]

    def is_bundle(self, unit: int) -> bool:
        return len(self.unit_slots[unit]) > 1

    def amended_units(self, since: int) -> dict[int, list[Amendment]]:
        """The amendments after the first `since`, by unit."""
        found: dict[int, list[Amendment]] = {}
        if later := self.amendments[since:]:
            unit_of = {slot: unit for unit, slots in enumerate(self.unit_slots) for slot in slots}
            for each in later:
                if each.slot in unit_of:
                    found.setdefault(unit_of[each.slot], []).append(each)
        return found

    def holds_tokens(self, file: DataFile) -> bool:
        return format_for(file, self.options) == "tokens"

    def segments(self, unit: int) -> list[int]:
        """How many chunks each of a unit's segments is likely to have."""
        if self.is_bundle(unit) or not self.units[unit]:
            return [1]
        if unit not in self._segments:
            self._segments[unit] = self.file_segments(self.units[unit][0])
        return self._segments[unit]

    def read(self, unit: int, segment: int) -> Generator[Chunk, None, None]:
        if not self.units[unit] or segment >= len(self.segments(unit)):  # An amendment took it away.
            yield Chunk((), 0, last=True)
        elif self.is_bundle(unit):
            yield from self._read_bundle(self.units[unit])
        else:
            yield from self.read_file(self.units[unit][0], segment)

    def file_segments(self, file: DataFile) -> list[int]:
        reader = reader_for(file, self.options)  # A missing plug-in is no fault of the file.
        with self._reading(file):
            return reader.segments(file, self.options)

    def read_file(self, file: DataFile, segment: int | None = None) -> Generator[Chunk, None, None]:
        """The chunks of one segment, or of all."""

        def lazily(records: Iterable[Record]) -> Iterator[Record]:
            with self._reading(file):
                yield from records

        reader = reader_for(file, self.options)
        for each in range(len(self.file_segments(file))) if segment is None else [segment]:
            with self._reading(file):
                for chunk in reader.read(file, self.options, each):
                    is_lazy = isinstance(chunk.records, Iterator)
                    yield replace(chunk, records=lazily(chunk.records)) if is_lazy else chunk

    @contextmanager
    def _reading(self, file: DataFile) -> Iterator[None]:
        """Blame this file for any error, and say how to go on without it."""
        try:
            yield
        except (UnreachableError, BadFileError):
            raise
        except (FileAccessError, RefusedError) as error:
            error.args = (f"{error}{self.how_to_skip([file.name])}",)
            raise
        except UserError as error:
            with suppress(OSError):
                file.require_unchanged()  # A file that was replaced while it was open only seems damaged.
            raise self.bad_file(file, str(error)) from error

    def bad_file(self, file: DataFile, problem: str) -> BadFileError:
        slot = next(slot for slot, each in enumerate(self.slots) if each and each.name == file.name)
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
        stored = 0.0

        def records() -> Iterator[Record]:
            nonlocal stored
            for file in files:
                for chunk in self.read_file(file):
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
                    problem = f"{record}, or set data.skip_bad_rows=true to leave such rows out."
                    raise self.bad_file(record.file, problem)
                bad.append(record)
            elif record is None or len(record) == 0:
                empty += 1
            else:
                documents.append(record)
        return Usable(documents, empty, bad)
