"""Choose which of the files under a path are the data, and how each is read."""

from dataclasses import dataclass, field

from msgspec.structs import replace
from rich.filesize import decimal

from llmtrain.config.data import SourceConfig
from llmtrain.data.files.extensions import EXTENSIONS, FORMATS, extensions_of
from llmtrain.data.files.file import DataFile
from llmtrain.data.files.file_kinds import ARCHIVE, MARKS_OF_TOOLS, Kind, base_name, kind_of
from llmtrain.data.formats import is_plugin
from llmtrain.data.sources import code_trees, splits
from llmtrain.data.sources.patterns import (
    as_override,
    asked_for_by_name,
    grouped_by_pattern,
    matches,
    matching,
    patterns_for,
)
from llmtrain.data.sources.reader_files import files_for_reader
from llmtrain.data.sources.run_files import written_by_runs
from llmtrain.data.sources.side_files import is_compressed_copy, is_dataset_state, side_files_of, with_side_files
from llmtrain.errors import UserError

TRIVIAL_BYTES = 16 << 10  # Skipping less than this needs no decision.
FEW_PATTERNS = 4
TOKEN_ENDINGS = tuple(f".{extension}" for extension in EXTENSIONS["tokens"])
TEXT_IN_CODE_TREES = (".json", ".md", ".rst", ".txt")
# Images and programs hide no text, so they call for a decision only if they are nearly all there is.
MEDIA_WEIGHT = 0.1


@dataclass
class Selection:
    files: list[DataFile] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # Those that matter most come first.
    other_splits: list[str] = field(default_factory=list)
    problem: str = ""  # Why a new run cannot start with this selection. A resume has its files already.


def select(found: list[DataFile], source: SourceConfig, split: str, *, named: bool) -> Selection:
    """`named` files were given one by one, or by a dataset's own description."""
    by_name = {file.name: file for file in found}
    sides = {each for name in by_name for each in side_files_of(name) if each in by_name}
    candidates = [by_name[name] for name in sorted(by_name.keys() - sides)]
    lone = named and len(candidates) == 1
    matched = candidates if lone else matching(candidates, source)
    chosen = _named(matched, source) if named else _unnamed(matched, found, source, split)
    read = {*(file.name for file in chosen.files), *chosen.other_splits}
    skipped = [file for file in candidates if file.name not in read]
    skipped.sort(key=lambda file: (kind_of(file.name, file.size) is Kind.IGNORED, -file.size))
    chosen.skipped = [file.name for file in skipped]
    if not chosen.files:
        chosen.problem = _no_data(candidates, matched, source)
    elif missing := next(filter(is_missing, chosen.files), None):
        chosen.problem = f"cannot read {missing}: it is missing, or a broken link. Restore it, or remove the link."
    try:
        chosen.files = [_as_tokens(file, source) for file in with_side_files(chosen.files, by_name)]
    except UserError as error:
        chosen.files, chosen.problem = [], str(error)
    return chosen


def is_missing(file: DataFile) -> bool:
    """Whether it is a broken link, or the lost .bin of a Megatron index."""
    return not file.stamp and not file.remote


def some(names: list[str], count: int = 3) -> str:
    more = f" and {len(names) - count:,} more" if len(names) > count else ""
    return ", ".join(names[:count]) + more


def _as_tokens(file: DataFile, source: SourceConfig) -> DataFile:
    """Mark token files, so that their reader can tell them from those that 0.3.1 listed."""
    tokens = source.format == "tokens" or (not source.format and not file.format and _holds_tokens(file))
    return replace(file, format="tokens") if tokens else file


def _named(files: list[DataFile], source: SourceConfig) -> Selection:
    if is_plugin(source.format):
        return Selection(files)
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
    outputs = written_by_runs(names)
    kinds: dict[DataFile, Kind] = {
        file: kind
        for file in files
        if (kind := kind_of(file.name, file.size)) is not Kind.IGNORED
        and not (file.name.startswith(tools) or file.name in outputs or is_dataset_state(file.name, names))
    }
    if source.format == "code" or (not source.format and code_trees.is_code_tree(kinds)):
        return _of_code_tree(kinds, found, source, split)
    return _of_dataset(kinds, source, split)


