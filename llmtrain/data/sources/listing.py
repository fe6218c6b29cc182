"""List a source's files: combine the data files of all its paths, give them unique names, and fingerprint them."""

import logging
from collections import Counter, defaultdict
from difflib import SequenceMatcher
from itertools import takewhile
from pathlib import Path

from msgspec.structs import replace

from llmtrain.config.data import SourceConfig
from llmtrain.data.files.decompressor_memory import with_decompressor_bytes
from llmtrain.data.files.downloads import Downloads
from llmtrain.data.files.file import DataFile
from llmtrain.data.sources import hub
from llmtrain.data.sources.file_kinds import offsets_name
from llmtrain.data.sources.paths import find_files, folder_of, is_remote
from llmtrain.data.sources.selection import Selection, is_missing, select
from llmtrain.errors import UserError
from llmtrain.runtime.background import in_parallel
from llmtrain.storage import remote_files as remote

log = logging.getLogger(__name__)

# These bytes are divided among a source's files. A file's fingerprint hashes three ranges (its start, middle and end),
# and each range is as large as that file's share.
FINGERPRINTED_BYTES = 16 << 20
MIN_FINGERPRINT_BYTES = 4096
MAX_FINGERPRINTED_URLS = 256
LISTING_ATTEMPTS = 4  # Fewer than during training: at start-up, a mistyped host is more likely than an outage.


def list_files(
    source: SourceConfig, default_split: str, downloads: Downloads, saved: list[DataFile] | None = None
) -> Selection:
    """The source's files, sorted by name. Local files have no fingerprints yet.

    On resume, `saved` has the run's files. All of them that still exist are listed, even if a new run would skip them.
    A missing path or a `Selection.problem` is then not an error.
    """
    split = source.split or default_split
    remote_paths = [path for path in source.paths if is_remote(path)]
    if (
        len(source.paths) > 1
        and remote_paths
        and (remote_paths != source.paths or any(map(hub.dataset_name, remote_paths)))
    ):
        raise UserError(
            "a list of paths cannot mix local paths with URLs, or include a Hub dataset. "
            f"If {remote.display_url(remote_paths[0])} is not a mistyped path, "
            "make it a separate source, as in '{a: {path: ...}, b: {path: ...}}'."
        )
    if not remote_paths:
        return _list_paths(source, split, saved, attempts=0)
    downloaded = downloads.load_listing(source)
    try:
        listing = _list_paths(source, split, saved, 1 if downloaded else LISTING_ATTEMPTS)
    except remote.UnreachableError:
        if not downloaded:
            raise
        log.warning(f"Cannot reach {remote.display_url(remote_paths[0])}: using the files that were downloaded.")
        return Selection(downloaded)
    files = [downloads.attach(file) for file in listing.files]
    # A fingerprint costs three requests. A Hub file does not need one, because the Hub reports its hash.
    if (
        len(files) <= MAX_FINGERPRINTED_URLS
        and not hub.dataset_name(remote_paths[0])
        and not remote_paths[0].startswith(hub.PREFIX)
    ):
        files = in_parallel(lambda file: _fingerprint_url(file, downloads), files)
    elif any(file.size < 0 for file in files):
        files = in_parallel(lambda file: _fingerprint_url(file, downloads) if file.size < 0 else file, files)
    return Selection(files, listing.skipped, listing.other_splits)


def _list_paths(source: SourceConfig, split: str, saved: list[DataFile] | None, attempts: int) -> Selection:
    by_path = [find_files(path, source, split, attempts, missing_ok=saved is not None) for path in source.paths]
    prefixes = [""]
    if len(source.paths) > 1:
        prefixes = _name_prefixes(source.paths)
        prefixes = _saved_prefixes(prefixes, [path_files.files for path_files in by_path], saved) if saved else prefixes
    files, selected_names = dict[str, DataFile](), set[str]()
    skipped, other_splits = list[str](), list[str]()
    saved_by_name = {file.name: file for file in saved or ()}
    for path, prefix, path_files in zip(source.paths, prefixes, by_path, strict=True):
        selection = select(path_files.files, source, split, explicit=path_files.explicit)
        if selection.problem and saved is None:
            raise UserError(f"{remote.display_url(path)}: {selection.problem}")
        existing_files = {file.name: file for file in path_files.files if not is_missing(file)}
        run_files = [
            _as_saved(old, name, existing_files) for name in existing_files if (old := saved_by_name.get(prefix + name))
        ]
        for file in (*(() if selection.problem else selection.files), *run_files):
            files[prefix + file.name] = replace(file, name=prefix + file.name) if prefix else file
        selected_names |= {prefix + file.name for file in selection.files}
        skipped += [prefix + name for name in selection.skipped]
        other_splits += [prefix + name for name in selection.other_splits]
    skipped = [name for name in skipped if name not in files]
    # This may include files that the run already reads, so that a resume can warn about them.
    other_splits = [name for name in other_splits if name not in selected_names]
    return Selection([files[name] for name in sorted(files)], skipped, other_splits)


