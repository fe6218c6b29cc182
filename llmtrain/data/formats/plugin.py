"""A user's reader: a function that takes an open binary file and yields its documents."""

import io
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import blocks, chunks
from llmtrain.data.formats.chunks import BadRow, Chunk, ReadOptions, Record
from llmtrain.errors import UserError

BUFFER_BYTES = 64 << 10
MAX_MESSAGE_CHARACTERS = 300  # An exception may quote a whole file.


@dataclass(frozen=True)
class PluginReader:
    name: str
    function: Callable[[IO[bytes]], Any]

    @property
    def extensions(self) -> tuple[str, ...]:
        """Those that the function declares, if any, in lower case and with no leading dot."""
        declared = getattr(self.function, "extensions", ())
        return tuple(each.lower().lstrip("*.") for each in ([declared] if isinstance(declared, str) else declared))

    def segments(self, file: DataFile, options: ReadOptions) -> list[int]:
        return [blocks.likely_chunks(file)]

    def read(self, file: DataFile, options: ReadOptions, segment: int) -> Iterator[Chunk]:
        with file.open() as (content, stored):
            stream, left = _Stream(file, content, stored), float(file.size)
            found = chunks.cut(self._records(file, stream), lambda: stream.stored_bytes, chunks.CHUNK_BYTES)
            for chunk in found:
                if chunk.last or stream.stored_bytes >= file.size:
                    # If the function reads the whole file first, its first chunk would seem to be all of the file,
                    # and the estimate of the corpus's tokens would be far too low.
                    yield from _sharing([chunk, *found], left)
                else:
                    left -= chunk.stored_bytes
                    yield chunk

    def _records(self, file: DataFile, stream: "_Stream") -> Iterator[Record]:
        for number, document in enumerate(self._documents(file, stream), 1):
            stream.raise_failure()
            yield self._record(file, number, document)
        stream.raise_failure()

    def _documents(self, file: DataFile, stream: "_Stream") -> Iterator[object]:
        try:
            documents = self.function(io.BufferedReader(stream, BUFFER_BYTES))
            # A string would give its characters, and a set another order in each process.
            if isinstance(documents, Iterable) and not isinstance(documents, str | bytes | Mapping | Set):
                yield from documents
                return
        except Exception as error:
            stream.raise_failure()
            raise UserError(
                f"{file}: the reader {self.name!r} raised {_described(error)}. Fix the reader or the file."
            ) from error
        stream.raise_failure()
        raise UserError(
            f"{file}: the reader {self.name!r} returned {type(documents).__name__}. Make it yield each document."
        )

    def _record(self, file: DataFile, number: int, document: object) -> Record:
        place = partial("document {} from the reader {!r}".format, number, self.name)
        if not isinstance(document, str):
            return BadRow(file, place, f"should be text, not {type(document).__name__}", "Make the reader yield a str")
        try:
            content = document.encode()
        except UnicodeEncodeError:
            return BadRow(file, place, "holds half of a surrogate pair", "Make the reader yield valid Unicode")
        if len(content) > chunks.MAX_DOCUMENT_BYTES:
            raise chunks.too_large(file, place())
        return document if type(document) is str else content.decode()  # A parser's subclass may hold its whole tree.


def _sharing(rest: list[Chunk], stored_bytes: float) -> list[Chunk]:
    """The chunks, with these bytes of the file divided among them by their size."""
    sizes = [1 + sum(map(chunks.size_of, chunk.records)) for chunk in rest]
    per_character = stored_bytes / sum(sizes)
    return [replace(chunk, stored_bytes=size * per_character) for chunk, size in zip(rest, sizes, strict=True)]


def _described(error: Exception) -> str:
    """With the last line that ran in the reader's own file, since no traceback is shown."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    where = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
    message = str(error)[:MAX_MESSAGE_CHARACTERS]
    return f"{type(error).__name__}{where}" + f" ({message})" * bool(message)


class _Stream(io.RawIOBase):
    """A file's content, as the function sees it. The function may close it, and cannot hide a failure to read it."""

    def __init__(self, file: DataFile, content: IO[bytes], stored: IO[bytes]) -> None:
        self.name = file.name
        self.stored_bytes = 0  # Read so far. Not a position, since the function may seek.
        self._file, self._content, self._stored = file, content, stored
        self._failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._content.tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if not self._file.compression:  # Nothing is read, so only a wrong offset can fail.
            return self._content.seek(offset, whence)
        with self._recording_failure():
            return self._content.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        with self._recording_failure():
            before = self._stored.tell()
            content = self._content.read(len(buffer))
            self.stored_bytes = min(self._file.size, self.stored_bytes + self._stored.tell() - before)
        buffer[: len(content)] = content
        return len(content)

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        self.raise_failure()
        try:
            yield
        except Exception as error:
            self._failure = error
            raise
