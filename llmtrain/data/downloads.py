"""Copies of remote files, kept beside the cache so that a run needs no network. They are never evicted."""

import json
import re
import uuid
from pathlib import Path

import msgspec
from msgspec.structs import replace

from llmtrain.config.data import SourceConfig
from llmtrain.data import remote
from llmtrain.data.cache import key_of, make_folder
from llmtrain.data.files import DataFile
from llmtrain.errors import UserError
from llmtrain.runtime.files import write_atomically


class Downloads:
    def __init__(self, cache_root: Path) -> None:
        self.folder = cache_root / "downloads"

    def attach(self, file: DataFile) -> DataFile:
        """Tell a remote file where its copy would be."""
        if not file.remote:
            return file
        # A Hub file that a new commit left alone is still the same file.
        address = re.sub(r"@[0-9a-f]{40}/", "/", str(file))
        copy = str(self.folder / key_of(address, file.stamp))
        return replace(file, copy=copy, index=self.attach(file.index) if file.index else None)

    def attached(self, saved: object) -> list[DataFile]:
        """The files of a saved listing."""
        return [self.attach(file) for file in msgspec.convert(saved, list[DataFile])]

    def fetch(self, file: DataFile) -> DataFile:
        """Download a file unless it is here. A size below 0 is one that the server did not tell."""
        file = self.attach(file)
        if not file.downloaded:
            partial = self.folder / f".{uuid.uuid4().hex}.partial"
            try:
                make_folder(self.folder)
                remote.download(file.location, file.size if file.size >= 0 else None, partial)
                partial.replace(file.copy)
            except OSError as error:
                raise UserError(f"cannot download {file} to {self.folder}: {error}. Set data.cache_dir.") from error
            finally:
                if partial.exists():
                    partial.unlink()
        return replace(file, size=Path(file.copy).stat().st_size)

    def keep_listing(self, source: SourceConfig, files: list[DataFile]) -> None:
        write_atomically(self._listing(source), json.dumps(msgspec.to_builtins(files)).encode())

    def kept_listing(self, source: SourceConfig) -> list[DataFile] | None:
        try:
            return self.attached(json.loads(self._listing(source).read_bytes()))
        except (OSError, ValueError, msgspec.ValidationError):
            return None

    def _listing(self, source: SourceConfig) -> Path:
        return (
            self.folder / f"{key_of(1, source.path, source.config, source.split, source.revision, source.format)}.json"
        )
