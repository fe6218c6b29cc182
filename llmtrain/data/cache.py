"""A bounded folder of checksummed entries. It is only a saving: whatever goes wrong in it is a miss."""

import logging
import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path

import xxhash

from llmtrain.config.data import DataConfig
from llmtrain.storage.atomic import write_atomically

log = logging.getLogger(__name__)

DEFAULT_NAME = "token-cache"
TAG_FILE = "CACHEDIR.TAG"  # Backup tools skip a folder that has one, and so does the listing of a corpus.
TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n"
CHECKSUM_BYTES = 8
FAR_OVER = 1.25  # Writers overshoot a limit by less, so a folder this full was filled under a larger one.

_warned_of: set[Path] = set()  # A process opens the same cache several times.
_warning = threading.Lock()


def cache_root(data: DataConfig, run_folder: Path) -> Path:
    return (
        Path(data.cache_dir).expanduser().absolute() if data.cache_dir else run_folder.absolute().parent / DEFAULT_NAME
    )


def make_folder(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / TAG_FILE).exists():
        (folder / TAG_FILE).write_bytes(TAG)


def key_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


class Cache:
    def __init__(self, data: DataConfig, run_folder: Path, writers: int = 1) -> None:
        self.folder = cache_root(data, run_folder) / "entries"
        self.limit = int(data.cache_gb * 1e9)
        self.working = self.limit > 0
        self._writers = writers
        self._room = 0  # What this process may write before it measures the folder again.
        self._overfull: bool | None = None  # Decided when the folder is first measured.
        self._lock = threading.Lock()

    def get(self, key: str) -> memoryview | None:
        if not self.limit:
            return None
        path = self.folder / f"{key}.entry"
        try:
            # Read, not mapped: a mapped file that another node evicts would kill the process.
            stored = memoryview(path.read_bytes())
        except OSError:
            return None
        content = stored[CHECKSUM_BYTES:]
        if stored[:CHECKSUM_BYTES] != _checksum(key, content):
            return None
        with suppress(OSError):
            os.utime(path)
        return content

    def put(self, key: str, content: bytes) -> None:
        if not self.limit or self._overfull:
            return
        stored = _checksum(key, content) + content
        try:
            make_folder(self.folder)
            fits = self._reserve(len(stored))
            if fits:
                # Private, since tokens decode to the corpus's text.
                write_atomically(self.folder / f"{key}.entry", stored, durable=False, private=True)
            self.working = fits
        except OSError as error:
            self._warn(error.strerror or str(error))
            self.working = False

    def _warn(self, reason: str) -> None:
        with _warning:
            if self.folder not in _warned_of:
                _warned_of.add(self.folder)
                log.warning(f"Going on without writing to the cache at {self.folder.parent}: {reason}.")

    def _reserve(self, size: int) -> bool:
        with self._lock:
            if size > self._room:
                self._room = self._evict(size)
            if size > self._room:
                return False
            self._room -= size
            return True

    def _evict(self, wanted: int) -> int:
        """Delete the entries that were used longest ago, and return this process's share of the room."""
        entries = []
        for path in self.folder.glob("*.entry*"):  # With the partial files of killed writers.
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        used = sum(size for _, size, _ in entries)
        if self._overfull is None:
            self._overfull = used > FAR_OVER * self.limit
        if self._overfull:  # Evicting would undo what `llmtrain prepare` or a sibling run has made.
            self._warn(
                f"it holds {used / 1e9:.3g} GB, and data.cache_gb is {self.limit / 1e9:g}. "
                "Raise that, or delete the cache"
            )
            return 0
        # Checkpoints need the disk more than the cache does.
        limit = min(self.limit, (used + shutil.disk_usage(self.folder).free) // 2)
        if wanted > limit:
            return 0
        # Room for many entries at once, so that a full cache is not listed for each.
        spare = max(wanted * self._writers, limit // 16)
        for _, size, path in sorted(entries):
            if used + spare <= limit:
                break
            path.unlink(missing_ok=True)
            used -= size
        return max(wanted, min(limit - used, spare) // self._writers)


def _checksum(key: str, content: bytes | memoryview) -> bytes:
    return xxhash.xxh3_64_digest(content, seed=xxhash.xxh3_64_intdigest(key.encode()))
