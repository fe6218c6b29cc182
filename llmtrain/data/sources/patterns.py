"""Apply `data.include` and `data.exclude`, and build the patterns that an error suggests for them."""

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


def apply_patterns(files: list[DataFile], source: SourceConfig) -> list[DataFile]:
    for key, patterns, must_match in (("include", source.include, True), ("exclude", source.exclude, False)):
        if patterns:
            try:
                spec = GitIgnoreSpec.from_lines(
                    pattern.removeprefix(".") if pattern.startswith("./") else pattern for pattern in patterns
                )
            except (ValueError, re.error) as error:
                raise UserError(f"data.{key} has a bad pattern ({error}). Write patterns as in .gitignore.") from error
            files = [file for file in files if spec.match_file(file.name) == must_match]
    return files


def explicitly_included(source: SourceConfig) -> Callable[[DataFile], bool]:
    """Return a predicate: does an include pattern match the file by name or extension, not only by folder?"""
    names = [name for pattern in source.include or () if (name := pattern.rpartition("/")[2]).strip("*")]
    return lambda file: any(fnmatchcase(file.name.rpartition("/")[2], name) for name in names)


def matches(file: DataFile, pattern: str) -> bool:
    """Whether the file matches the pattern. Only the patterns that this module builds are supported."""
    return fnmatchcase(f"/{file.name}" if pattern.startswith("/") else file.name.rpartition("/")[2], pattern)


def patterns_for(files: list[DataFile]) -> list[str]:
    return sorted(set(map(_extension_pattern, files)))


def group_by_pattern(files: list[DataFile], keep: list[DataFile]) -> dict[str, list[DataFile]]:
    """Group the files by a pattern that matches them, normally one pattern per extension.

    If that pattern would also match a file in `keep` and the group is small, each file gets an exact pattern instead.
    """
    by_extension = defaultdict[str, list[DataFile]](list)
    for file in files:
        by_extension[_extension_pattern(file)].append(file)
    groups: dict[str, list[DataFile]] = {}
    for pattern, members in by_extension.items():
        if len(members) <= MAX_NAMED_FILES and "*" in pattern and any(matches(file, pattern) for file in keep):
            groups |= {_escaped(f"/{file.name}"): [file] for file in members}
        else:
            groups[pattern] = members
    return groups


def as_override(key: str, patterns: list[str]) -> str:
    return f"data.{key}={shlex.quote('[' + ','.join(patterns) + ']')}"


def _extension_pattern(file: DataFile) -> str:
    stem, *suffixes = file.name.rpartition("/")[2].split(".")
    if not suffixes:
        return _escaped(re.sub(r"\d+", "*", stem))
    return _escaped(".".join(["*", *suffixes[-2 if file.compression else -1 :]]))


def _escaped(pattern: str) -> str:
    """Replace each character that is special in a pattern or an override with a wildcard."""
    return re.sub(r"[^\w./*-]", "?", pattern)
