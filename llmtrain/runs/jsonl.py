"""The logs of a run, with one JSON object on each line. They are not synced, so a crash can leave a broken line."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

Row = dict[str, Any]

_appending = threading.Lock()  # Saves and uploads record their events from threads of their own.


def append_lines(path: Path, lines: bytes) -> None:
    with _appending, path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        after_a_cut_line = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * after_a_cut_line + lines)


def append_row(path: Path, row: Row) -> None:
    append_lines(path, msgspec.json.encode(row) + b"\n")


def read_rows(path: Path, newest_first: bool = False) -> Iterator[Row]:
    """Broken lines are skipped."""
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in reversed(lines.readlines()) if newest_first else lines:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                yield msgspec.json.decode(line, type=Row)