def _of_code_tree(kinds: dict[DataFile, Kind], found: list[DataFile], source: SourceConfig, split: str) -> Selection:
    asked_for, ignored = asked_for_by_name(source), code_trees.ignored_by_git(found)
    others = splits.in_other_split_folders([file.name for file in kinds], split)
    code, data, lost = dict[DataFile, Kind](), list[DataFile](), dict[DataFile, Kind]()
    for file, kind in kinds.items():
        # Ignored data still counts as skipped, since a project often keeps its corpus out of git.
        if file.name in others or (file.name in ignored and kind not in code_trees.DATA):
            continue
        if code_trees.holds_credentials(file, kind):
            continue
        is_code = file.name not in ignored and code_trees.is_code(file, kind)
        if asked_for(file) and kind in code_trees.DATA and not (is_code and file.name.endswith(TEXT_IN_CODE_TREES)):
            data.append(file)
        elif is_code or (asked_for(file) and kind is Kind.OTHER and code_trees.starts_as_text(file)):
            code[file] = kind
        else:
            lost[file] = kind
    if not source.format:
        swamping = code_trees.swamping_kinds(code)
        lost |= {file: kind for file, kind in code.items() if kind in swamping and not asked_for(file)}
    others |= splits.other_splits([file.name for file in data], split)
    taken = [replace(file, format="code") for file in code if file not in lost]
    taken = sorted([*taken, *(file for file in data if file.name not in others)], key=lambda file: file.name)
    advice = " This is a code tree, in which binary, non-UTF-8 and data files are skipped."
    if datasets := [file for file, kind in lost.items() if kind in code_trees.DATA]:
        advice += f" To read its data files instead, set {as_override('include', patterns_for(datasets))}."
    problem = _mostly_skipped(taken, lost, source)
    return Selection(taken, [], sorted(others), problem and problem + advice)


def _of_dataset(kinds: dict[DataFile, Kind], source: SourceConfig, split: str) -> Selection:
    asked_for, by_name = asked_for_by_name(source), {file.name: file for file in kinds}
    if is_plugin(source.format):
        data = files_for_reader(kinds, source)
    else:
        data = {
            file
            for file, kind in kinds.items()
            if kind is not Kind.PROJECT and not is_missing(file) and _is_data(file, kind, source)
        }
    taken, lost = list[DataFile](), dict[DataFile, Kind]()
    for file, kind in kinds.items():
        if kind is Kind.PROJECT or is_compressed_copy(file, by_name):
            continue
        # A broken link may be a folder of data that is not mounted.
        if is_missing(file) or file in data:
            taken.append(file)
        elif kind in (Kind.SOURCE, Kind.OTHER) and asked_for(file) and code_trees.starts_as_text(file):
            taken.append(replace(file, format="code"))
        else:
            lost[file] = kind
    others = splits.other_splits([file.name for file in taken], split)
    doubtful = [file for file in taken if file.name in others]
    taken = [file for file in taken if file.name not in others]
    # With no training split, a name such as corpus_test.jsonl may be that of the corpus itself.
    if split != "train" or splits.has_training_split([file.name for file in taken]):
        doubtful = []
    if problem := _mostly_skipped(taken, lost | {file: kinds.get(file, Kind.OTHER) for file in doubtful}, source):
        problem += _how_to_read(taken, lost, doubtful, source)
    if beside := [file for file in _beside_tokens(taken) if not asked_for(file) and not source.format]:
        tokens = [file for file in taken if _holds_tokens(file)]
        if _size(beside) > min(TRIVIAL_BYTES, _size(tokens)):
            problem = (
                f"{some([file.name for file in beside])} may be the text that {some([file.name for file in tokens])} "
                f"was made from. Choose with {as_override('include', patterns_for(tokens))} or "
                f"{as_override('include', patterns_for(beside))}, or list both patterns to read both."
            )
        skipped = set(beside)
        taken = [file for file in taken if file not in skipped]
    return Selection(taken, [], sorted(others), problem)


