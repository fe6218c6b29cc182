"""Token files from Megatron, datatrove, litdata, dolma, llm.c and nanoGPT, and any .npy file of integers."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from llmtrain.data.files.extensions import extensions_of
from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import chunks, litdata
from llmtrain.data.formats.chunks import Chunk, ReadOptions
from llmtrain.data.formats.token_arrays import equal_part, guess_dtype, read_array, read_documents
from llmtrain.errors import UserError

LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # By magic number.
LLMC_HEADER_BYTES = 1024
HEAD_BYTES = 1 << 16
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, dtype, number of sequences, number of documents + 1.
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}

DocumentOffsets = tuple[np.dtype[Any], NDArray[Any]]  # The arguments of `read_documents`, for one segment.


@dataclass(frozen=True)
class _FlatArray:
    dtype: np.dtype[Any]
    offset: int
    count: int


def segments(file: DataFile, options: ReadOptions) -> list[int]:
    if file.compression:
        raise UserError(f"{file}: a token file needs random access, so decompress it first.")
    return [litdata.compressed_chunks(file)] if litdata.is_compressed(file) else [1] * chunks.estimated_chunks(file)


def read(file: DataFile, options: ReadOptions, segment: int) -> Iterator[Chunk]:
    num_parts = len(segments(file, options))
    if litdata.is_compressed(file):
        yield from litdata.read_compressed(file, options)
        return
    with file.open() as (content, _):
        if file.index:
            read_index = _datatrove_offsets if file.index.name.endswith(".index") else _megatron_offsets
            yield read_documents(file, content, *read_index(file, file.index, segment, num_parts))
        else:
            items = litdata.read(file, content, options, segment, num_parts)
            yield items or _read_flat(file, content, options, segment, num_parts)


def _read_flat(file: DataFile, content: IO[bytes], options: ReadOptions, segment: int, num_parts: int) -> Chunk:
    array = _find_array(file, content, options)
    first_token = read_array(content, array.dtype, array.offset, min(1, array.count))
    start, end = equal_part(array.count, segment, num_parts)
    tokens = read_array(content, array.dtype, array.offset + start * array.dtype.itemsize, end - start)
    chunk = Chunk([tokens], file.size / num_parts, last=True, undivided=True)
    # `file.format` is unset in runs started in run format 1. Those runs did not normalise BOS and EOS at the ends of a
    # file, and must resume with the same batches.
    if not file.format:
        return chunk
    first_id = first_token.item() if segment == num_parts - 1 and array.count else None
    return replace(chunk, starts_file=start == 0, first_id_of_file=first_id)


def _find_array(file: DataFile, content: IO[bytes], options: ReadOptions) -> _FlatArray:
    content.seek(0)
    head = content.read(HEAD_BYTES)
    magic, _, count = struct.unpack_from("<iii", head.ljust(12))
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        array = _read_npy_header(file, content)
    elif magic in LLMC_DTYPES:
        array = _FlatArray(np.dtype(LLMC_DTYPES[magic]), LLMC_HEADER_BYTES, count)
    else:
        dtype = np.dtype(options.token_dtype) if options.token_dtype else _headerless_dtype(file, head)
        array = _FlatArray(dtype, 0, math.ceil(file.size / dtype.itemsize))
    if array.offset + array.count * array.dtype.itemsize != file.size:
        raise EOFError(f"{file.size:,} bytes do not make {array.count:,} {array.dtype.name} tokens")
    return array


def _read_npy_header(file: DataFile, content: IO[bytes]) -> _FlatArray:
    content.seek(0)
    try:
        is_version_1 = np.lib.format.read_magic(content) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read_header(content)
    except (ValueError, SyntaxError, TokenError) as error:
        raise EOFError(str(error)) from error
    if dtype.kind not in "iu" or fortran_order:
        raise UserError(f"{file} holds {dtype} of shape {shape}. Save token ids as a flat integer array.")
    return _FlatArray(dtype, content.tell(), math.prod(shape))


def _headerless_dtype(file: DataFile, head: bytes) -> np.dtype[Any]:
    dtype = guess_dtype(head)
    # dolma (.npy) and datatrove (.ds) choose the dtype by vocabulary size. For other files, a guess is too risky.
    if dtype.itemsize == 4 and extensions_of(file.name)[0] not in ("npy", "ds"):
        raise UserError(f"{file} seems to hold 32-bit ids. Set data.token_dtype=uint32 or uint16.")
    return dtype


def _datatrove_offsets(file: DataFile, index: DataFile, segment: int, num_parts: int) -> DocumentOffsets:
    """Read document offsets from a datatrove .ds.index, which stores where each document ends, in tokens."""
    num_documents, remainder = divmod(index.size, 8)
    with index.open() as (content, _):
        if remainder or not num_documents:
            raise EOFError("it ends before its last document")
        num_tokens = int(read_array(content, "<i8", index.size - 8, 1)[0])
        first, last = equal_part(num_documents, segment, num_parts)
        end_offsets = read_array(content, "<i8", 8 * max(0, first - 1), last - max(0, first - 1))
    if (
        file.size not in (2 * num_tokens, 4 * num_tokens)
        or end_offsets.min(initial=0) < 0
        or end_offsets.max(initial=0) > num_tokens
    ):
        raise EOFError(f"its size does not match {index.name}")
    bytes_per_token = file.size // num_tokens
    return np.dtype(f"<u{bytes_per_token}"), bytes_per_token * (end_offsets if first else np.append(0, end_offsets))


def _megatron_offsets(file: DataFile, index: DataFile, segment: int, num_parts: int) -> DocumentOffsets:
    """Read document offsets from a Megatron .idx file.

    After the header come three arrays: the sequence lengths, the sequence offsets, and the index of each document's
    first sequence.
    """
    with index.open() as (content, _):
        header = content.read(MEGATRON_HEADER.size).ljust(MEGATRON_HEADER.size)
        magic, version, dtype_code, num_sequences, num_bounds = MEGATRON_HEADER.unpack(header)
        if magic != b"MMIDIDX\0\0" or version != 1 or dtype_code not in MEGATRON_DTYPES:
            raise UserError(f"{index} is not a Megatron index of integer ids. Rebuild the dataset in the mmap format.")
        dtype = np.dtype(MEGATRON_DTYPES[dtype_code])
        sizes_start = MEGATRON_HEADER.size
        offsets_start, bounds_start = sizes_start + 4 * num_sequences, sizes_start + 12 * num_sequences
        if num_bounds == 0 or bounds_start + 8 * num_bounds > index.size:
            raise EOFError("it ends before its last document")
        first, last = equal_part(num_bounds - 1, segment, num_parts)
        starts = read_array(content, "<i8", bounds_start + 8 * first, last - first + 1)
        if starts[0] < 0 or starts[-1] > num_sequences or (np.diff(starts) < 0).any():
            raise EOFError("its documents are out of order")
        if starts[0] == starts[-1]:
            return dtype, np.zeros(1, np.int64)
        sizes = read_array(content, "<i4", sizes_start + 4 * starts[0], starts[-1] - starts[0])
        offset = read_array(content, "<i8", offsets_start + 8 * starts[0], 1)[0]
    offsets = offset + np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)]) * dtype.itemsize
    is_within_file = sizes.min() >= 0 and 0 <= offset <= offsets[-1] <= file.size
    if not is_within_file or (segment == num_parts - 1 and offsets[-1] != file.size):
        raise EOFError(f"its size does not match {index.name}")
    return dtype, offsets[starts - starts[0]]