def _as_saved(saved: DataFile, name: str, existing_files: dict[str, DataFile]) -> DataFile:
    """The current file named `name`, with the format and index that the run has been using for it."""
    index = offsets_name(name) if saved.index or name.lower().endswith(".bin") else None
    return replace(existing_files[name], format=saved.format, dtype=saved.dtype, index=existing_files.get(index or ""))


def with_fingerprints(files: list[DataFile]) -> list[DataFile]:
    """Fingerprint the local files, and read each compressed file's memory needs from its header."""
    size = max(MIN_FINGERPRINT_BYTES, FINGERPRINTED_BYTES >> (len(files) - 1).bit_length())
    return with_decompressor_bytes([file if file.remote else with_fingerprint(file, size) for file in files])


def with_fingerprint(file: DataFile, size: int) -> DataFile:
    index = with_fingerprint(file.index, size) if file.index else None
    return replace(file, fingerprint=file.compute_fingerprint(size), fingerprint_bytes=size, index=index)


def _fingerprint_url(file: DataFile, downloads: Downloads) -> DataFile:
    index = _fingerprint_url(file.index, downloads) if file.index else None
    file = replace(file, index=None)
    if file.size >= 0 and remote.supports_ranges(file.location, file.size):
        return replace(with_fingerprint(replace(file, copy=""), MIN_FINGERPRINT_BYTES), copy=file.copy, index=index)
    if not file.stamp and file.downloaded:  # With no ETag, the copy may be stale.
        Path(file.copy).unlink(missing_ok=True)
    if not file.downloaded:
        log.info(f"Downloading {file}: its server does not support range requests.")
    return replace(with_fingerprint(downloads.fetch(file), MIN_FINGERPRINT_BYTES), index=index)


def _name_prefixes(paths: list[str]) -> list[str]:
    """A prefix per path that keeps file names unique, such as web/ and code/ for data/web/0.txt and data/code/0.txt.

    URLs that differ only in their query strings are numbered.
    """
    parts = [folder_of(path).strip("/").split("/") for path in paths]
    num_shared_parts = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*parts, strict=False))))
    numbers_by_url = defaultdict[str, dict[str, int]](dict)
    for path in paths:
        numbers = numbers_by_url[remote.display_url(path)]
        numbers.setdefault(path, len(numbers) + 1)
    prefixes = []
    for path, names in zip(paths, parts, strict=True):
        numbers = numbers_by_url[remote.display_url(path)]
        number = f"{numbers[path]}/" if len(numbers) > 1 else ""
        prefixes.append("".join(f"{name}/" for name in names[num_shared_parts:]) + number)
    return prefixes


def _saved_prefixes(prefixes: list[str], files_by_path: list[list[DataFile]], saved: list[DataFile]) -> list[str]:
    """Give each path that has moved its old prefix, because a run identifies its files by name."""
    names = [{prefix + file.name for file in files} for prefix, files in zip(prefixes, files_by_path, strict=True)]
    saved_names, claimed, result = {file.name for file in saved}, set[str]().union(*names), list(prefixes)
    for index, files in enumerate(files_by_path):
        if files and saved_names.isdisjoint(names[index]):
            result[index] = _best_prefix(prefixes[index], files, [file for file in saved if file.name not in claimed])
            claimed |= {result[index] + file.name for file in files}
    return result


def _best_prefix(prefix: str, files: list[DataFile], unclaimed: list[DataFile]) -> str:
    """The saved prefix that matches the most files by name and size. In a tie, the one most similar to `prefix`."""
    sizes, matches = {file.name: file.size for file in files}, Counter[str]()
    for old in unclaimed:
        for start in (0, *(slash + 1 for slash, character in enumerate(old.name) if character == "/")):
            if (size := sizes.get(old.name[start:])) is not None:
                matches[old.name[:start]] += 1 + (size == old.size)
    return max(matches, key=lambda old: (matches[old], SequenceMatcher(None, old, prefix).ratio()), default=prefix)
