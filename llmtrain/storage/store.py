"""The files behind `checkpoint.remote`, through fsspec, with passing failures retried."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import fsspec

from llmtrain.errors import UserError
from llmtrain.storage.remote_files import PACKAGES, UnreachableError, is_url, retried, shown

ATTEMPTS = 5

T = TypeVar("T")


class Store:
    """Names are relative to the URL."""

    def __init__(self, url: str, fence: Callable[[], None] = lambda: None) -> None:
        """`fence` is called before each write, and raises to prevent it."""
        self.url, self.shown, self.fence = url, shown(url), fence
        self.files, self.root = self._try(self._open)
        self.has_folders = not self.files.async_impl  # The others are object stores, where a write is atomic.

    def _open(self) -> Any:
        try:
            return fsspec.core.url_to_fs(self.url)
        except (ImportError, ValueError) as error:
            package = PACKAGES.get(self.url.partition("://")[0])
            fix = f"Run `pip install {package}`." if package else "Check the URL."
            raise UserError(f"cannot open {self.shown}: {error}. {fix}") from None

    def names(self, folder: str = "") -> list[str]:
        def names() -> list[str]:
            self.files.invalidate_cache()
            try:  # Not `exists`, `glob` or `find`, which take a failure for an absence.
                return [path.rstrip("/").rpartition("/")[2] for path in self.files.ls(self._at(folder), detail=False)]
            except FileNotFoundError:
                return []

        return sorted(name for name in self._try(names) if not name.startswith("."))

    def read(self, name: str) -> bytes:
        """Empty if there is no such file."""

        def read() -> bytes:
            with suppress(FileNotFoundError):
                return bytes(self.files.cat_file(self._at(name)))
            return b""

        return self._try(read)

    def download(self, name: str, target: Path) -> None:
        self._try(partial(self.files.get_file, self._at(name), str(target)))

    def write(self, name: str, content: bytes) -> None:
        def write() -> None:
            if not self.has_folders:
                self.files.pipe_file(self._at(name), content)
                return
            self.files.pipe_file(hidden := self._at(f".{uuid.uuid4().hex}.partial"), content)
            self.files.mv(hidden, self._at(name))

        self._create(name, write)

    def upload(self, source: Path, name: str) -> None:
        self._create(name, partial(self.files.put_file, str(source), self._at(name)))

    def remove(self, name: str) -> None:
        def remove() -> None:
            with suppress(FileNotFoundError):
                self.files.rm_file(self._at(name))

        self._change(remove, "delete from")

    def remove_folder(self, folder: str, first: str = "") -> None:
        for name in sorted(self.names(folder), key=lambda name: name != first):
            self.remove(f"{folder}/{name}")
        if self.has_folders:
            with suppress(OSError):
                self.files.rmdir(self._at(folder))

    def rename_folder(self, folder: str, target: str, marker: str) -> None:
        """An object store can only copy. The file `marker` shows a complete folder, so it is copied last."""
        self.remove_folder(target, marker)
        if self.has_folders:
            self._change(partial(self.files.mv, self._at(folder), self._at(target), recursive=True))
            return
        for name in sorted(self.names(folder), key=lambda name: name == marker):
            self._change(partial(self.files.cp_file, self._at(f"{folder}/{name}"), self._at(f"{target}/{name}")))
        self.remove_folder(folder, marker)

    def _create(self, name: str, write: Callable[[], object]) -> None:
        def in_its_folder() -> None:
            if self.has_folders:
                self.files.makedirs(self._at(name.rpartition("/")[0]), exist_ok=True)
            write()

        self._change(in_its_folder)

    def _change(self, action: Callable[[], object], verb: str = "write to") -> None:
        self.fence()
        self._try(action, verb)

    def _at(self, name: str) -> str:
        return f"{self.root}/{name}".rstrip("/")

    def _try(self, action: Callable[[], T], verb: str = "read") -> T:
        try:
            return retried(self.url, action, ATTEMPTS)
        except UserError as error:
            kind = UnreachableError if isinstance(error, UnreachableError) else UserError
            raise kind(f"checkpoint.remote: {error}".replace("cannot read", f"cannot {verb}", 1)) from None


def absolute(remote: str) -> str:
    """A URL as it is. A folder's parent must exist: if it does not, a disk may not be mounted."""
    if is_url(remote) and not remote.startswith("file://"):
        return remote
    path = Path(remote.removeprefix("file://")).expanduser().absolute()
    if not path.parent.is_dir():
        raise UserError(f"checkpoint.remote: there is no folder {path.parent}. Mount it or make it.")
    if path.is_file():
        raise UserError(f"checkpoint.remote: {path} is a file. Give a folder or a URL.")
    return str(path)
