"""Read litdata's .bin files.

A file holds the number of items, their byte offsets, and then each item's token ids. index.json gives the dtype.
"""

import json
import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np

from llmtrain.data.files.extensions import DECOMPRESSORS
from llmtrain.data.files.file import TYPICAL_COMPRESSION_RATIO, DataFile
from llmtrain.data.formats import chunks
from llmtrain.data.formats.chunks import Chunk, ReadOptions
from llmtrain.data.formats.token_arrays import equal_part, guess_dtype, read_array, read_documents
from llmtrain.errors import UserError

FILE_NAME = re.compile(r"(^|/)chunk-\d+-\d+(?P<compressed>\.zstd(:\d+)?)?\.bin$")
INDEX_NAME = "index.json"
# litdata's codes for torch and NumPy dtypes.
TORCH_DTYPES = {11: "u1", 12: "i1", 13: "<i2", 14: "<i2", 15: "<i4", 16: "<i4", 17: "<i8", 18: "<i8", 20: "<u2"}
NUMPY_DTYPES = dict(enumerate(["i1", "<i2", "<i4", "<i8", "u1", "<u2", "<u4", "<u8"]))
DTYPE_OF_FORMAT = {
    f"no_header_{library}:{code}": dtype
    for library, dtypes in (("tensor", TORCH_DTYPES), ("numpy", NUMPY_DTYPES))
    for code, dtype in dtypes.items()
}
DTYPE_GUESS_BYTES = 1 << 16


def dtype_from_index(index: DataFile) -> str:
    """The dtype of the ids, or "" if index.json does not give it."""
    with index.open_stored() as stored:
        try:
            config = json.load(stored)["config"]
            formats = [str(name) for name in config.get("data_format") or ()]
        except (ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
            raise EOFError("it is not a litdata index") from error
    if not formats:
        return ""
    if len(formats) > 1 or formats[0] not in DTYPE_OF_FORMAT:
        problem = f"holds items of {', '.join(formats[:5])}"
    elif config.get("encryption") or config.get("compression_level") in ("batch", "sample"):
        problem = "is encrypted, or compressed by batch or by sample"
    else:
        return DTYPE_OF_FORMAT[formats[0]]
    raise UserError(
        f"{index}: this litdata dataset {problem}. Write each item as one flat array of token ids, "
        "with optimize(..., item_loader=TokensLoader()) and no encryption."
    )


def is_compressed(file: DataFile) -> bool:
    return bool((match := FILE_NAME.search(file.name)) and match["compressed"])


def _has_header(content: IO[bytes]) -> bool:
    """Whether the file starts with a litdata header, in which the first offset points just past the offset table."""
    content.seek(0)
    count, first_offset = struct.unpack("<II", content.read(8).ljust(8, b"\0"))
    return bool(count and first_offset == 4 * (count + 2))


def compressed_chunks(file: DataFile) -> int:
    return TYPICAL_COMPRESSION_RATIO * chunks.estimated_chunks(file)


def read_compressed(file: DataFile, options: ReadOptions) -> Iterator[Chunk]:
    num_parts = compressed_chunks(file)
    with file.open() as (stored, _), DECOMPRESSORS["zstd"](stored) as content:
        if not _has_header(content):
            raise EOFError("it has no litdata header")
        dtype, offsets = _read_header(file, content, options)
        for part in range(num_parts):
            chunk = _read_items(file, content, dtype, offsets, part, num_parts)
            yield replace(chunk, stored_bytes=file.size / num_parts, last=part == num_parts - 1)


def read(file: DataFile, content: IO[bytes], options: ReadOptions, segment: int, num_parts: int) -> Chunk | None:
    """Read one segment of an uncompressed file. Returns None if it is not a litdata file."""
    expects_litdata = bool(file.dtype)  # The dtype is set only if the file has an index.json.
    if _has_header(content):
        count = int(read_array(content, "<u4", 0, 1)[0])
        if 4 * (count + 2) <= file.size and read_array(content, "<u4", 4 * (count + 1), 1)[0] == file.size:
            return _read_items(file, content, *_read_header(file, content, options), segment, num_parts)
        expects_litdata = expects_litdata or bool(FILE_NAME.search(file.name))
    if expects_litdata:
        raise EOFError("its size does not match its litdata header")
    return None


def _read_header(file: DataFile, content: IO[bytes], options: ReadOptions) -> tuple[np.dtype[Any], Any]:
    count = int(read_array(content, "<u4", 0, 1)[0])
    offsets = read_array(content, "<u4", 4, count + 1).astype(np.int64)
    declared_dtype = file.dtype or options.token_dtype
    return np.dtype(declared_dtype) if declared_dtype else guess_dtype(content.read(DTYPE_GUESS_BYTES)), offsets


def _read_items(
    file: DataFile, content: IO[bytes], dtype: np.dtype[Any], offsets: Any, part: int, num_parts: int
) -> Chunk:
    first, last = equal_part(len(offsets) - 1, part, num_parts)
    chunk = read_documents(file, content, np.dtype("u1"), offsets[first : last + 1])
    items: list[Any] = list(chunk.records)
    # Unless it was written with TokensLoader, each item begins with its own size.
    if all(len(item) >= 4 and item[:4].view("<u4")[0] == len(item) - 4 for item in items):
        items = [item[4:] for item in items]
    if any(len(item) % dtype.itemsize for item in items):
        raise EOFError(f"its items do not hold {dtype.name} ids")
    return replace(chunk, records=[item.view(dtype) for item in items])
