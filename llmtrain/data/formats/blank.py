"""Refuse a file that runs on with nothing in it: a few kilobytes can decompress to gigabytes of blank space."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import chunks
from llmtrain.errors import UserError

BLANK = b' \t\r\n\v\f,;|"'  # With what separates empty fields and rows.
LOOK_AHEAD_BYTES = 1 << 20


@contextmanager
def opened(file: DataFile) -> Iterator[tuple[Any, IO[bytes]]]:
    """As `file.open`, for a reader that goes through the file from its start."""
    with file.open() as (content, stored), io.BufferedReader(_Watched(file, content)) as watched:
        yield watched, stored


class _Watched(io.RawIOBase):
    """On meeting blank space it reads ahead to its end, which is far quicker than parsing it line by line."""

    def __init__(self, file: DataFile, content: IO[bytes]) -> None:
        self._file, self._content = file, content
        self._ahead = memoryview(b"")
        self._offset = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def readinto(self, buffer: Any) -> int:
        if not self._ahead:
            self._ahead = memoryview(self._up_to_content(len(buffer)))
        count = min(len(buffer), len(self._ahead))
        buffer[:count], self._ahead = self._ahead[:count], self._ahead[count:]
        self._offset += count
        return count

    def _up_to_content(self, size: int) -> bytes:
        parts = [self._content.read(size)]
        blank = 0
        while parts[-1] and _is_blank(parts[-1]):
            blank += len(parts[-1])
            if blank > chunks.MAX_DOCUMENT_BYTES:
                raise UserError(
                    f"{self._file}, byte {self._offset:,}: over {chunks.MAX_DOCUMENT_BYTES >> 20} MiB of blank space "
                    "or empty rows follow. Remove them."
                )
            parts.append(self._content.read(min(blank, LOOK_AHEAD_BYTES)))
        return b"".join(parts)


def _is_blank(part: bytes) -> bool:
    return part[0] in BLANK and part[-1] in BLANK and not part.translate(None, BLANK)
