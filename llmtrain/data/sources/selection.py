"""Select the data files under a path. If most of the bytes would be skipped, suggest settings that resolve it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace
from rich.filesize import decimal

from llmtrain.config.data import SourceConfig
from llmtrain.data.files.extensions import EXTENSIONS, FORMATS, extensions_of
from llmtrain.data.files.file import DataFile
from llmtrain.data.formats import is_plugin
from llmtrain.data.formats.plugin import PluginReader
from llmtrain.data.sources import file_kinds, patterns, repositories, splits
from llmtrain.data.sources.file_kinds import ARCHIVE, DATA_KINDS, Kind, base_name, kind_of, starts_as_text
from llmtrain.errors import UserError

TRIVIAL_BYTES = 16 << 10  # Skipping less than this is never an error.
MEDIA_WEIGHT = 0.1  # Images and executables hold no text, so skipping them counts for less.
SUGGESTED_PATTERNS = 4
TOKEN_SUFFIXES = tuple(f".{extension}" for extension in EXTENSIONS["tokens"])
REPOSITORY_TEXT_SUFFIXES = (".json", ".md", ".rst", ".txt")

Kinds = dict[DataFile, Kind]


@dataclass
class Selection:
    files: list[DataFile] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # Largest first, with hidden and generated files last.
    other_splits: list[str] = field(default_factory=list)
    problem: str = ""  # Why a new run cannot start. A resume ignores it, because the run's files are already chosen.


def select(all_files: list[DataFile], source: SourceConfig, split: str, *, explicit: bool) -> Selection:
    """Select the data files among `all_files`.

    `explicit` means that the user or a dataset's metadata named each file, instead of giving a folder or a pattern.
    """
    by_name = {file.name: file for file in all_files}
    candidates = [by_name[name] for name in sorted(by_name.keys() - set(map(file_kinds.sidecar_name, by_name)))]
    matched = candidates if explicit and len(candidates) == 1 else patterns.apply_patterns(candidates, source)
    selection = _select_explicit(matched, source) if explicit else _select_in_folder(matched, all_files, source, split)
    accounted_for = {*_names(selection.files), *selection.other_splits}
    skipped = [file for file in candidates if file.name not in accounted_for]
    skipped.sort(key=lambda file: (kind_of(file.name, file.size) is Kind.IGNORED, -file.size))
    selection.skipped = _names(skipped)
    if not selection.files:
        selection.problem = _no_data_problem(candidates, matched, source)
    elif missing := next(filter(is_missing, selection.files), None):
        selection.problem = f"cannot read {missing}: it is missing, or a broken link. Restore it, or remove the link."
    try:
        selection.files = [_mark_tokens(file, source) for file in file_kinds.with_indexes(selection.files, by_name)]
    except UserError as error:
        selection.files, selection.problem = [], str(error)
    return selection


def is_missing(file: DataFile) -> bool:
    """Whether the file is a broken link, or the missing .bin of a Megatron index."""
    return not file.stamp and not file.remote


def first_few(names: list[str], count: int = 3) -> str:
    """Abbreviate a list of names, as in "a, b, c and 7 more"."""
    more = f" and {len(names) - count:,} more" if len(names) > count else ""
    return ", ".join(names[:count]) + more


def _mark_tokens(file: DataFile, source: SourceConfig) -> DataFile:
    """Set `format="tokens"` on a token file. Without it, the reader keeps the behaviour of run format 1."""
    is_tokens = source.format == "tokens" or (not source.format and not file.format and _has_token_suffix(file))
    return replace(file, format="tokens") if is_tokens else file


def _select_explicit(files: list[DataFile], source: SourceConfig) -> Selection:
    if is_plugin(source.format):
        return Selection(files)
    used = []
    for file in files:
        if (source.format and not ARCHIVE.search(file.name)) or extensions_of(file.name)[0] in FORMATS:
            used.append(file)
        elif kind_of(base_name(file.name), file.size) is Kind.CODE:
            used.append(replace(file, format="code"))
    return Selection(used)


def _select_in_folder(files: list[DataFile], all_files: list[DataFile], source: SourceConfig, split: str) -> Selection:
    outputs = file_kinds.tool_outputs(set(_names(all_files)))
    kinds: Kinds = {
        file: kind
        for file in files
        if file.name not in outputs and (kind := kind_of(file.name, file.size)) is not Kind.IGNORED
    }
    if source.format == "code" or (not source.format and repositories.is_repository(kinds)):
        return _select_in_repository(kinds, repositories.ignored_by_git(all_files), source, split)
    return _select_in_dataset(kinds, source, split)


def _select_in_repository(kinds: Kinds, git_ignored: set[str], source: SourceConfig, split: str) -> Selection:
    is_included = patterns.explicitly_included(source)
    other_splits = splits.other_split_folders(_names(kinds), split)
    code_files, data_files, skipped = Kinds(), list[DataFile](), Kinds()
    for file, kind in kinds.items():
        # Files that git ignores are dropped silently, unless they are data: projects often keep their corpus out of
        # git, so the check below for mostly skipped folders must count such files.
        if file.name in other_splits or (file.name in git_ignored and kind not in DATA_KINDS):
            continue
        if kind is not Kind.CODE and file_kinds.holds_credentials(file):  # The text reader checks source code.
            continue
        include_as_code = file.name not in git_ignored and repositories.should_include(file, kind)
        if (
            is_included(file)
            and kind in DATA_KINDS
            and not (include_as_code and file.name.endswith(REPOSITORY_TEXT_SUFFIXES))
        ):
            data_files.append(file)
        elif include_as_code or (is_included(file) and kind is Kind.OTHER and starts_as_text(file)):
            code_files[file] = kind
        else:
            skipped[file] = kind
    if not source.format:
        oversized = repositories.oversized_kinds(code_files)
        skipped |= {file: kind for file, kind in code_files.items() if kind in oversized and not is_included(file)}
    other_splits |= splits.other_splits(_names(data_files), split)
    used = [replace(file, format="code") for file in code_files if file not in skipped]
    used = sorted([*used, *(file for file in data_files if file.name not in other_splits)], key=lambda file: file.name)
    if problem := _mostly_skipped_problem(used, skipped, source):
        problem += " It is read as a source repository, so binary, non-UTF-8 and data files are skipped."
        if skipped_data := [file for file, kind in skipped.items() if kind in DATA_KINDS]:
            problem += f" To read its data files instead, set {_include(skipped_data)}."
    return Selection(used, [], sorted(other_splits), problem)


def _select_in_dataset(kinds: Kinds, source: SourceConfig, split: str) -> Selection:
    is_included, by_name = patterns.explicitly_included(source), {file.name: file for file in kinds}
    kinds = {file: kind for file, kind in kinds.items() if kind is not Kind.PROJECT}
    if is_plugin(source.format):
        data_files = {*_files_for_plugin(kinds, source), *filter(is_included, kinds)}
    else:
        data_files = {file for file, kind in kinds.items() if _is_data(file, kind, source)}
    used, skipped = list[DataFile](), Kinds()
    for file, kind in kinds.items():
        if file_kinds.is_compressed_copy(file, by_name):
            continue
        if is_missing(file) or file in data_files:  # A broken link may be a data folder that is not mounted.
            used.append(file)
        elif kind in (Kind.CODE, Kind.OTHER) and is_included(file) and starts_as_text(file):
            used.append(replace(file, format="code"))
        else:
            skipped[file] = kind
    other_splits = splits.other_splits(_names(used), split)
    maybe_training = [file for file in used if file.name in other_splits]
    used = [file for file in used if file.name not in other_splits]
    # If no file is named as the training split, corpus_test.jsonl may be the training data itself.
    if split != "train" or splits.has_training_split(_names(used)):
        maybe_training = []
    all_skipped = skipped | {file: kinds.get(file, Kind.OTHER) for file in maybe_training}
    if problem := _mostly_skipped_problem(used, all_skipped, source):
        problem += _how_to_include(used, skipped, maybe_training, source)
    if text_files := [file for file in _next_to_token_files(used) if not is_included(file) and not source.format]:
        token_files = list(filter(_has_token_suffix, used))
        if _size(text_files) > min(TRIVIAL_BYTES, _size(token_files)):
            problem = (
                f"{first_few(_names(text_files))} may be the text that {first_few(_names(token_files))} was made from. "
                f"Choose with {_include(token_files)} or {_include(text_files)}, or list both patterns to read both."
            )
        dropped = set(text_files)
        used = [file for file in used if file not in dropped]
    return Selection(used, [], sorted(other_splits), problem)


def _is_data(file: DataFile, kind: Kind, source: SourceConfig) -> bool:
    if not source.format or kind in (Kind.ROWS, Kind.PROSE):
        return kind in DATA_KINDS
    if kind is Kind.MEDIA or ARCHIVE.search(file.name):
        return False
    return b"\0" not in file_kinds.first_bytes(file) if source.format == "text" else kind is not Kind.CODE


def _files_for_plugin(kinds: Kinds, source: SourceConfig) -> list[DataFile]:
    """The files with an extension that the plug-in declares. If it declares none, its name is used as the extension."""
    assert source.format
    declared = PluginReader(source.format).extensions
    suffixes = tuple(f".{extension}" for extension in declared or [source.format.lower()])

    def has_suffix(file: DataFile) -> bool:
        name = file.name.lower()
        return name.endswith(suffixes) or (bool(file.compression) and name.rpartition(".")[0].endswith(suffixes))

    if (files := list(filter(has_suffix, kinds))) or declared:
        return files
    # No file has that extension. The plug-in may read a new format or replace a built-in reader, so choose whichever
    # set of files is larger.
    unknown = [file for file, kind in kinds.items() if kind is Kind.OTHER and not ARCHIVE.search(file.name)]
    return max(unknown, [file for file, kind in kinds.items() if kind in DATA_KINDS], key=_size)


def _next_to_token_files(files: list[DataFile]) -> list[DataFile]:
    folders = {file.name.rpartition("/")[0] for file in files if _has_token_suffix(file)}
    return [file for file in files if file.name.rpartition("/")[0] in folders and not _has_token_suffix(file)]


def _has_token_suffix(file: DataFile) -> bool:
    return file.name.lower().endswith(TOKEN_SUFFIXES)


def _mostly_skipped_problem(used: list[DataFile], skipped: Kinds, source: SourceConfig) -> str:
    """An error message if the skipped files are larger than the used files, or else "".

    The message suggests a `data.exclude` value that resolves the error.
    """
    weights = {file: file.size * (MEDIA_WEIGHT if kind is Kind.MEDIA else 1) for file, kind in skipped.items()}
    skipped_bytes = sum(weights.values())
    if skipped_bytes <= max(_size(used), TRIVIAL_BYTES):
        return ""
    groups = patterns.group_by_pattern(list(skipped), keep=used)
    heaviest = sorted(
        ((sum(map(weights.__getitem__, files)), pattern) for pattern, files in groups.items()), reverse=True
    )
    exclude, kept = list[str](), used
    # Add patterns until the check would pass. Then add a few more, unless they would exclude a used file.
    for weight, pattern in heaviest:
        still_kept = [file for file in kept if not patterns.matches(file, pattern)]
        would_pass = skipped_bytes <= max(_size(kept), TRIVIAL_BYTES)
        if would_pass and (len(exclude) >= SUGGESTED_PATTERNS or still_kept != kept):
            break
        exclude.append(pattern)
        skipped_bytes, kept = skipped_bytes - weight, still_kept
    largest = _names(sorted(skipped, key=lambda file: -file.size))
    override = patterns.as_override("exclude", [*(source.exclude or ()), *exclude])
    advice = f" To train without the skipped files, set {override}." if kept else ""
    return (
        f"most of this folder would be skipped: {decimal(_size(skipped))} in {first_few(largest)}. "
        f"Only {decimal(_size(used))} in {first_few(_names(used))} would be used.{advice}"
    )


def _how_to_include(used: list[DataFile], skipped: Kinds, other_splits: list[DataFile], source: SourceConfig) -> str:
    advice = ""
    if other_splits:
        names = first_few(_names(other_splits))
        advice += (
            f" The names of {names} suggest test or validation data. To train on them, list each file in data.train."
        )
    if skipped and is_plugin(source.format):
        override = _include([*used, *skipped])
        return f"{advice} To give the skipped files to the reader {source.format!r} too, set {override}."
    unknown_files = [file for file, kind in skipped.items() if kind in (Kind.CODE, Kind.OTHER)]
    if text_files := [file for file in unknown_files if not (file.compression or file.remote) and starts_as_text(file)]:
        advice += f" To read {first_few(_names(text_files))} as plain text too, set {_include([*used, *text_files])}."
    if skipped:
        advice += " Unpack archives, convert other formats, and give data files their usual extensions."
    return advice


def _no_data_problem(candidates: list[DataFile], matched: list[DataFile], source: SourceConfig) -> str:
    if candidates and not matched:
        names = first_few(_names(candidates))
        return f"data.include and data.exclude leave none of its files ({names}). Change the patterns."
    readable = [file for file in matched if kind_of(file.name, file.size) not in (Kind.IGNORED, Kind.PROJECT)]
    if readable and is_plugin(source.format):
        return (
            f"there is no file for the reader {source.format!r} among {first_few(_names(readable))}. "
            f"To read those, set {_include(readable)}."
        )
    if archives := [file.name for file in matched if ARCHIVE.search(file.name)]:
        return f"{archives[0]} is an archive. Unpack it, and use the unpacked folder."
    suffixes = ", ".join(f".{extensions[0]}" for extensions in EXTENSIONS.values())
    contents = f" It has only {first_few(_names(matched))}." if matched else ""
    return (
        f"there is no data file.{contents} Data files are source code or end in {suffixes}, and may be compressed. "
        "For other names, set data.format, such as data.format=text."
    )


def _include(files: list[DataFile]) -> str:
    return patterns.as_override("include", patterns.patterns_for(files))


def _names(files: Iterable[DataFile]) -> list[str]:
    return [file.name for file in files]


def _size(files: Iterable[DataFile]) -> int:
    return sum(max(0, file.size) for file in files)
