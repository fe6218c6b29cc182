"""Files that are tokenised already: Megatron's .bin with its .idx, nanoGPT's and llm.c's .bin, and .npy."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from llmtrain.data.files import DataFile
from llmtrain.data.formats import blocks
from llmtrain.data.formats.chunks import MAX_DOCUMENT_BYTES, Chunk, ReadOptions, too_large
from llmtrain.errors import UserError

LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # By magic number.
LLMC_HEADER_BYTES = 1024
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type, sequences, documents + 1.
MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


@dataclass(frozen=True)
class _Layout:
    dtype: np.dtype[Any]
    offset: int
    count: int
    guessed: bool = False


def segments(file: DataFile, options: ReadOptions) -> list[int]:
    if file.compression:
        raise UserError(f"{file}: token files are read in ranges, so decompress it first.")
    return [1] * blocks.likely_chunks(file)


def read(file: DataFile, options: ReadOptions, segment: int) -> Iterator[Chunk]:
    parts = len(segments(file, options))
    with file.open() as (content, _):
        if file.index:
            dtype, bounds = _document_bounds(file, file.index, segment, parts)
            if np.diff(bounds).max(initial=0) > MAX_DOCUMENT_BYTES:
                raise too_large(file, f"after byte {bounds[0]}")
            tokens = _array(content, dtype, bounds[0], (bounds[-1] - bounds[0]) // dtype.itemsize)
            documents = np.split(tokens, (bounds[1:-1] - bounds[0]) // dtype.itemsize) if len(bounds) > 1 else []
            yield Chunk(documents, tokens.nbytes, last=True)
            return
        layout = _layout(file, content, options)
        start, end = (layout.count * index // parts for index in (segment, segment + 1))
        tokens = _array(content, layout.dtype, layout.offset + start * layout.dtype.itemsize, end - start)
        # Read as uint16, every second half of a uint32 id is nearly 0.
        if layout.guessed and len(tokens) > 64 and min(tokens[0::2].max(), tokens[1::2].max()) < 4 < tokens.max():
            raise UserError(f"{file} seems to hold 32-bit ids. Set data.token_dtype=uint32 or uint16.")
        yield Chunk([tokens], file.size / parts, last=True, undivided=True)


def _array(content: IO[bytes], dtype: Any, offset: int, count: int) -> NDArray[Any]:
    content.seek(offset)
    size = int(count) * np.dtype(dtype).itemsize
    if len(stored := content.read(size)) < size:
        raise EOFError("it ends before its last token")
    return np.frombuffer(stored, dtype)


def _layout(file: DataFile, content: IO[bytes], options: ReadOptions) -> _Layout:
    head = content.read(12).ljust(12)
    magic, _, count = struct.unpack("<iii", head)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        layout = _npy_layout(file, content)
    elif magic in LLMC_TYPES:
        layout = _Layout(np.dtype(LLMC_TYPES[magic]), LLMC_HEADER_BYTES, count)
    else:
        dtype = np.dtype(options.token_dtype or "uint16")
        layout = _Layout(dtype, 0, math.ceil(file.size / dtype.itemsize), guessed=options.token_dtype is None)
    if layout.offset + layout.count * layout.dtype.itemsize != file.size:
        raise EOFError(f"{file.size:,} bytes do not make {layout.count:,} {layout.dtype.name} tokens")
    return layout


def _npy_layout(file: DataFile, content: IO[bytes]) -> _Layout:
    content.seek(0)
    try:
        first_version = np.lib.format.read_magic(content) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        shape, by_column, dtype = read_header(content)
    except (ValueError, SyntaxError, TokenError) as error:
        raise EOFError(str(error)) from error
    if dtype.kind not in "iu" or by_column:
        raise UserError(f"{file} holds {dtype} of shape {shape}. Save token ids as a flat integer array.")
    return _Layout(dtype, content.tell(), math.prod(shape))


def _document_bounds(file: DataFile, index: DataFile, segment: int, parts: int) -> tuple[np.dtype[Any], NDArray[Any]]:
    """The ids' type, and the byte offsets around the segment's documents."""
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
        first, last = ((bounds - 1) * part // parts for part in (segment, segment + 1))
        starts = _array(content, "<i8", bounds_at + 8 * first, last - first + 1)
        if starts[0] < 0 or starts[-1] > sequences or (np.diff(starts) < 0).any():
            raise EOFError("its documents are out of order")
        if starts[0] == starts[-1]:
            return dtype, np.zeros(1, np.int64)
        sizes = _array(content, "<i4", sizes_at + 4 * starts[0], starts[-1] - starts[0])
        offset = _array(content, "<i8", offsets_at + 8 * starts[0], 1)[0]
    offsets = offset + np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)]) * dtype.itemsize
    inside = sizes.min() >= 0 and 0 <= offset <= offsets[-1] <= file.size
    if not inside or (segment == parts - 1 and offsets[-1] != file.size):
        raise EOFError(f"its size does not match {index.name}")
    return dtype, offsets[starts - starts[0]]
