"""Choose which of the files under a path are the data, and how each is read."""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache

from msgspec.structs import replace
from pathspec import GitIgnoreSpec
from rich.filesize import decimal

from llmtrain.config.data import SourceConfig
from llmtrain.data import code_trees, splits
from llmtrain.data.extensions import EXTENSIONS, FORMATS, extensions_of
from llmtrain.data.file_kinds import ARCHIVE, MARKS_OF_TOOLS, Kind, base_name, kind_of
from llmtrain.data.files import DataFile
from llmtrain.data.formats import litdata
from llmtrain.errors import UserError

TRIVIAL_BYTES = 16 << 10  # Skipping less than this needs no decision.
COMPARED_BYTES = 64 << 10
TOKEN_ENDINGS = tuple(f".{extension}" for extension in EXTENSIONS["tokens"])
MEDIA_WEIGHT = (
    0.1  # Images and programs hide no text, so they call for a decision only if they are nearly all there is.
)


@dataclass
class Selection:
    files: list[DataFile] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    other_splits: list[str] = field(default_factory=list)
    problem: str = ""  # Why a new run cannot start with this selection. A resume has its files already.


def select(found: list[DataFile], source: SourceConfig, split: str, *, named: bool) -> Selection:
    """`named` files were given one by one, or by a dataset's own description."""
    by_name = {file.name: file for file in found}
    companions = {each for name in by_name for each in _companions(name) if each in by_name}
    candidates = [by_name[name] for name in sorted(by_name.keys() - companions)]
    lone = named and len(candidates) == 1
    matched = candidates if lone else _matching(candidates, source)
    chosen = _named(matched, source) if named else _unnamed(matched, found, source, split)
    read = {*(file.name for file in chosen.files), *chosen.other_splits}
    chosen.skipped = [file.name for file in candidates if file.name not in read]
    if not chosen.files:
        chosen.problem = _no_data(candidates, matched)
    elif missing := next(filter(is_missing, chosen.files), None):
        chosen.problem = f"cannot read {missing}: it is missing, or a broken link. Restore it, or remove the link."
    try:
        chosen.files = list(_with_companions(chosen.files, by_name))
    except UserError as error:
        chosen.files, chosen.problem = [], str(error)
    return chosen


def as_kept(kept: DataFile, name: str, found: dict[str, DataFile]) -> DataFile:
    """The file found under this name, to be read as a run has been reading it."""
    index = index_of(name) if kept.index or name.lower().endswith(".bin") else None
    return replace(found[name], format=kept.format, dtype=kept.dtype, index=found.get(index or ""))


def is_missing(file: DataFile) -> bool:
    """Whether it is a broken link, or the lost .bin of a Megatron index."""
    return not file.stamp and not file.remote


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


def some(names: list[str], count: int = 3) -> str:
    more = f" and {len(names) - count:,} more" if len(names) > count else ""
    return ", ".join(names[:count]) + more


def _companions(name: str) -> list[str | None]:
    """Files that describe this one, and are no data themselves. dolma lists the documents of X.npy in X.csv.gz."""
    return [f"{name[:-4]}.csv.gz"] if name.endswith(".npy") else [needed_beside(name)]


def _with_companions(files: list[DataFile], by_name: dict[str, DataFile]) -> Iterator[DataFile]:
    dtype_in = cache(litdata.stated_dtype)
    for file in files:
        if (beside := by_name.get(needed_beside(file.name) or "")) is None:
            yield file
        elif base_name(beside.name) == litdata.INDEX_NAME:
            yield replace(file, dtype=dtype_in(beside))
        else:
            yield replace(file, index=beside)


def _matching(files: list[DataFile], source: SourceConfig) -> list[DataFile]:
    for key, patterns, wanted in (("include", source.include, True), ("exclude", source.exclude, False)):
        if patterns:
            try:
                spec = GitIgnoreSpec.from_lines(
                    pattern.removeprefix(".") if pattern.startswith("./") else pattern for pattern in patterns
                )
            except (ValueError, re.error) as error:
                raise UserError(f"data.{key} has a bad pattern ({error}). Write patterns as in .gitignore.") from error
            files = [file for file in files if spec.match_file(file.name) == wanted]
    return files


