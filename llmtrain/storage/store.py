"""Read and write the files under a `checkpoint.remote` URL or folder."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from llmtrain.errors import UserError
from llmtrain.storage.remote_files import UnreachableError, display_url, filesystem, retry_request

ATTEMPTS = 5  # About ten seconds in total. The uploader tries again later.

T = TypeVar("T")


class Store:
    """A folder on any fsspec filesystem. File names are relative to it."""

    def __init__(self, url: str, check_lease: Callable[[], None] = lambda: None) -> None:
        """`check_lease` is called before each write. It raises an error if this job may no longer write to the run."""
        self.url, self.display_url, self.check_lease = url, display_url(url), check_lease
        self.fs = self._request(partial(filesystem, url))
        self.root = self.fs._strip_protocol(url)
        self.has_folders = not self.fs.async_impl  # The async filesystems are object stores, whose writes are atomic.

    def names(self, folder: str = "") -> list[str]:
        def names() -> list[str]:
            self.fs.invalidate_cache()
            try:  # `exists`, `glob` and `find` would report a failed request as a missing file.
                return [path.rstrip("/").rpartition("/")[2] for path in self.fs.ls(self._path(folder), detail=False)]
            except FileNotFoundError:
                return []

        return sorted(name for name in self._request(names) if not name.startswith("."))

    def read(self, name: str) -> bytes:
        """Read a file. Return empty bytes if it does not exist."""

        def read() -> bytes:
            with suppress(FileNotFoundError):
                return bytes(self.fs.cat_file(self._path(name)))
            return b""

        return self._request(read)

    def download(self, name: str, target: Path) -> None:
        self._request(partial(self.fs.get_file, self._path(name), str(target)))

    def write(self, name: str, content: bytes) -> None:
        def write() -> None:
            if not self.has_folders:
                self.fs.pipe_file(self._path(name), content)
                return
            self.fs.pipe_file(temporary := self._path(f".{uuid.uuid4().hex}.partial"), content)
            self.fs.mv(temporary, self._path(name))

        self._create(name, write)

    def upload(self, source: Path, name: str) -> None:
        self._create(name, partial(self.fs.put_file, str(source), self._path(name)))

    def remove(self, name: str) -> None:
        def remove() -> None:
            with suppress(FileNotFoundError):
                self.fs.rm_file(self._path(name))

        self._modify(remove, "delete from")

    def remove_folder(self, folder: str, first: str = "") -> None:
        """Delete the files in `folder`, starting with the one named `first`."""
        for name in sorted(self.names(folder), key=lambda name: name != first):
            self.remove(f"{folder}/{name}")
        if self.has_folders:
            with suppress(OSError):
                self.fs.rmdir(self._path(folder))

    def rename_folder(self, folder: str, target: str, marker: str) -> None:
        """Rename a folder.

        On an object store this copies the files. The `marker` file shows that a folder is complete, so it is copied
        last.
        """
        self.remove_folder(target, marker)
        if self.has_folders:
            self._modify(partial(self.fs.mv, self._path(folder), self._path(target), recursive=True))
            return
        for name in sorted(self.names(folder), key=lambda name: name == marker):
            self._modify(partial(self.fs.cp_file, self._path(f"{folder}/{name}"), self._path(f"{target}/{name}")))
        self.remove_folder(folder, marker)

    def _create(self, name: str, write: Callable[[], object]) -> None:
        def make_folder_and_write() -> None:
            if self.has_folders:
                self.fs.makedirs(self._path(name.rpartition("/")[0]), exist_ok=True)
            write()

        self._modify(make_folder_and_write)

    def _modify(self, action: Callable[[], object], verb: str = "write to") -> None:
        self.check_lease()
        self._request(action, verb)

    def _path(self, name: str) -> str:
        return f"{self.root}/{name}".rstrip("/")

    def _request(self, action: Callable[[], T], verb: str = "read") -> T:
        try:
            return retry_request(self.url, action, ATTEMPTS, verb)
        except UserError as error:
            error_type = UnreachableError if isinstance(error, UnreachableError) else UserError
            raise error_type(f"checkpoint.remote: {error}") from None
