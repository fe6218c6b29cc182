"""Local copies of remote files, so that a run needs no network. They live in the cache folder and are never evicted."""

import json
import re
import uuid
from pathlib import Path

import msgspec
from msgspec.structs import replace

from llmtrain.config.data import SourceConfig
from llmtrain.data.files.file import DataFile, to_saved
from llmtrain.data.token_cache import key_of
from llmtrain.storage.atomic import write_atomically
from llmtrain.storage.redaction import has_secrets, url_identity


class Downloads:
    def __init__(self, cache_root: Path) -> None:
        self.folder = cache_root / "downloads"

    def attach(self, file: DataFile) -> DataFile:
        """Set the path of a remote file's local copy, whether or not it has been downloaded."""
        if not file.remote:
            return file
        # Drop the commit from a Hub URL, so that unchanged files are not downloaded again after a new commit.
        address = re.sub(r"@[0-9a-f]{40}/", "/", url_identity(file.location))
        # `url_identity` drops `key=` as a credential, but some servers use it for the file's name.
        keys = re.findall(r"(?i)[?&]key=([^&]*)", file.location)
        copy = str(self.folder / key_of(address, file.size, file.stamp, *keys))
        return replace(file, copy=copy, index=self.attach(file.index) if file.index else None)

    def from_saved(self, saved: object) -> list[DataFile]:
        """Parse the files of a saved listing, and set the paths of their local copies."""
        return [self.attach(file) for file in msgspec.convert(saved, list[DataFile])]

    def fetch(self, file: DataFile) -> DataFile:
        """Download a file, unless it has been downloaded already."""
        if file.size < 0:  # The copy's name depends on the size, which is known only after the download.
            temporary = replace(file, copy=str(self.folder / f".{uuid.uuid4().hex}.partial")).download()
            file = self.attach(replace(file, size=temporary.stat().st_size))
            temporary.replace(file.copy)
        file = self.attach(file)
        file.download()
        return file

    def save_listing(self, source: SourceConfig, files: list[DataFile]) -> None:
        """Save a downloaded source's list of files, for use when its server is unreachable."""
        private = any(has_secrets(file.location) for file in files)
        write_atomically(self._listing_path(source), json.dumps(to_saved(files)).encode(), private=private)

    def load_listing(self, source: SourceConfig) -> list[DataFile] | None:
        try:
            return self.from_saved(json.loads(self._listing_path(source).read_bytes()))
        except (OSError, ValueError, msgspec.ValidationError):
            return None

    def _listing_path(self, source: SourceConfig) -> Path:
        patterns = [source.include, source.exclude] if source.include or source.exclude else []
        addresses = map(url_identity, source.paths)
        key = key_of(*addresses, source.config, source.split, source.revision, source.format, *patterns)
        return self.folder / f"{key}.json"
