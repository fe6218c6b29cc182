"""Read arrays of token ids from a binary file."""

from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import chunks
from llmtrain.data.formats.chunks import Chunk

MIN_IDS_TO_GUESS = 32
MAX_HIGH_HALF = 4  # The upper 16 bits of an id are below this in any vocabulary of up to 262,144.


def read_array(content: IO[bytes], dtype: Any, offset: int, count: int) -> NDArray[Any]:
    content.seek(offset)
    size = int(count) * np.dtype(dtype).itemsize
    if len(stored := content.read(size)) < size:
        raise EOFError("it ends before its last token")
    return np.frombuffer(stored, dtype)


def guess_dtype(stored: bytes) -> np.dtype[Any]:
    """Guess the dtype of ids with no header.

    Read the bytes as uint16. If every second value is near 0, those values are the upper halves of wider ids.
    """
    halves = np.frombuffer(stored[: len(stored) // 8 * 8], "<u2")
    if len(halves) < MIN_IDS_TO_GUESS or not halves[1::2].max() < MAX_HIGH_HALF < halves.max():
        return np.dtype("<u2")
    return np.dtype("<u4" if halves[2::4].any() else "<i8")


def equal_part(count: int, part: int, num_parts: int) -> tuple[int, int]:
    """The start and end of one part, when `count` items are divided into `num_parts` equal parts."""
    return count * part // num_parts, count * (part + 1) // num_parts


def read_documents(file: DataFile, content: IO[bytes], dtype: np.dtype[Any], offsets: NDArray[Any]) -> Chunk:
    """Read consecutive documents. `offsets` has each document's byte offset, followed by the end of the last one."""
    sizes = np.diff(offsets)
    if (sizes < 0).any() or (sizes % dtype.itemsize).any():
        raise EOFError(f"its document offsets do not fit {dtype.name} ids")
    if sizes.max(initial=0) > chunks.MAX_DOCUMENT_BYTES:
        raise chunks.too_large(file, f"after byte {offsets[0]}")
    tokens = read_array(content, dtype, offsets[0], (offsets[-1] - offsets[0]) // dtype.itemsize)
    documents = np.split(tokens, (offsets[1:-1] - offsets[0]) // dtype.itemsize) if len(sizes) else []
    return Chunk(documents, tokens.nbytes, last=True)
