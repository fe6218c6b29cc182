"""Decide whether a folder is a source repository (a "code tree") or a dataset, and which of its files to train on."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

from llmtrain.data.files.extensions import FORMATS, extensions_of
from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import text
from llmtrain.data.sources.file_kinds import DATA_KINDS, MANIFESTS, Kind, base_name, starts_as_text

MAX_DATASET_SCRIPTS = 5  # Up to this many code files may be just the scripts that built a dataset.
# A repository's documentation and fixtures can be about this many times larger than its code.
MAX_DATA_PER_CODE_BYTE = 4
MAX_FIXTURE_BYTES = 64 << 10  # A larger JSON, CSV or XML file is data, not a part of the code.


def is_repository(kinds: dict[DataFile, Kind]) -> bool:
    counts = Counter(kinds.values())
    if not counts[Kind.CODE]:
        return False
    sizes = _bytes_by_kind(kinds)
    data_files, data_bytes = sum(counts[kind] for kind in DATA_KINDS), sum(sizes[kind] for kind in DATA_KINDS)
    enough_code = MAX_DATA_PER_CODE_BYTE * sizes[Kind.CODE] > data_bytes
    if counts[Kind.CODE] > MAX_DATASET_SCRIPTS:
        return enough_code or counts[Kind.CODE] > data_files
    if enough_code and any(base_name(file.name) in MANIFESTS for file in kinds):
        return True
    return counts[Kind.CODE] > data_files and sizes[Kind.CODE] > data_bytes + sizes[Kind.OTHER]


def oversized_kinds(kinds: dict[DataFile, Kind]) -> set[Kind]:
    """The kinds of file (fixtures or documentation) whose total size suggests a dataset, not a part of the code."""
    sizes = _bytes_by_kind(kinds)
    limits = {Kind.ROWS: sizes[Kind.CODE], Kind.PROSE: MAX_DATA_PER_CODE_BYTE * sizes[Kind.CODE]}
    return {kind for kind, limit in limits.items() if sizes[kind] > limit}


def _bytes_by_kind(kinds: dict[DataFile, Kind]) -> Counter[Kind]:
    sizes = Counter[Kind]()
    for file, kind in kinds.items():
        sizes[kind] += file.size
    return sizes


def should_include(file: DataFile, kind: Kind) -> bool:
    """Whether a file in a repository is text, and small enough for its kind."""
    limit = {Kind.CODE: file.size, Kind.PROSE: text.max_unsplit_bytes(), Kind.PROJECT: text.max_unsplit_bytes()}
    if kind in (Kind.MEDIA, Kind.TOKENS) or file.size > limit.get(kind, MAX_FIXTURE_BYTES):
        return False
    if file.compression or FORMATS.get(extensions_of(file.name)[0]) in ("parquet", "arrow"):
        return kind is Kind.CODE
    return starts_as_text(file)


def ignored_by_git(files: list[DataFile]) -> set[str]:
    """The names of the files that .gitignore rules match. These are usually build output, and often secrets."""
    specs = {}
    for file in files:
        if base_name(file.name) == ".gitignore" and not file.remote:
            with suppress(OSError, ValueError):
                lines = Path(file.location).read_text("utf-8-sig", errors="replace").splitlines()
                specs[file.name.removesuffix(".gitignore")] = GitIgnoreSpec.from_lines(lines)

    def is_ignored(name: str) -> bool:
        folders = [name[: index + 1] for index, character in enumerate(name) if character == "/"]
        for folder in reversed(["", *folders]):  # The nearest .gitignore with a matching pattern decides.
            if folder in specs and (ignored := specs[folder].check_file(name[len(folder) :]).include) is not None:
                return ignored
        return False

    return {file.name for file in files if is_ignored(file.name)} if specs else set()
