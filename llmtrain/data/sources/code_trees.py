"""Tell a code tree from a dataset that has a few scripts beside it, and find the text in one."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

from llmtrain.data.files.credentials import has_private_key, is_named_like_credentials
from llmtrain.data.files.extensions import FORMATS, extensions_of
from llmtrain.data.files.file import DataFile
from llmtrain.data.files.file_kinds import MANIFESTS, Kind, base_name
from llmtrain.data.formats import text

FEW_SCRIPTS = 5
DATA_PER_SOURCE_BYTE = 4  # Documents and fixtures may outweigh a repository's code by about this much.
MAX_FIXTURE_BYTES = 64 << 10  # Larger JSON, CSV, XML and the like are data, which would swamp the code.
SNIFFED_BYTES = 8 << 10
DATA = (Kind.ROWS, Kind.TOKENS, Kind.PROSE)


def is_code_tree(kinds: dict[DataFile, Kind]) -> bool:
    counts = Counter(kinds.values())
    if not counts[Kind.SOURCE]:
        return False
    sizes = _sizes(kinds)
    data_files, data_bytes = sum(counts[kind] for kind in DATA), sum(sizes[kind] for kind in DATA)
    substantial = DATA_PER_SOURCE_BYTE * sizes[Kind.SOURCE] > data_bytes
    if counts[Kind.SOURCE] > FEW_SCRIPTS:
        return substantial or counts[Kind.SOURCE] > data_files
    if substantial and any(base_name(file.name) in MANIFESTS for file in kinds):
        return True
    return counts[Kind.SOURCE] > data_files and sizes[Kind.SOURCE] > data_bytes + sizes[Kind.OTHER]


def swamping_kinds(kinds: dict[DataFile, Kind]) -> set[Kind]:
    """Where fixtures or documents far outweigh the code, they are likelier a dataset than a part of it."""
    sizes = _sizes(kinds)
    limits = {Kind.ROWS: sizes[Kind.SOURCE], Kind.PROSE: DATA_PER_SOURCE_BYTE * sizes[Kind.SOURCE]}
    return {kind for kind, limit in limits.items() if sizes[kind] > limit}


def _sizes(kinds: dict[DataFile, Kind]) -> Counter[Kind]:
    sizes = Counter[Kind]()
    for file, kind in kinds.items():
        sizes[kind] += file.size
    return sizes


def is_code(file: DataFile, kind: Kind) -> bool:
    """Whether a code tree's file is text to train on."""
    limit = {Kind.SOURCE: file.size, Kind.PROSE: text.whole_bytes(), Kind.PROJECT: text.whole_bytes()}
    if kind in (Kind.MEDIA, Kind.TOKENS) or file.size > limit.get(kind, MAX_FIXTURE_BYTES):
        return False
    if file.compression or FORMATS.get(extensions_of(file.name)[0]) in ("parquet", "arrow"):
        return kind is Kind.SOURCE
    return starts_as_text(file)


def holds_credentials(file: DataFile, kind: Kind) -> bool:
    """Source code is searched for keys when it is read."""
    return kind is not Kind.SOURCE and (is_named_like_credentials(file.name) or has_private_key(start_of(file)))


def starts_as_text(file: DataFile) -> bool:
    return text.is_text(start_of(file), complete=file.size <= SNIFFED_BYTES)


def start_of(file: DataFile) -> bytes:
    """Remote and compressed files are left for their reader to check. A file that cannot be read counts as binary."""
    if file.remote or file.compression:
        return b""
    with suppress(OSError), Path(file.location).open("rb") as stored:
        return stored.read(SNIFFED_BYTES)
    return b"\0"


def ignored_by_git(files: list[DataFile]) -> set[str]:
    """The names that the tree's own .gitignore files rule out: its build output, and often its secrets."""
    specs = {}
    for file in files:
        if base_name(file.name) == ".gitignore" and not file.remote:
            with suppress(OSError, ValueError):
                lines = Path(file.location).read_text("utf-8-sig", errors="replace").splitlines()
                specs[file.name.removesuffix(".gitignore")] = GitIgnoreSpec.from_lines(lines)

    def is_ignored(name: str) -> bool:
        folders = [name[: at + 1] for at, character in enumerate(name) if character == "/"]
        for folder in reversed(["", *folders]):  # The nearest .gitignore with a matching pattern decides.
            if folder in specs and (ignored := specs[folder].check_file(name[len(folder) :]).include) is not None:
                return ignored
        return False

    return {file.name for file in files if is_ignored(file.name)} if specs else set()
