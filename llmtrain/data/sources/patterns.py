"""`data.include` and `data.exclude`: applying them, and suggesting them in an error."""

import re
import shlex
from collections import defaultdict
from collections.abc import Callable
from fnmatch import fnmatchcase

from pathspec import GitIgnoreSpec

from llmtrain.config.data import SourceConfig
from llmtrain.data.files.file import DataFile
from llmtrain.errors import UserError

MAX_NAMED_FILES = 10


def matching(files: list[DataFile], source: SourceConfig) -> list[DataFile]:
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


def asked_for_by_name(source: SourceConfig) -> Callable[[DataFile], bool]:
    """Whether an include pattern gives the file's name or type, and not only its folder."""
    ends = [end for pattern in source.include or () if (end := pattern.rpartition("/")[2]).strip("*")]
    return lambda file: any(fnmatchcase(file.name.rpartition("/")[2], end) for end in ends)


def matches(file: DataFile, pattern: str) -> bool:
    """For the simple patterns that this module makes."""
    return fnmatchcase(f"/{file.name}" if pattern.startswith("/") else file.name.rpartition("/")[2], pattern)


def patterns_for(files: list[DataFile]) -> list[str]:
    return sorted(set(map(_type_pattern, files)))


def grouped_by_pattern(files: list[DataFile], sparing: list[DataFile]) -> dict[str, list[DataFile]]:
    """By type. A few files that share their type with one of `sparing` get a pattern each."""
    by_type = defaultdict[str, list[DataFile]](list)
    for file in files:
        by_type[_type_pattern(file)].append(file)
    groups: dict[str, list[DataFile]] = {}
    for pattern, members in by_type.items():
        if len(members) <= MAX_NAMED_FILES and "*" in pattern and any(matches(file, pattern) for file in sparing):
            groups |= {_plain(f"/{file.name}"): [file] for file in members}
        else:
            groups[pattern] = members
    return groups


def as_override(key: str, patterns: list[str]) -> str:
    return f"data.{key}={shlex.quote('[' + ','.join(patterns) + ']')}"


def _type_pattern(file: DataFile) -> str:
    stem, *ends = file.name.rpartition("/")[2].split(".")
    return _plain(".".join(["*", *ends[-2 if file.compression else -1 :]]) if ends else re.sub(r"\d+", "*", stem))


def _plain(pattern: str) -> str:
    """With a wildcard for each character that a pattern or an override would misread."""
    return re.sub(r"[^\w./*-]", "?", pattern)
