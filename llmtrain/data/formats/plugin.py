"""Run a plug-in reader: a user's function that takes an open binary file and yields its documents."""

import io
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import IO, Any

from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import chunks
from llmtrain.data.formats.chunks import BadRow, Chunk, ReadOptions, Record
from llmtrain.errors import UserError
from llmtrain.registry import look_up

BUFFER_BYTES = 64 << 10
MAX_MESSAGE_CHARACTERS = 300  # An exception may quote an entire file.


class PluginReader:
    def __init__(self, name: str) -> None:
        self.name = name
        self.function: Callable[[IO[bytes]], Any] = look_up("reader", name, "data.format")

    @property
    def extensions(self) -> tuple[str, ...]:
        """The function's `extensions` attribute, if it has one, in lower case and without leading dots."""
        declared = getattr(self.function, "extensions", ())
        return tuple(
            extension.lower().lstrip("*.") for extension in ([declared] if isinstance(declared, str) else declared)
        )

    def segments(self, file: DataFile, options: ReadOptions) -> list[int]:
        return [chunks.estimated_chunks(file)]

    def read(self, file: DataFile, options: ReadOptions, segment: int) -> Iterator[Chunk]:
        with file.open() as (content, stored):
            plugin_file, remaining_bytes = _PluginFile(file, content, stored), float(file.size)
            file_chunks = chunks.group(
                self._records(file, plugin_file), lambda: plugin_file.stored_bytes, chunks.CHUNK_BYTES
            )
            for chunk in file_chunks:
                if chunk.last or plugin_file.stored_bytes >= file.size:
                    # The plug-in may read the entire file before it yields, which would credit all the stored bytes to
                    # the first chunk. The corpus's token count is estimated from the tokens per stored byte, and would
                    # then be far too low. So divide the remaining bytes among the remaining chunks.
                    yield from _spread_stored_bytes([chunk, *file_chunks], remaining_bytes)
                else:
                    remaining_bytes -= chunk.stored_bytes
                    yield chunk

    def _records(self, file: DataFile, plugin_file: "_PluginFile") -> Iterator[Record]:
        for number, document in enumerate(self._documents(file, plugin_file), 1):
            plugin_file.raise_failure()
            yield self._record(file, number, document)
        plugin_file.raise_failure()

    def _documents(self, file: DataFile, plugin_file: "_PluginFile") -> Iterator[object]:
        try:
            documents = self.function(io.BufferedReader(plugin_file, BUFFER_BYTES))
            # Iterating over a string would give characters, and a set has a different order in each process.
            if isinstance(documents, Iterable) and not isinstance(documents, str | bytes | Mapping | Set):
                yield from documents
                return
        except Exception as error:
            plugin_file.raise_failure()
            raise UserError(
                f"{file}: the reader {self.name!r} raised {_describe(error)}. Fix the reader or the file."
            ) from error
        plugin_file.raise_failure()
        raise UserError(
            f"{file}: the reader {self.name!r} returned {type(documents).__name__}. Make it yield each document."
        )

    def _record(self, file: DataFile, number: int, document: object) -> Record:
        where = partial("document {} from the reader {!r}".format, number, self.name)
        if not isinstance(document, str):
            return BadRow(file, where, f"should be text, not {type(document).__name__}", "Make the reader yield a str")
        try:
            content = document.encode()
        except UnicodeEncodeError:
            return BadRow(file, where, "holds half of a surrogate pair", "Make the reader yield valid Unicode")
        if len(content) > chunks.MAX_DOCUMENT_BYTES:
            raise chunks.too_large(file, where())
        # A subclass of str, such as BeautifulSoup's, may keep the entire parse tree in memory.
        return document if type(document) is str else content.decode()


def _spread_stored_bytes(file_chunks: list[Chunk], stored_bytes: float) -> list[Chunk]:
    """Divide `stored_bytes` among the chunks, in proportion to their sizes."""
    sizes = [1 + sum(map(chunks.size_of, chunk.records)) for chunk in file_chunks]
    bytes_per_character = stored_bytes / sum(sizes)
    return [
        replace(chunk, stored_bytes=size * bytes_per_character) for chunk, size in zip(file_chunks, sizes, strict=True)
    ]


def _describe(error: Exception) -> str:
    """Describe a plug-in's exception. No traceback is shown, so include the last line that ran in the plug-in."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    plugin_frames = [frame for frame in frames if frame.filename == frames[0].filename]
    where = f" at {plugin_frames[-1].filename}, line {plugin_frames[-1].lineno}" if plugin_frames else ""
    message = str(error)[:MAX_MESSAGE_CHARACTERS]
    return f"{type(error).__name__}{where}" + (f" ({message})" if message else "")


class _PluginFile(io.RawIOBase):
    """The file object passed to the plug-in, which may close it.

    Read errors are recorded, even if the plug-in catches them.
    """

    def __init__(self, file: DataFile, content: IO[bytes], stored: IO[bytes]) -> None:
        self.name = file.name
        self.stored_bytes = 0  # The total read so far. It differs from `tell()` if the plug-in seeks.
        self._file, self._content, self._stored = file, content, stored
        self._failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._content.tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if not self._file.compression:  # This reads nothing, so an error means that the plug-in gave a wrong offset.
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
