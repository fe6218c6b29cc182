"""Detect a file's format and compression from its extensions."""

import bz2
import gzip
import lzma
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from llmtrain.config.data import BuiltInFormat

EXTENSIONS: dict[BuiltInFormat, tuple[str, ...]] = {
    "json": ("jsonl", "json", "ndjson"),
    "parquet": ("parquet", "pq"),
    "arrow": ("arrow", "feather"),
    "csv": ("csv",),
    "tsv": ("tsv",),
    "text": ("txt", "text", "md", "markdown", "rst"),
    "tokens": ("bin", "npy", "ds"),
}
MARKUP = {"md", "markdown", "rst"}
FORMATS = {extension: format for format, extensions in EXTENSIONS.items() for extension in extensions}


@contextmanager
def _open_zstd(stored: IO[bytes]) -> Iterator[Any]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    try:
        # Large dumps are often written with `zstd --long=31`.
        with zstd.open(stored, options={zstd.DecompressionParameter.window_log_max: 31}) as content:
            yield content
    except zstd.ZstdError as error:
        raise OSError(str(error)) from error


DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gz": gzip.open,
    "gzip": gzip.open,
    "zst": _open_zstd,
    "zstd": _open_zstd,
    "xz": lzma.open,
    "bz2": bz2.open,
}


def extensions_of(name: str) -> tuple[str, str | None]:
    """The format and compression extensions: ("jsonl", "gz") for a.jsonl.gz, and ("txt", None) for a.txt."""
    *_, second_last, last = "", "", *name.lower().split(".")[1:]
    return (second_last, last) if last in DECOMPRESSORS else (last, None)
