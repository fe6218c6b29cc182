"""The prefixes that tell apart the files of a list of paths, such as web/ and code/ for web/0.txt and code/0.txt."""

from collections import Counter, defaultdict
from difflib import SequenceMatcher
from itertools import takewhile

from llmtrain.data.files.file import DataFile
from llmtrain.storage import remote_files as remote


def prefixes_of(paths: list[str], folders: list[str]) -> list[str]:
    """Each path's folder, from where the folders differ. URLs that differ only in their queries are numbered."""
    parts = [folder.strip("/").split("/") for folder in folders]
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*parts, strict=False))))
    alike = defaultdict[str, dict[str, int]](dict)
    for path in paths:
        numbers = alike[remote.shown(path)]
        numbers.setdefault(path, len(numbers) + 1)
    prefixes = []
    for path, names in zip(paths, parts, strict=True):
        numbers = alike[remote.shown(path)]
        number = f"{numbers[path]}/" if len(numbers) > 1 else ""
        prefixes.append("".join(f"{name}/" for name in names[shared:]) + number)
    return prefixes


def kept_prefixes(prefixes: list[str], found: list[list[DataFile]], kept: list[DataFile]) -> list[str]:
    """A path that has moved keeps its old prefix, since a run knows its files by name. `found` is by path."""
    names = [{prefix + file.name for file in files} for prefix, files in zip(prefixes, found, strict=True)]
    kept_names, claimed, result = {file.name for file in kept}, set[str]().union(*names), list(prefixes)
    for index, files in enumerate(found):
        if files and kept_names.isdisjoint(names[index]):
            result[index] = _likeliest(prefixes[index], files, [file for file in kept if file.name not in claimed])
            claimed |= {result[index] + file.name for file in files}
    return result


def _likeliest(prefix: str, files: list[DataFile], unclaimed: list[DataFile]) -> str:
    """The prefix that matches most files by name and size. Shards can be alike in both, so then the most similar."""
    sizes, matches = {file.name: file.size for file in files}, Counter[str]()
    for old in unclaimed:
        for start in (0, *(at + 1 for at, character in enumerate(old.name) if character == "/")):
            if (size := sizes.get(old.name[start:])) is not None:
                matches[old.name[:start]] += 1 + (size == old.size)
    return max(matches, key=lambda old: (matches[old], SequenceMatcher(None, old, prefix).ratio()), default=prefix)
