"""What the readers of token ids share."""

from collections.abc import Callable
from typing import IO, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import chunks
from llmtrain.data.formats.chunks import BadRow, Chunk, Record

MIN_IDS_TO_GUESS = 32
MAX_HIGH_HALF = 4  # The upper 16 bits of an id are below this in any vocabulary of up to 262,144.


def array(content: IO[bytes], dtype: Any, offset: int, count: int) -> NDArray[Any]:
    content.seek(offset)
    size = int(count) * np.dtype(dtype).itemsize
    if len(stored := content.read(size)) < size:
        raise EOFError("it ends before its last token")
    return np.frombuffer(stored, dtype)


def likely_dtype(stored: bytes) -> np.dtype[Any]:
    """The type of ids that nothing describes. Read as uint16, the upper parts of wider ids are nearly 0."""
    halves = np.frombuffer(stored[: len(stored) // 8 * 8], "<u2")
    if len(halves) < MIN_IDS_TO_GUESS or not halves[1::2].max() < MAX_HIGH_HALF < halves.max():
        return np.dtype("<u2")
    return np.dtype("<u4" if halves[2::4].any() else "<i8")


def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """The first of `count` items in one of `parts` equal parts, and the first after it."""
    return count * part // parts, count * (part + 1) // parts


def documents_between(file: DataFile, content: IO[bytes], dtype: np.dtype[Any], bounds: NDArray[Any]) -> Chunk:
    """`bounds` are the byte offsets around consecutive documents."""
    sizes = np.diff(bounds)
    if (sizes < 0).any() or (sizes % dtype.itemsize).any():
        raise EOFError(f"its document offsets do not fit {dtype.name} ids")
    if sizes.max(initial=0) > chunks.MAX_DOCUMENT_BYTES:
        raise chunks.too_large(file, f"after byte {bounds[0]}")
    tokens = array(content, dtype, bounds[0], (bounds[-1] - bounds[0]) // dtype.itemsize)
    documents = np.split(tokens, (bounds[1:-1] - bounds[0]) // dtype.itemsize) if len(sizes) else []
    return Chunk(documents, tokens.nbytes, last=True)


def unpadded(file: DataFile, place: Callable[[], str], ids: NDArray[Any], mask: NDArray[Any] | None) -> Record:
    """A row's ids, without those that its attention mask marks as padding."""
    if 4 * len(ids) > chunks.MAX_DOCUMENT_BYTES:
        raise chunks.too_large(file, place())
    if mask is None:
        return ids
    if mask.shape != ids.shape:
        return BadRow(file, place, f"{len(ids)} token ids with an attention mask of {mask.size}")
    return np.asarray(ids[mask != 0])


def from_json(file: DataFile, place: Callable[[], str], ids: object, mask: object = None) -> Record:
    try:
        numbers, flags = msgspec.convert((ids, mask), tuple[list[int], list[int | bool] | None])
        return unpadded(file, place, np.array(numbers, np.int64), None if flags is None else np.array(flags, bool))
    except (msgspec.ValidationError, OverflowError):
        return BadRow(file, place, "the token ids and their attention mask should be flat lists of integers")
