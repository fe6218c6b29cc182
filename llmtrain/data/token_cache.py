"""The token cache: a size-limited folder of checksummed entries, shared by ranks and by runs.

It holds cache shards, validation tokens and trained tokenizers. It only saves time, so a missing, damaged or unreadable
entry is just a cache miss.
"""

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
TAG_FILE = "CACHEDIR.TAG"  # Backup tools skip a folder that has this file, and so does the corpus listing.
TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n"
CHECKSUM_BYTES = 8
# Concurrent writers can overshoot the size limit, but by less than this factor. A cache that is even larger must have
# been filled under a larger limit.
OVERFULL_RATIO = 1.25

_warned_folders: set[Path] = set()  # A process opens the same cache several times, but should warn only once.
_warning_lock = threading.Lock()


def cache_root(data: DataConfig, run_folder: Path) -> Path:
    return (
        Path(data.cache_dir).expanduser().absolute() if data.cache_dir else run_folder.absolute().parent / DEFAULT_NAME
    )


def make_folder(folder: Path) -> None:
    """Create a folder that is tagged as a cache."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / TAG_FILE).exists():
        (folder / TAG_FILE).write_bytes(TAG)


def key_of(*parts: object) -> str:
    """A hash of the parts' reprs, which is the same in every process."""
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


class TokenCache:
    def __init__(self, data: DataConfig, run_folder: Path, writers: int = 1) -> None:
        self.folder = cache_root(data, run_folder) / "entries"
        self.limit = int(data.cache_gb * 1e9)
        self.writable = self.limit > 0
        self._writers = writers
        self._allowance = 0  # How many bytes this process may write before it measures the folder again.
        # Whether the cache exceeds `OVERFULL_RATIO`. Set when the folder is first measured.
        self._overfull: bool | None = None
        self._lock = threading.Lock()

    def get(self, key: str) -> memoryview | None:
        if not self.limit:
            return None
        path = self.folder / f"{key}.entry"
        try:
            # Not memory-mapped: the process would crash if another node evicted a mapped file.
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
                # Private, because the tokens can be decoded back to the corpus's text.
                write_atomically(self.folder / f"{key}.entry", stored, durable=False, private=True)
            self.writable = fits
        except OSError as error:
            self._warn(error.strerror or str(error))
            self.writable = False

    def _warn(self, reason: str) -> None:
        with _warning_lock:
            if self.folder not in _warned_folders:
                _warned_folders.add(self.folder)
                log.warning(f"Continuing without writing to the cache at {self.folder.parent}: {reason}.")

    def _reserve(self, size: int) -> bool:
        with self._lock:
            if size > self._allowance:
                self._allowance = self._evict(size)
            if size > self._allowance:
                return False
            self._allowance -= size
            return True

    def _evict(self, needed_bytes: int) -> int:
        """Delete the least recently used entries, and return how many bytes this process may now write."""
        entries = []
        for path in self.folder.glob("*.entry*"):  # The pattern includes partial files left by killed writers.
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        used_bytes = sum(size for _, size, _ in entries)
        if self._overfull is None:
            self._overfull = used_bytes > OVERFULL_RATIO * self.limit
        if self._overfull:  # Evicting would undo the work of `llmtrain prepare` or of another run.
            self._warn(
                f"it holds {used_bytes / 1e9:.3g} GB, and data.cache_gb is {self.limit / 1e9:g}. "
                "Raise that limit, or delete the cache"
            )
            return 0
        # Use at most half of the available disk space, to leave room for checkpoints.
        limit = min(self.limit, (used_bytes + shutil.disk_usage(self.folder).free) // 2)
        if needed_bytes > limit:
            return 0
        # Make room for many entries at once, so that a full cache is not listed at every write.
        headroom = max(needed_bytes * self._writers, limit // 16)
        for _, size, path in sorted(entries):
            if used_bytes + headroom <= limit:
                break
            path.unlink(missing_ok=True)
            used_bytes -= size
        return max(needed_bytes, min(limit - used_bytes, headroom) // self._writers)


def _checksum(key: str, content: bytes | memoryview) -> bytes:
    return xxhash.xxh3_64_digest(content, seed=xxhash.xxh3_64_intdigest(key.encode()))
