"""Find the memory needed to decompress a zstd or xz file, which limits how many files are read at once.

The headers are parsed here because neither `lzma` nor `compression.zstd` reports this size.
"""

from msgspec.structs import replace

from llmtrain.data.files.file import DataFile
from llmtrain.runtime.background import in_parallel

HEADER_BYTES = 256
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
ZSTD_SKIPPABLE = b"\x2a\x4d\x18"
XZ_MAGIC = b"\xfd7zXZ\x00"
MAX_URLS_CHECKED = 16


def with_decompressor_bytes(files: list[DataFile]) -> list[DataFile]:
    compressed = [file for file in files if file.compression in ("zst", "zstd", "xz")]
    if not compressed:
        return files
    if compressed[0].remote:  # Each header costs a request, so check only the largest files.
        largest = sorted(compressed, key=lambda file: -file.size)[:MAX_URLS_CHECKED]
        max_bytes = max(in_parallel(_decompressor_bytes, largest))
        bytes_by_name = {file.name: max_bytes for file in compressed}
    else:
        bytes_by_name = {file.name: _decompressor_bytes(file) for file in compressed}
    return [replace(file, decompressor_bytes=bytes_by_name.get(file.name, 0)) for file in files]


def _decompressor_bytes(file: DataFile) -> int:
    """The window or dictionary size in the file's header. 0 for a corrupt file, whose reader reports the error."""
    with file.open_stored(request_bytes=1) as stored:
        header = stored.read(HEADER_BYTES).ljust(HEADER_BYTES, b"\0")
    if header[1:4] == ZSTD_SKIPPABLE:  # pzstd writes a 12-byte skippable frame before each data frame.
        header = header[12:]
    if header.startswith(ZSTD_MAGIC):
        return _zstd_window(header[4:])
    return _xz_dictionary(header[12:]) if header.startswith(XZ_MAGIC) else 0


def _zstd_window(frame: bytes) -> int:
    """The window size in a zstd frame header (RFC 8878, section 3.1.1.1)."""
    flags = frame[0]
    if not flags & 0x20:
        exponent, eighths = divmod(frame[1], 8)
        return (8 + eighths) << (7 + exponent)
    # Single_Segment_Flag is set, so the window is Frame_Content_Size, which follows Dictionary_ID.
    start, length = 1 + (0, 1, 2, 4)[flags & 3], 1 << (flags >> 6)
    return int.from_bytes(frame[start : start + length], "little") + 256 * (length == 2)


def _xz_dictionary(header: bytes) -> int:
    """The dictionary size in an xz Block Header.

    The header ends with the LZMA2 filter (0x21, 1, the dictionary size), padding and a checksum.
    """
    _, filter_id, rest = header[: 4 * header[0]].rpartition(b"\x21\x01")
    if not filter_id or not rest or rest[0] > 40:
        return 0
    return (2 | rest[0] & 1) << (rest[0] // 2 + 11)
