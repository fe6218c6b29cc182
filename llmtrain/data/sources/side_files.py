"""Files that describe or repeat a data file, and are no data themselves."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from msgspec.structs import replace

from llmtrain.data.files.file import DataFile
from llmtrain.data.files.file_kinds import base_name
from llmtrain.data.formats import litdata
from llmtrain.errors import UserError

COMPARED_BYTES = 64 << 10


def index_of(name: str) -> str | None:
    """Where Megatron or datatrove would say where this token file's documents end."""
    if name.endswith((".bin", ".BIN")):
        return name[:-3] + {"bin": "idx", "BIN": "IDX"}[name[-3:]]
    # After datatrove shuffles fixed-size chunks, its index ends a document at each chunk's end too.
    return f"{name}.index" if name.endswith(".ds") and not name.endswith("chunk_shuffled.ds") else None


def needed_beside(name: str) -> str | None:
    """The file that says how to read this one, if it exists."""
    if name.endswith(".bin") and litdata.CHUNK_NAME.search(name):
        return name[: name.rfind("/") + 1] + litdata.INDEX_NAME
    return index_of(name)


def side_files_of(name: str) -> list[str | None]:
    """dolma lists the documents of X.npy in X.csv.gz. That is not needed, since dolma also marks each document."""
    return [f"{name[:-4]}.csv.gz"] if name.endswith(".npy") else [needed_beside(name)]


def with_side_files(files: list[DataFile], by_name: dict[str, DataFile]) -> Iterator[DataFile]:
    dtype_in = cache(litdata.stated_dtype)
    for file in files:
        if (beside := by_name.get(needed_beside(file.name) or "")) is None:
            yield file
        elif base_name(beside.name) == litdata.INDEX_NAME:
            yield replace(file, dtype=dtype_in(beside))
        else:
            yield replace(file, index=beside)


def as_kept(kept: DataFile, name: str, found: dict[str, DataFile]) -> DataFile:
    """The file found under this name, to be read as a run has been reading it."""
    index = index_of(name) if kept.index or name.lower().endswith(".bin") else None
    return replace(found[name], format=kept.format, dtype=kept.dtype, index=found.get(index or ""))


def is_compressed_copy(file: DataFile, by_name: dict[str, DataFile]) -> bool:
    """As `gunzip --keep` leaves one. Local files must begin alike too."""
    if not file.compression or not (plain := by_name.get(file.name.rpartition(".")[0])):
        return False
    if file.remote:
        return True
    with suppress(UserError), file.open() as (unpacked, _), plain.open() as (content, _):
        return unpacked.read(COMPARED_BYTES) == content.read(COMPARED_BYTES)
    return False


def is_dataset_state(name: str, names: set[str]) -> bool:
    """Whether it is the state.json that `save_to_disk` writes."""
    return f"/{name}".endswith("/state.json") and name.removesuffix("state.json") + "dataset_info.json" in names
