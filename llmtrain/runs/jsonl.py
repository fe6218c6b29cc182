"""Logs with one JSON object per line. They are not synced to disk, so a crash can leave an incomplete line."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

Row = dict[str, Any]

_append_lock = threading.Lock()  # The save and upload threads also record events.


def append_lines(path: Path, lines: bytes) -> None:
    with _append_lock, path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        last_line_incomplete = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * last_line_incomplete + lines)


def append_row(path: Path, row: Row) -> None:
    append_lines(path, msgspec.json.encode(row) + b"\n")


def read_rows(path: Path, newest_first: bool = False) -> Iterator[Row]:
    """Yield the file's rows, skipping any line that is not a valid JSON object."""
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in reversed(lines.readlines()) if newest_first else lines:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                yield msgspec.json.decode(line, type=Row)
