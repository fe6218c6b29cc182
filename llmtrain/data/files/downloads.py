"""Copies of remote files, kept beside the cache so that a run needs no network. They are never evicted."""

import json
import re
import uuid
from pathlib import Path

import msgspec
from msgspec.structs import replace

from llmtrain.config.data import SourceConfig
from llmtrain.data.cache import key_of
from llmtrain.data.files.file import DataFile, to_saved
from llmtrain.storage.atomic import write_atomically
from llmtrain.storage.redaction import has_secrets, url_identity


class Downloads:
    def __init__(self, cache_root: Path) -> None:
        self.folder = cache_root / "downloads"

    def attach(self, file: DataFile) -> DataFile:
        """Tell a remote file where its copy would be."""
        if not file.remote:
            return file
        # A Hub file that a new commit left alone is still the same file.
        address = re.sub(r"@[0-9a-f]{40}/", "/", url_identity(file.location))
        keys = re.findall(r"(?i)[?&]key=([^&]*)", file.location)  # It may be no credential, but the file's name.
        copy = str(self.folder / key_of(address, file.size, file.stamp, *keys))
        return replace(file, copy=copy, index=self.attach(file.index) if file.index else None)

    def attached(self, saved: object) -> list[DataFile]:
        """The files of a saved listing."""
        return [self.attach(file) for file in msgspec.convert(saved, list[DataFile])]

    def fetch(self, file: DataFile) -> DataFile:
        """Download a file unless it is here."""
        if file.size < 0:  # The size is a part of the copy's name.
            unnamed = replace(file, copy=str(self.folder / f".{uuid.uuid4().hex}.partial")).download()
            file = self.attach(replace(file, size=unnamed.stat().st_size))
            unnamed.replace(file.copy)
        file = self.attach(file)
        file.download()
        return file

    def keep_listing(self, source: SourceConfig, files: list[DataFile]) -> None:
        private = any(has_secrets(file.location) for file in files)
        write_atomically(self._listing(source), json.dumps(to_saved(files)).encode(), private=private)

    def kept_listing(self, source: SourceConfig) -> list[DataFile] | None:
        try:
            return self.attached(json.loads(self._listing(source).read_bytes()))
        except (OSError, ValueError, msgspec.ValidationError):
            return None

    def _listing(self, source: SourceConfig) -> Path:
        patterns = [source.include, source.exclude] if source.include or source.exclude else []
        addresses = map(url_identity, source.paths)
        key = key_of(*addresses, source.config, source.split, source.revision, source.format, *patterns)
        return self.folder / f"{key}.json"
