"""Checksums of entire local files. They show whether a file with new timestamps but the same size was edited.

They are computed in the background, so that the first step does not wait for them.
"""

import json
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import xxhash

from llmtrain.data.files.file import DataFile, local_file
from llmtrain.data.sources.source import Source
from llmtrain.errors import UserError
from llmtrain.storage.atomic import write_atomically

CHECKSUMS_FILE = "data-checksums.json"
# Limits on how much of each source is checksummed. After the corpus is copied, a resume has to hash this much again
# before its first step.
MAX_BYTES = 8 << 30
# With several files, a copy changes all their timestamps and an edit only some. With one file the two look the same,
# so such a source gets a higher limit.
MAX_SINGLE_FILE_BYTES = 64 << 30
MAX_FILES = 10_000
READ_BYTES = 4 << 20


def load_checksums(folder: Path) -> dict[str, str]:
    """Load the run's checksums, keyed by `Source.version`."""
    try:
        return dict(json.loads((folder / CHECKSUMS_FILE).read_bytes()))
    except (OSError, ValueError):
        return {}


def checksum(file: DataFile, stop: threading.Event | None = None) -> str | None:
    """The checksum of a file and its index, or None if `stop` is set first."""
    digest = xxhash.xxh3_128()
    for part in file.parts:
        with part.open_stored() as stored:
            while content := stored.read(READ_BYTES):
                if stop and stop.is_set():
                    return None
                digest.update(content)
    return digest.hexdigest()


class Checksummer:
    """A thread that computes the checksums that a run folder does not have yet."""

    def __init__(self, sources: Iterable[Source], folder: Path) -> None:
        self._stop = threading.Event()
        self._thread = threading.Thread(
            target=self._compute_missing, args=(sources, folder), name="checksums", daemon=True
        )
        self._thread.start()

    def close(self, deadline: float) -> None:
        """Stop the thread, after letting it work until `deadline` so that a short run also gets its checksums."""
        self._thread.join(max(0.0, deadline - time.monotonic()))
        self._stop.set()
        self._thread.join(0.2)

    def _compute_missing(self, sources: Iterable[Source], folder: Path) -> None:
        saved_checksums, new_checksums = load_checksums(folder), {}
        for version, file in (entry for source in sources for entry in _within_budget(source)):
            if self._stop.is_set():
                break
            with suppress(UserError, OSError):  # The file's reader reports the error.
                if (
                    version not in saved_checksums
                    and (digest := checksum(file, self._stop))
                    and _unchanged_since_listing(file)
                ):
                    new_checksums[version] = digest
        if new_checksums:
            with suppress(OSError):
                write_atomically(folder / CHECKSUMS_FILE, json.dumps(saved_checksums | new_checksums).encode())


def _within_budget(source: Source) -> Iterator[tuple[str, DataFile]]:
    budget, count = MAX_SINGLE_FILE_BYTES if len(source.files) == 1 else MAX_BYTES, 0
    for slot, file in enumerate(source.slots):
        if file and file.size <= budget and not file.fully_fingerprinted and not file.remote:
            yield source.version(slot), file
            budget, count = budget - file.size, count + 1
            if count == MAX_FILES:
                return


def _unchanged_since_listing(file: DataFile) -> bool:
    return all(local_file(part.name, part.location).ctime == part.ctime for part in file.parts)