def _asked_for(source: SourceConfig) -> Callable[[DataFile], bool]:
    """Whether an include pattern gives the file's name or type, and not only its folder."""
    ends = [end for pattern in source.include or () if (end := pattern.rpartition("/")[2]).strip("*")]
    return lambda file: any(fnmatchcase(file.name.rpartition("/")[2], end) for end in ends)


def _named(files: list[DataFile], source: SourceConfig) -> Selection:
    taken = []
    for file in files:
        if (source.format and not ARCHIVE.search(file.name)) or extensions_of(file.name)[0] in FORMATS:
            taken.append(file)
        elif kind_of(base_name(file.name), file.size) is Kind.SOURCE:
            taken.append(replace(file, format="code"))
    return Selection(taken)


def _unnamed(files: list[DataFile], found: list[DataFile], source: SourceConfig, split: str) -> Selection:
    names = {file.name for file in found}
    tools = tuple(name[: name.rfind("/") + 1] for name in names if name.endswith(MARKS_OF_TOOLS))
    kinds: dict[DataFile, Kind] = {
        file: kind
        for file in files
        if (kind := kind_of(file.name, file.size)) is not Kind.IGNORED
        and not (file.name.startswith(tools) or _is_dataset_state(file.name, names))
    }
    if source.format == "code" or (not source.format and code_trees.is_code_tree(kinds)):
        return _of_code_tree(kinds, found, source, split)
    return _of_dataset(kinds, source, split)


def _of_code_tree(kinds: dict[DataFile, Kind], found: list[DataFile], source: SourceConfig, split: str) -> Selection:
    asked_for, ignored = _asked_for(source), code_trees.ignored_by_git(found)
    others = splits.in_other_split_folders([file.name for file in kinds], split)
    taken, lost = list[DataFile](), dict[DataFile, Kind]()
    for file, kind in kinds.items():
        if file.name in others:
            continue
        if file.name in ignored:
            if kind in code_trees.DATA:  # A project often keeps its corpus out of git.
                lost[file] = kind
            continue
        code = code_trees.is_code(file, kind)
        if asked_for(file) and kind in code_trees.DATA and not (code and file.name.endswith((".json", ".md", ".txt"))):
            taken.append(file)
        elif code or (asked_for(file) and kind is Kind.OTHER and code_trees.starts_as_text(file)):
            taken.append(replace(file, format="code"))
        else:
            lost[file] = kind
    advice = (
        "In a code tree, binary, non-UTF-8 and large data files are skipped. "
        "To read its data files instead, give their path."
    )
    return Selection(taken, [], sorted(others), _mostly_skipped(taken, lost, source, advice))


def _of_dataset(kinds: dict[DataFile, Kind], source: SourceConfig, split: str) -> Selection:
    asked_for, by_name = _asked_for(source), {file.name: file for file in kinds}
    taken, lost = list[DataFile](), dict[DataFile, Kind]()
    for file, kind in kinds.items():
        if kind is Kind.PROJECT or _is_compressed_copy(file, by_name):
            continue
        if is_missing(file) or _is_data(
            file, kind, source
        ):  # A broken link may be a folder of data that is not mounted.
            taken.append(file)
        elif kind in (Kind.SOURCE, Kind.OTHER) and asked_for(file) and code_trees.starts_as_text(file):
            taken.append(replace(file, format="code"))
        else:
            lost[file] = kind
    others = splits.other_splits([file.name for file in taken], split)
    advice = (
        "To read them too, unpack or convert them. For source code set data.format=code, "
        "and for other plain text data.format=text."
    )
    problem = _mostly_skipped(taken, lost, source, advice)
    taken = [file for file in taken if file.name not in others]
    if beside := [file for file in _beside_tokens(taken) if not asked_for(file) and not source.format]:
        tokens = [file for file in taken if _holds_tokens(file)]
        if _size(beside) > min(TRIVIAL_BYTES, _size(tokens)):
            problem = (
                f"{some([file.name for file in beside])} may be the text that {some([file.name for file in tokens])} "
                f"was made from. Choose with {_override('include', _patterns(tokens))} or "
                f"{_override('include', _patterns(beside))}, or list both patterns to read both."
            )
        skipped = set(beside)
        taken = [file for file in taken if file not in skipped]
    return Selection(taken, [], sorted(others), problem)