def _how_to_read(
    taken: list[DataFile], lost: dict[DataFile, Kind], other_splits: list[DataFile], source: SourceConfig
) -> str:
    advice = ""
    if other_splits:
        names = some([file.name for file in other_splits])
        advice += f" The names of {names} say test or validation: to train on them, list each file in data.train."
    if lost and is_plugin(source.format):
        every = as_override("include", patterns_for([*taken, *lost]))
        return f"{advice} To give the skipped files to the reader {source.format!r} too, set {every}."
    unknown = [file for file, kind in lost.items() if kind in (Kind.SOURCE, Kind.OTHER)]
    plain = [file for file in unknown if not (file.compression or file.remote) and code_trees.starts_as_text(file)]
    if plain:
        advice += (
            f" To read {some([file.name for file in plain])} as plain text too, set "
            f"{as_override('include', patterns_for([*taken, *plain]))}."
        )
    if lost:
        advice += " Unpack archives, convert other formats, and give data files their usual extensions."
    return advice


def _is_data(file: DataFile, kind: Kind, source: SourceConfig) -> bool:
    if not source.format or kind in (Kind.ROWS, Kind.PROSE):
        return kind in code_trees.DATA
    if kind is Kind.MEDIA or ARCHIVE.search(file.name):
        return False
    return b"\0" not in code_trees.start_of(file) if source.format == "text" else kind is not Kind.SOURCE


def _beside_tokens(files: list[DataFile]) -> list[DataFile]:
    folders = {file.name.rpartition("/")[0] for file in files if _holds_tokens(file)}
    return [file for file in files if file.name.rpartition("/")[0] in folders and not _holds_tokens(file)]


def _holds_tokens(file: DataFile) -> bool:
    return file.name.lower().endswith(TOKEN_ENDINGS)


def _mostly_skipped(taken: list[DataFile], lost: dict[DataFile, Kind], source: SourceConfig) -> str:
    weights = {file: file.size * (MEDIA_WEIGHT if kind is Kind.MEDIA else 1) for file, kind in lost.items()}
    left = sum(weights.values())
    if left <= max(_size(taken), TRIVIAL_BYTES):
        return ""
    groups = grouped_by_pattern(list(lost), sparing=taken)
    heaviest = sorted(((sum(map(weights.__getitem__, files)), each) for each, files in groups.items()), reverse=True)
    patterns, read = list[str](), taken
    for weight, pattern in heaviest:  # A few, or as many as it takes for the rest to pass.
        still_read = [file for file in read if not matches(file, pattern)]
        if left <= max(_size(read), TRIVIAL_BYTES) and (len(patterns) >= FEW_PATTERNS or still_read != read):
            break
        patterns.append(pattern)
        left, read = left - weight, still_read
    largest = [file.name for file in sorted(lost, key=lambda file: -file.size)]
    excluded = f" To go without them, set {as_override('exclude', [*(source.exclude or ()), *patterns])}." * bool(read)
    return (
        f"most of this folder would be skipped: {decimal(_size(list(lost)))} in {some(largest)}, against "
        f"{decimal(_size(taken))} in {some([file.name for file in taken])}.{excluded}"
    )


def _no_data(candidates: list[DataFile], matched: list[DataFile], source: SourceConfig) -> str:
    names = [file.name for file in matched]
    if candidates and not matched:
        every = some([file.name for file in candidates])
        return f"data.include and data.exclude leave none of its files ({every}). Change the patterns."
    readable = [file for file in matched if kind_of(file.name, file.size) not in (Kind.IGNORED, Kind.PROJECT)]
    if readable and is_plugin(source.format):
        return (
            f"there is no file for the reader {source.format!r} among {some([file.name for file in readable])}. "
            f"To read those, set {as_override('include', patterns_for(readable))}."
        )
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
