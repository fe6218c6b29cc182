"""A data file: how to open it, and how to tell whether it has changed."""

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
from llmtrain.data.files.extensions import DECOMPRESSORS, extensions_of
from llmtrain.data.token_cache import make_folder
from llmtrain.errors import UserError
from llmtrain.storage import remote_files as remote
from llmtrain.tokenizer.load import LFS_POINTER

TYPICAL_COMPRESSION_RATIO = 3
REQUEST_BYTES = 1 << 20  # The smallest range to request from a server.


class FileAccessError(UserError):
    """A file is missing, unreadable, or changed since it was listed. Bad content raises `BadFileError` instead."""


class DataFile(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A local or remote file, as it was when it was listed.

    Saved listings store the fields in this order. It is a Struct for speed: a corpus can have a million files.
    """

    name: str  # Relative to the source's path, so that it stays the same when the corpus is moved.
    location: str  # An absolute path or a URL.
    size: int  # If a server does not report the size, -1 until the file is downloaded.
    stamp: str  # The mtime or the ETag.
    fingerprint: str = ""  # A hash of the first, middle and last `fingerprint_bytes` of the file.
    fingerprint_bytes: int = 0
    index: "DataFile | None" = None  # The .idx of a Megatron .bin, or the .ds.index of a datatrove .ds.
    decompressor_bytes: int = 0  # The memory needed to decompress it.
    copy: str = ""  # The download path of a remote file. Not saved, because it depends on `data.cache_dir`.
    format: BuiltInFormat | None = None  # Overrides the extension, such as "code" for a package.json.
    dtype: str = ""  # The dtype of a litdata file's token ids, from its index.json.
    # The ctime reveals edits that preserve the mtime. For a URL with no ETag, this field holds the job's start time
    # instead, so that each job reads the file again (see `with_start_time` in `corpus/pin.py`).
    ctime: int = 0

    def __str__(self) -> str:
        location = remote.display_url(self.location)
        return f"{location} (downloaded as {self.copy}; delete that to fetch it again)" if self.downloaded else location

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
        """The file itself and its index file, if it has one."""
        return (self, self.index) if self.index else (self,)

    @property
    def fully_fingerprinted(self) -> bool:
        """Whether the file is so small that its fingerprint covers every byte."""
        return self.size <= 3 * self.fingerprint_bytes and (not self.index or self.index.fully_fingerprinted)

    @property
    def compression(self) -> str | None:
        return extensions_of(self.name)[1]

    @property
    def estimated_size(self) -> int:
        """An estimate of the size after decompression."""
        return self.size * TYPICAL_COMPRESSION_RATIO if self.compression else self.size

    @contextmanager
    def open_stored(self, request_bytes: int | None = None) -> Iterator[IO[bytes]]:
        """Open the file without decompressing it. Any read error becomes a `UserError` that names the file."""
        try:
            with self._open_bytes(request_bytes or REQUEST_BYTES) as stored:
                yield stored
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            if isinstance(error, OSError) and error.errno:
                raise FileAccessError(f"cannot read {self}: {error.strerror}. Restore it.") from error
            raise UserError(f"{self} is truncated or corrupt ({error}). Download or copy it again.") from error

    @contextmanager
    def open(self) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """Open the file. Yields the decompressed stream and the raw stream, whose `tell()` measures progress."""
        with self.open_stored() as stored:
            self.require_unchanged()
            if self.compression:
                with DECOMPRESSORS[self.compression](stored) as content:
                    yield content, stored
            else:
                yield stored, stored

    def compute_fingerprint(self, fingerprint_bytes: int) -> str:
        with self.open_stored(request_bytes=1) as stored:
            return self._hash_ranges(stored, fingerprint_bytes)

    def fingerprint_of_size(self, fingerprint_bytes: int) -> str:
        """The fingerprint for `fingerprint_bytes`. It is recomputed only if the stored one used a different size."""
        return (
            self.fingerprint
            if self.fingerprint_bytes == fingerprint_bytes
            else self.compute_fingerprint(fingerprint_bytes)
        )

    def download(self) -> Path:
        copy = Path(self.copy)
        if not self.downloaded:
            try:
                make_folder(copy.parent)
                if not remote.download(self.location, self.size, self.stamp, copy):
                    raise self._changed_error()
            except OSError as error:
                message = f"cannot download {self} to {copy.parent}: {error}. Set data.cache_dir."
                raise FileAccessError(message) from error
        return copy

    def _hash_ranges(self, stored: IO[bytes], fingerprint_bytes: int) -> str:
        digest = xxhash.xxh3_64()
        if self.size <= 3 * fingerprint_bytes:
            digest.update(content := stored.read(self.size))
            if content.startswith(LFS_POINTER):
                raise UserError(
                    f"{remote.display_url(self.location)} is a Git LFS pointer, not the file itself. "
                    "Run `git lfs pull`."
                )
        else:
            for start in (0, (self.size - fingerprint_bytes) // 2, self.size - fingerprint_bytes):
                stored.seek(start)
                digest.update(stored.read(fingerprint_bytes))
        return digest.hexdigest()

    def _open_bytes(self, request_bytes: int) -> IO[bytes]:
        if not self.remote:
            return open(self.location, "rb")  # noqa: PTH123  # Making a Path costs as much as opening it.
        download = self.download if self.copy else None
        return self._open_copy() or remote.open_url(self.location, self.size, request_bytes, download)

    def _open_copy(self) -> IO[bytes] | None:
        """The downloaded copy, or None if it is missing or does not match the listing."""
        with suppress(OSError):
            if self.copy and (path := Path(self.copy)).stat().st_size == self.size:
                with path.open("rb") as copy:
                    intact = not self.fingerprint or self._hash_ranges(copy, self.fingerprint_bytes) == self.fingerprint
                return path.open("rb") if intact else None
        return None

    def require_unchanged(self) -> None:
        if not self.remote:
            current = local_file(self.name, self.location)
            # Different timestamps alone are not a change, because each node may have its own copy of the corpus.
            touched = (current.stamp, current.ctime) != (self.stamp, self.ctime)
            changed = current.size != self.size or (touched and _differs_cached(self, current.ctime))
        elif self.downloaded:
            changed = False
        else:
            changed = remote.has_changed(self.location, self.size, self.stamp)
            changed = changed or (not self.stamp and self._fingerprint_differs())
        if changed:
            raise self._changed_error()

    def _fingerprint_differs(self) -> bool:
        return bool(self.fingerprint) and self.compute_fingerprint(self.fingerprint_bytes) != self.fingerprint

    def _changed_error(self) -> FileAccessError:
        return FileAccessError(
            f"{self} has changed since the run listed it. Restore it, or run again to see how to accept the change."
        )


@lru_cache(maxsize=1024)
def _differs_cached(file: DataFile, ctime: int) -> bool:
    """Whether the fingerprint has changed. Cached by ctime, because a large file is reopened for each segment."""
    return file._fingerprint_differs()


def local_file(name: str, location: str) -> DataFile:
    status = os.stat(location)  # noqa: PTH116
    return DataFile(name, location, status.st_size, str(status.st_mtime_ns), ctime=status.st_ctime_ns)


def to_saved(files: list[DataFile]) -> Any:
    """The files as JSON values for a saved listing."""

    def without_copy(file: DataFile) -> DataFile:
        return replace(file, copy="", index=file.index and without_copy(file.index)) if file.copy else file

    return msgspec.to_builtins([without_copy(file) for file in files])