def _is_data(file: DataFile, kind: Kind, source: SourceConfig) -> bool:
    if not source.format or kind in (Kind.ROWS, Kind.PROSE):
        return kind in code_trees.DATA
    if kind is Kind.MEDIA or ARCHIVE.search(file.name):
        return False
    return b"\0" not in code_trees.start_of(file) if source.format == "text" else kind is not Kind.SOURCE


def _is_compressed_copy(file: DataFile, by_name: dict[str, DataFile]) -> bool:
    """As `gunzip --keep` leaves one. Local files must begin alike too."""
    if not file.compression or not (plain := by_name.get(file.name.rpartition(".")[0])):
        return False
    if file.remote:
        return True
    with suppress(UserError), file.open() as (unpacked, _), plain.open() as (content, _):
        return unpacked.read(COMPARED_BYTES) == content.read(COMPARED_BYTES)
    return False


def _beside_tokens(files: list[DataFile]) -> list[DataFile]:
    folders = {file.name.rpartition("/")[0] for file in files if _holds_tokens(file)}
    return [file for file in files if file.name.rpartition("/")[0] in folders and not _holds_tokens(file)]


def _holds_tokens(file: DataFile) -> bool:
    return file.name.lower().endswith(TOKEN_ENDINGS)


def _is_dataset_state(name: str, names: set[str]) -> bool:
    """Whether it is the state.json that `save_to_disk` writes."""
    return f"/{name}".endswith("/state.json") and name.removesuffix("state.json") + "dataset_info.json" in names


def _mostly_skipped(taken: list[DataFile], lost: dict[DataFile, Kind], source: SourceConfig, advice: str) -> str:
    weights = Counter[str]()
    for file, kind in lost.items():
        weights[_pattern(file)] += round(file.size * (MEDIA_WEIGHT if kind is Kind.MEDIA else 1))
    if weights.total() <= max(_size(taken), TRIVIAL_BYTES):
        return ""
    # The largest few, as many as it takes for the rest to pass.
    patterns, left, read = [], weights.total(), taken
    for pattern, weight in weights.most_common():
        patterns.append(pattern)
        left, read = left - weight, [file for file in read if _pattern(file) != pattern]
        if left <= max(_size(read), TRIVIAL_BYTES):
            break
    largest = [file.name for file in sorted(lost, key=lambda file: -file.size)]
    excluded = f"To go without them, set {_override('exclude', [*(source.exclude or ()), *patterns])}. " * bool(read)
    return (
        f"most of this folder would be skipped: {decimal(_size(list(lost)))} in {some(largest)}, against "
        f"{decimal(_size(taken))} in {some([file.name for file in taken])}. {excluded}{advice}"
    )


def _no_data(candidates: list[DataFile], matched: list[DataFile]) -> str:
    names = [file.name for file in matched]
    if candidates and not matched:
        every = some([file.name for file in candidates])
        return f"data.include and data.exclude leave none of its files ({every}). Change the patterns."
    if archives := [name for name in names if ARCHIVE.search(name)]:
        return f"{archives[0]} is an archive. Unpack it, and give the folder."
    endings = ", ".join(f".{extensions[0]}" for extensions in EXTENSIONS.values())
    seen = f" It has only {some(names)}." if names else ""
    return (
        f"there is no data file.{seen} Data files are source code, or end in {endings}, perhaps compressed; "
        "for other names set data.format, such as data.format=text."
    )


def _size(files: list[DataFile]) -> int:
    return sum(max(0, file.size) for file in files)


def _pattern(file: DataFile) -> str:
    """A pattern for the files of its type."""
    stem, *ends = file.name.rpartition("/")[2].split(".")
    pattern = ".".join(["*", *ends[-2 if file.compression else -1 :]]) if ends else stem
    return re.sub(r"[^\w.*-]", "?", pattern)


def _patterns(files: list[DataFile]) -> list[str]:
    return sorted(set(map(_pattern, files)))


def _override(key: str, patterns: list[str]) -> str:
    return f"data.{key}={shlex.quote('[' + ','.join(patterns) + ']')}"
