"""One data file: how to open it, and how to recognise it later."""

import lzma
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import msgspec
import xxhash
from msgspec.structs import replace

from llmtrain.config.data import BuiltInFormat
from llmtrain.data.cache import make_folder
from llmtrain.data.files.extensions import DECOMPRESSORS, extensions_of
from llmtrain.errors import UserError
from llmtrain.storage import remote_files as remote
from llmtrain.tokenizer.load import LFS_POINTER

USUAL_COMPRESSION = 3
REQUEST_BYTES = 1 << 20


class FileAccessError(UserError):
    """A file is gone, closed to this user, or no longer the one that was listed. Its content is not at fault."""


class DataFile(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """Saved listings hold the fields in this order. A Struct, because a corpus can have a million files."""

    name: str  # Relative to its source, so that it survives a move.
    location: str  # An absolute path or a URL.
    size: int  # Below 0 until it is downloaded, if its server does not tell.
    stamp: str  # The mtime or the ETag.
    sample: str = ""  # The hash of its first, middle and last `sample_bytes`.
    sample_bytes: int = 0
    index: "DataFile | None" = None  # The .idx of a Megatron .bin.
    window: int = 0  # The bytes that its decompressor holds.
    copy: str = ""  # Where a remote file is, if it has been downloaded. Not saved: it follows from the cache's place.
    format: BuiltInFormat | None = None  # Where the extension does not say, such as "code" for a package.json.
    dtype: str = ""  # Of a token file's ids, where another file gives it.
    ctime: int = 0  # Unlike the mtime, no tool can set it back. For a URL with no ETag, when it was listed.

    def __str__(self) -> str:
        shown = remote.shown(self.location)
        return f"{shown} (downloaded as {self.copy}; delete that to fetch it again)" if self.downloaded else shown

    @property
    def remote(self) -> bool:
        return remote.is_url(self.location)

    @property
    def downloaded(self) -> bool:
        if copy := self._open_copy():
            copy.close()
        return copy is not None

    @property
    def parts(self) -> tuple["DataFile", ...]:
        return (self, self.index) if self.index else (self,)

    @property
    def fully_sampled(self) -> bool:
        return self.size <= 3 * self.sample_bytes and (not self.index or self.index.fully_sampled)

    @property
    def compression(self) -> str | None:
        return extensions_of(self.name)[1]

    @property
    def likely_size(self) -> int:
        """A guess at its size once decompressed."""
        return self.size * USUAL_COMPRESSION if self.compression else self.size

    @contextmanager
    def open_stored(self, request_bytes: int | None = None) -> Iterator[IO[bytes]]:
        """Its bytes as stored. Any failure to read them becomes an error that names the file."""
        try:
            with self._open_bytes(request_bytes or REQUEST_BYTES) as stored:
                yield stored
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            if isinstance(error, OSError) and error.errno:
                raise FileAccessError(f"cannot read {self}: {error.strerror}. Restore it.") from error
            raise UserError(f"{self} is cut short or damaged ({error}). Fetch it again.") from error

    @contextmanager
    def open(self) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """Its content, and the stored bytes beneath it, whose position tells how far reading has come."""
        with self.open_stored() as stored:
            self.require_unchanged()
            if self.compression:
                with DECOMPRESSORS[self.compression](stored) as content:
                    yield content, stored
            else:
                yield stored, stored

    def take_sample(self, sample_bytes: int) -> str:
        with self.open_stored(request_bytes=1) as stored:
            return self._hash_sample(stored, sample_bytes)

    def sample_of(self, sample_bytes: int) -> str:
        """Taken only if the listed one is of another size."""
        return self.sample if self.sample_bytes == sample_bytes else self.take_sample(sample_bytes)

    def download(self) -> Path:
        copy = Path(self.copy)
        if not self.downloaded:
            try:
                make_folder(copy.parent)
                if not remote.download(self.location, self.size, self.stamp, copy):
                    raise self._changed()
            except OSError as error:
                message = f"cannot download {self} to {copy.parent}: {error}. Set data.cache_dir."
                raise FileAccessError(message) from error
        return copy

    def _hash_sample(self, stored: IO[bytes], sample_bytes: int) -> str:
        digest = xxhash.xxh3_64()
        if self.size <= 3 * sample_bytes:
            digest.update(content := stored.read(self.size))
            if content.startswith(LFS_POINTER):
                raise UserError(
                    f"{remote.shown(self.location)} is a Git LFS pointer, not the file itself. Run `git lfs pull`."
                )
        else:
            for start in (0, (self.size - sample_bytes) // 2, self.size - sample_bytes):
                stored.seek(start)
                digest.update(stored.read(sample_bytes))
        return digest.hexdigest()

    def _open_bytes(self, request_bytes: int) -> IO[bytes]:
        if not self.remote:
            return open(self.location, "rb")  # noqa: PTH123  # Making a Path costs as much as opening it.
        download = self.download if self.copy else None
        return self._open_copy() or remote.open_url(self.location, self.size, request_bytes, download)

    def _open_copy(self) -> IO[bytes] | None:
        """A copy that does not match the listing is as good as none."""
        with suppress(OSError):
            if self.copy and (path := Path(self.copy)).stat().st_size == self.size:
                with path.open("rb") as copy:
                    intact = not self.sample or self._hash_sample(copy, self.sample_bytes) == self.sample
                return path.open("rb") if intact else None
        return None

    def require_unchanged(self) -> None:
        if not self.remote:
            now = local_file(self.name, self.location)
            # Each node's own copy of a corpus has its own times.
            touched = (now.stamp, now.ctime) != (self.stamp, self.ctime)
            changed = now.size != self.size or (touched and _differs_at(self, now.ctime))
        elif self.downloaded:
            changed = False
        else:
            changed = remote.has_changed(self.location, self.size, self.stamp)
            changed = changed or (not self.stamp and self._sample_differs())
        if changed:
            raise self._changed()

    def _sample_differs(self) -> bool:
        return bool(self.sample) and self.take_sample(self.sample_bytes) != self.sample

    def _changed(self) -> FileAccessError:
        return FileAccessError(
            f"{self} has changed since the run listed it. Restore it, or run again to see how to accept the change."
        )


@lru_cache(maxsize=1024)
def _differs_at(file: DataFile, ctime: int) -> bool:
    """Once for each ctime, since a large file is opened for each of its segments."""
    return file._sample_differs()


def local_file(name: str, location: str) -> DataFile:
    status = os.stat(location)  # noqa: PTH116
    return DataFile(name, location, status.st_size, str(status.st_mtime_ns), ctime=status.st_ctime_ns)


def to_saved(files: list[DataFile]) -> Any:
    """The files as a listing keeps them, ready for JSON."""

    def detached(file: DataFile) -> DataFile:
        return replace(file, copy="", index=file.index and detached(file.index)) if file.copy else file

    return msgspec.to_builtins([detached(file) for file in files])
