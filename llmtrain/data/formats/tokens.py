"""Files of token ids: those of Megatron, datatrove, litdata, dolma, llm.c and nanoGPT, and any .npy."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from llmtrain.data.files.extensions import extensions_of
from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import blocks, ids, indexes, litdata
from llmtrain.data.formats.chunks import Chunk, ReadOptions
from llmtrain.errors import UserError

LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # By magic number.
LLMC_HEADER_BYTES = 1024
HEAD_BYTES = 1 << 16


@dataclass(frozen=True)
class _Layout:
    dtype: np.dtype[Any]
    offset: int
    count: int


def segments(file: DataFile, options: ReadOptions) -> list[int]:
    if file.compression:
        raise UserError(f"{file}: token files are read in ranges, so decompress it first.")
    return [litdata.compressed_parts(file)] if litdata.is_compressed(file) else [1] * blocks.likely_chunks(file)


def read(file: DataFile, options: ReadOptions, segment: int) -> Iterator[Chunk]:
    parts = len(segments(file, options))
    if litdata.is_compressed(file):
        yield from litdata.read_compressed(file, options)
        return
    with file.open() as (content, _):
        if file.index:
            bounds = indexes.datatrove_bounds if file.index.name.endswith(".index") else indexes.megatron_bounds
            yield ids.documents_between(file, content, *bounds(file, file.index, segment, parts))
        else:
            items = litdata.read(file, content, options, segment, parts)
            yield items or _undivided(file, content, options, segment, parts)


def _undivided(file: DataFile, content: IO[bytes], options: ReadOptions, segment: int, parts: int) -> Chunk:
    layout = _layout(file, content, options)
    first = ids.array(content, layout.dtype, layout.offset, min(1, layout.count))
    start, end = ids.share(layout.count, segment, parts)
    tokens = ids.array(content, layout.dtype, layout.offset + start * layout.dtype.itemsize, end - start)
    chunk = Chunk([tokens], file.size / parts, last=True, undivided=True)
    if not file.format:  # Listed by 0.3.1. One token a file is not worth changing that run's batches for.
        return chunk
    first_id = first.item() if segment == parts - 1 and layout.count else None
    return replace(chunk, starts_file=start == 0, first_id_of_file=first_id)


def _layout(file: DataFile, content: IO[bytes], options: ReadOptions) -> _Layout:
    content.seek(0)
    head = content.read(HEAD_BYTES)
    magic, _, count = struct.unpack_from("<iii", head.ljust(12))
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        layout = _npy_layout(file, content)
    elif magic in LLMC_TYPES:
        layout = _Layout(np.dtype(LLMC_TYPES[magic]), LLMC_HEADER_BYTES, count)
    else:
        dtype = np.dtype(options.token_dtype) if options.token_dtype else _headerless_dtype(file, head)
        layout = _Layout(dtype, 0, math.ceil(file.size / dtype.itemsize))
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


def _headerless_dtype(file: DataFile, head: bytes) -> np.dtype[Any]:
    dtype = ids.likely_dtype(head)
    # dolma's .npy and datatrove's .ds are as wide as their vocabulary needs. Any program may have written a .bin.
    if dtype.itemsize == 4 and extensions_of(file.name)[0] not in ("npy", "ds"):
        raise UserError(f"{file} seems to hold 32-bit ids. Set data.token_dtype=uint32 or uint16.")
    return dtype
