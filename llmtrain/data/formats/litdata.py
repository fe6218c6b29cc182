"""litdata's chunk files: a count of items, their byte offsets, then each item's ids. index.json gives the ids' type."""

import json
import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np

from llmtrain.data.files.extensions import DECOMPRESSORS
from llmtrain.data.files.file import USUAL_COMPRESSION, DataFile
from llmtrain.data.formats import blocks, ids
from llmtrain.data.formats.chunks import Chunk, ReadOptions
from llmtrain.errors import UserError

CHUNK_NAME = re.compile(r"(^|/)chunk-\d+-\d+(?P<compressed>\.zstd(:\d+)?)?\.bin$")
INDEX_NAME = "index.json"
# litdata numbers the types of torch and of NumPy.
TORCH_DTYPES = {11: "u1", 12: "i1", 13: "<i2", 14: "<i2", 15: "<i4", 16: "<i4", 17: "<i8", 18: "<i8", 20: "<u2"}
NUMPY_DTYPES = dict(enumerate(["i1", "<i2", "<i4", "<i8", "u1", "<u2", "<u4", "<u8"]))
DTYPE_OF_FORMAT = {
    f"no_header_{library}:{code}": dtype
    for library, dtypes in (("tensor", TORCH_DTYPES), ("numpy", NUMPY_DTYPES))
    for code, dtype in dtypes.items()
}
GUESSED_FROM_BYTES = 1 << 16


def stated_dtype(index: DataFile) -> str:
    """The ids' type, or "" if index.json does not say."""
    with index.open_stored() as stored:
        try:
            config = json.load(stored)["config"]
            formats = [str(each) for each in config.get("data_format") or ()]
        except (ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
            raise EOFError("it is not a litdata index") from error
    if not formats:
        return ""
    if len(formats) > 1 or formats[0] not in DTYPE_OF_FORMAT:
        problem = f"holds items of {', '.join(formats[:5])}"
    elif config.get("encryption") or config.get("compression_level") in ("batch", "sample"):
        problem = "is encrypted, or compressed within its chunks"
    else:
        return DTYPE_OF_FORMAT[formats[0]]
    raise UserError(
        f"{index}: this litdata dataset {problem}. Write each item as one flat array of token ids, "
        "with optimize(..., item_loader=TokensLoader()) and no encryption."
    )


def is_compressed(file: DataFile) -> bool:
    return bool((match := CHUNK_NAME.search(file.name)) and match["compressed"])


def has_header(content: IO[bytes]) -> bool:
    """The first offset points just past the offsets. A chunk is known by this, so it may have any name."""
    content.seek(0)
    count, first = struct.unpack("<II", content.read(8).ljust(8, b"\0"))
    return bool(count and first == 4 * (count + 2))


def compressed_parts(file: DataFile) -> int:
    return USUAL_COMPRESSION * blocks.likely_chunks(file)


def read_compressed(file: DataFile, options: ReadOptions) -> Iterator[Chunk]:
    parts = compressed_parts(file)
    with file.open() as (stored, _), DECOMPRESSORS["zstd"](stored) as content:
        if not has_header(content):
            raise EOFError("it has no litdata header")
        dtype, offsets = _layout(file, content, options)
        for part in range(parts):
            chunk = _items(file, content, dtype, offsets, part, parts)
            yield replace(chunk, stored_bytes=file.size / parts, last=part == parts - 1)


def read(file: DataFile, content: IO[bytes], options: ReadOptions, segment: int, parts: int) -> Chunk | None:
    """None if the file is no litdata chunk."""
    named = bool(file.dtype)
    if has_header(content):
        count = int(ids.array(content, "<u4", 0, 1)[0])
        if 4 * (count + 2) <= file.size and ids.array(content, "<u4", 4 * (count + 1), 1)[0] == file.size:
            return _items(file, content, *_layout(file, content, options), segment, parts)
        named = named or bool(CHUNK_NAME.search(file.name))
    if named:
        raise EOFError("its size does not match its litdata header")
    return None


def _layout(file: DataFile, content: IO[bytes], options: ReadOptions) -> tuple[np.dtype[Any], Any]:
    count = int(ids.array(content, "<u4", 0, 1)[0])
    offsets = ids.array(content, "<u4", 4, count + 1).astype(np.int64)
    stated = file.dtype or options.token_dtype
    return np.dtype(stated) if stated else ids.likely_dtype(content.read(GUESSED_FROM_BYTES)), offsets


def _items(file: DataFile, content: IO[bytes], dtype: np.dtype[Any], offsets: Any, part: int, parts: int) -> Chunk:
    first, last = ids.share(len(offsets) - 1, part, parts)
    chunk = ids.documents_between(file, content, np.dtype("u1"), offsets[first : last + 1])
    items: list[Any] = list(chunk.records)
    # Unless it was written with TokensLoader, each item begins with its own size.
    if all(len(item) >= 4 and item[:4].view("<u4")[0] == len(item) - 4 for item in items):
        items = [item[4:] for item in items]
    if any(len(item) % dtype.itemsize for item in items):
        raise EOFError(f"its items do not hold {dtype.name} ids")
    return replace(chunk, records=[item.view(dtype) for item in items])
