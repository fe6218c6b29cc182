"""The index beside a token file, which gives the ids' type and the byte offsets around each document."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import ids
from llmtrain.errors import UserError

MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type, sequences, documents + 1.
MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}

Bounds = tuple[np.dtype[Any], NDArray[Any]]


def datatrove_bounds(file: DataFile, index: DataFile, segment: int, parts: int) -> Bounds:
    """A .ds.index holds each document's end, in tokens."""
    count, spare = divmod(index.size, 8)
    with index.open() as (content, _):
        if spare or not count:
            raise EOFError("it ends before its last document")
        total = int(ids.array(content, "<i8", index.size - 8, 1)[0])
        first, last = ids.share(count, segment, parts)
        ends = ids.array(content, "<i8", 8 * max(0, first - 1), last - max(0, first - 1))
    if file.size not in (2 * total, 4 * total) or ends.min(initial=0) < 0 or ends.max(initial=0) > total:
        raise EOFError(f"its size does not match {index.name}")
    width = file.size // total
    return np.dtype(f"<u{width}"), width * (ends if first else np.append(0, ends))


def megatron_bounds(file: DataFile, index: DataFile, segment: int, parts: int) -> Bounds:
    with index.open() as (content, _):
        header = content.read(MEGATRON_HEADER.size).ljust(MEGATRON_HEADER.size)
        magic, version, code, sequences, bounds = MEGATRON_HEADER.unpack(header)
        if magic != b"MMIDIDX\0\0" or version != 1 or code not in MEGATRON_TYPES:
            raise UserError(f"{index} is not a Megatron index of integer ids. Write it again as mmap.")
        dtype = np.dtype(MEGATRON_TYPES[code])
        sizes_at = MEGATRON_HEADER.size
        offsets_at, bounds_at = sizes_at + 4 * sequences, sizes_at + 12 * sequences
        if bounds == 0 or bounds_at + 8 * bounds > index.size:
            raise EOFError("it ends before its last document")
        first, last = ids.share(bounds - 1, segment, parts)
        starts = ids.array(content, "<i8", bounds_at + 8 * first, last - first + 1)
        if starts[0] < 0 or starts[-1] > sequences or (np.diff(starts) < 0).any():
            raise EOFError("its documents are out of order")
        if starts[0] == starts[-1]:
            return dtype, np.zeros(1, np.int64)
        sizes = ids.array(content, "<i4", sizes_at + 4 * starts[0], starts[-1] - starts[0])
        offset = ids.array(content, "<i8", offsets_at + 8 * starts[0], 1)[0]
    offsets = offset + np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)]) * dtype.itemsize
    inside = sizes.min() >= 0 and 0 <= offset <= offsets[-1] <= file.size
    if not inside or (segment == parts - 1 and offsets[-1] != file.size):
        raise EOFError(f"its size does not match {index.name}")
    return dtype, offsets[starts - starts[0]]
