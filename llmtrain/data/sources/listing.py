"""List a source's files: expand its local paths and URLs, select the data files, and fingerprint them."""

import glob
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from msgspec.structs import replace

from llmtrain.config.data import SourceConfig
from llmtrain.data.cache import TAG_FILE
from llmtrain.data.files.decoders import with_windows
from llmtrain.data.files.downloads import Downloads
from llmtrain.data.files.extensions import FORMATS, extensions_of
from llmtrain.data.files.file import DataFile, local_file
from llmtrain.data.sources import hub
from llmtrain.data.sources.file_kinds import index_name, offsets_name
from llmtrain.data.sources.selection import Selection, is_missing, select
from llmtrain.errors import UserError
from llmtrain.storage import remote_files as remote

log = logging.getLogger(__name__)

DEMO = "demo:shakespeare"
LISTING_FILE = "data-listing.json"
OUTPUT_MARKERS = {LISTING_FILE, TAG_FILE}  # Of a run folder, and of a token cache.
SAMPLED_BYTES = 16 << 20  # Divided among a source's files. Each fingerprint hashes three ranges of that size.
MIN_SAMPLE_BYTES = 4096
MAX_SAMPLED_URLS = 256
LISTING_ATTEMPTS = 4  # Fewer than during training: at start-up, a mistyped host is more likely than an outage.


class NoMatchError(UserError):
    """A path matches no file."""


class Found(NamedTuple):
    """The files under one path, before the data files are selected."""

    files: list[DataFile]
    explicit: bool  # The path or a dataset's metadata names each file, unlike a folder or a glob pattern.


def list_files(
    source: SourceConfig, default_split: str, downloads: Downloads, saved: list[DataFile] | None = None
) -> Selection:
    """The source's files, sorted by name. Local files have no fingerprints yet.

    A resume passes the run's `saved` files. Any that still exist are listed, even if a new run would skip them, and a
    missing path or a problem with the selection is not an error.
    """
    split = source.split or default_split
    remotes = [path for path in source.paths if _is_remote(path)]
    if len(source.paths) > 1 and remotes and (remotes != source.paths or any(map(hub.dataset_name, remotes))):
        raise UserError(
            f"a list holds local paths or URLs, not both, and no Hub dataset. If {remote.shown(remotes[0])} is not "
            "a mistyped path, make it a separate source, as in '{a: {path: ...}, b: {path: ...}}'."
        )
    if not remotes:
        return _list_paths(source, split, saved, attempts=0)
    downloaded = downloads.load_listing(source)
    try:
        listing = _list_paths(source, split, saved, 1 if downloaded else LISTING_ATTEMPTS)
    except remote.UnreachableError:
        if not downloaded:
            raise
        log.warning(f"Cannot reach {remote.shown(remotes[0])}: using the files that were downloaded.")
        return Selection(downloaded)
    files = [downloads.attach(file) for file in listing.files]
    # A fingerprint costs three requests. A Hub file does not need one, because the Hub reports its hash.
    if len(files) <= MAX_SAMPLED_URLS and not hub.dataset_name(remotes[0]) and not remotes[0].startswith(hub.PREFIX):
        files = remote.in_parallel(lambda file: _fingerprint_url(file, downloads), files)
    elif any(file.size < 0 for file in files):
        files = remote.in_parallel(lambda file: _fingerprint_url(file, downloads) if file.size < 0 else file, files)
    return Selection(files, listing.skipped, listing.other_splits)


def _is_remote(path: str) -> bool:
    return (remote.is_url(path) and not path.startswith("file://")) or bool(hub.dataset_name(path))


def _list_paths(source: SourceConfig, split: str, saved: list[DataFile] | None, attempts: int) -> Selection:
    def find(path: str) -> Found:
        try:
            return _remote(path, source, split, attempts) if _is_remote(path) else _local(path, source, split)
        except UserError as error:
            if saved is None or not (isinstance(error, NoMatchError) or _is_not_found(error)):
                raise
            return Found([], explicit=False)

    by_path, prefixes = list(map(find, source.paths)), [""]
    if len(source.paths) > 1:
        prefixes = _name_prefixes(source.paths)
        prefixes = _saved_prefixes(prefixes, [found.files for found in by_path], saved) if saved else prefixes
    files, selected_names = dict[str, DataFile](), set[str]()
    skipped, other_splits = list[str](), list[str]()
    saved_by_name = {file.name: file for file in saved or ()}
    for path, prefix, found in zip(source.paths, prefixes, by_path, strict=True):
        selection = select(found.files, source, split, explicit=found.explicit)
        if selection.problem and saved is None:
            raise UserError(f"{remote.shown(path)}: {selection.problem}")
        present = {file.name: file for file in found.files if not is_missing(file)}
        in_run = [_as_saved(old, name, present) for name in present if (old := saved_by_name.get(prefix + name))]
        for file in (*(() if selection.problem else selection.files), *in_run):
            files[prefix + file.name] = replace(file, name=prefix + file.name) if prefix else file
        selected_names |= {prefix + file.name for file in selection.files}
        skipped += [prefix + name for name in selection.skipped]
        other_splits += [prefix + name for name in selection.other_splits]
    skipped = [name for name in skipped if name not in files]
    # This may include files that the run already reads, so that a resume can warn about them.
    other_splits = [name for name in other_splits if name not in selected_names]
    return Selection([files[name] for name in sorted(files)], skipped, other_splits)


def _as_saved(saved: DataFile, name: str, present: dict[str, DataFile]) -> DataFile:
    """The file that has this name now, with the format and index that the run has been using for it."""
    index = offsets_name(name) if saved.index or name.lower().endswith(".bin") else None
    return replace(present[name], format=saved.format, dtype=saved.dtype, index=present.get(index or ""))


def _is_not_found(error: UserError) -> bool:
    """fsspec raises FileNotFoundError for any HTTP error, with the response as its cause."""
    cause = error.__cause__
    return isinstance(cause, FileNotFoundError) and getattr(cause.__cause__, "status", 404) in (404, 410, 451)


def with_samples(files: list[DataFile]) -> list[DataFile]:
    size = max(MIN_SAMPLE_BYTES, SAMPLED_BYTES >> (len(files) - 1).bit_length())
    return with_windows([file if file.remote else sampled(file, size) for file in files])


def sampled(file: DataFile, size: int) -> DataFile:
    index = sampled(file.index, size) if file.index else None
    return replace(file, sample=file.take_sample(size), sample_bytes=size, index=index)


def _fingerprint_url(file: DataFile, downloads: Downloads) -> DataFile:
    index = _fingerprint_url(file.index, downloads) if file.index else None
    file = replace(file, index=None)
    if file.size >= 0 and remote.sends_ranges(file.location, file.size):
        return replace(sampled(replace(file, copy=""), MIN_SAMPLE_BYTES), copy=file.copy, index=index)
    if not file.stamp and file.downloaded:  # With no ETag, the copy may be stale.
        Path(file.copy).unlink(missing_ok=True)
    if not file.downloaded:
        log.info(f"Downloading {file}: its server does not support range requests.")
    return replace(sampled(downloads.fetch(file), MIN_SAMPLE_BYTES), index=index)


def _local_path(given: str) -> Path:
    demo = Path(__file__).parents[2] / "demo" / "shakespeare.jsonl.xz"
    return demo if given == DEMO else Path(given.removeprefix("file://")).expanduser().absolute()


def _local(given: str, source: SourceConfig, split: str) -> Found:
    path = _local_path(given)
    try:
        if path.is_dir():
            if hub.is_saved_dataset(path):
                return Found(_stat_files(hub.saved_files(path, split), path), explicit=True)
            if source.config or source.split:
                path = path.resolve()
                return Found(_stat_files(hub.split_files(str(path), source, split), path), explicit=True)
            return Found(_stat_files(_walk(str(path), set()), path), explicit=False)
        if path.is_file() and path.suffix != ".idx":
            explicit, matches, root = True, [str(path)], path.parent
        elif (prefix := str(path).removesuffix(".idx")) and Path(f"{prefix}.idx").is_file():
            explicit, matches, root = True, [f"{prefix}.bin"], path.parent  # Megatron names a dataset by its prefix.
        elif path.exists():
            raise UserError(f"{given} is a pipe or a device, which cannot be read twice. Save it to a file.")
        else:
            # The part of the path that exists is taken literally, so a folder's name may contain [ or *.
            root = next(parent for parent in path.parents if parent.is_dir())
            found = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
            # `**` follows links, and so can reach one folder by several paths. Keep the shortest.
            paths = [root / name for name in sorted(found, key=lambda name: (len(name), name), reverse=True)]
            real = cache(os.path.realpath)
            explicit, matches = False, list({(real(each.parent), each.name): str(each) for each in paths}.values())
        if not matches:
            several = " Write a list of paths as '[a,b]'." if "," in given else ""
            raise NoMatchError(f"nothing matches {given} (looked in {root}). Check the path.{several}")
        seen: set[str] = set()
        locations = {file for match in matches for file in (_walk(match, seen) if Path(match).is_dir() else [match])}
        locations |= {index for file in locations if (index := index_name(file)) and Path(index).exists()}
        return Found(_stat_files(locations, root), explicit)
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}.") from error


def _walk(folder: str, seen: set[str]) -> Iterator[str]:
    """Every file under a folder. It visits a linked folder once, and skips run folders and caches below the top."""
    if (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    if len(seen) == 1 or OUTPUT_MARKERS.isdisjoint(entry.name for entry in entries):
        for entry in entries:
            if entry.is_dir() and not entry.name.startswith(".") and entry.name != "lost+found":
                yield from _walk(entry.path, seen)
            elif entry.is_file() or (entry.is_symlink() and not Path(entry.path).exists()):
                yield entry.path


def _stat_files(locations: Iterable[str], root: Path) -> list[DataFile]:
    prefix = str(root).rstrip("/") + "/"
    return [_file_or_broken_link(location.removeprefix(prefix), location) for location in locations]


def _file_or_broken_link(name: str, location: str) -> DataFile:
    try:
        return local_file(name, location)
    except FileNotFoundError:
        return DataFile(name, location, 0, stamp="")  # See `is_missing`. It is an error only if it could be data.


def _remote(url: str, source: SourceConfig, split: str, attempts: int) -> Found:
    if name := hub.dataset_name(url):
        return Found(hub.hub_files(name, source, split, attempts), explicit=True)
    store = remote.filesystem(url)
    store.invalidate_cache()
    web = remote.is_web(url)
    literal = re.split(r"[*]" if web else r"[*?\[]", url)[0]

    def describe(address: str, root: str, details: dict[str, object] | None = None) -> DataFile:
        details = details or remote.retried(address, lambda: store.info(address), attempts)
        name = unquote(urlsplit(address).path) if web else store._strip_protocol(address)
        root = unquote(urlsplit(root).path) if web else store._strip_protocol(root)
        size = details["size"] if isinstance(details["size"], int) else -1
        return DataFile(name.removeprefix(root).lstrip("/"), address, size, remote.stamp_of(details))

    if literal == url and not url.endswith("/") and (web or remote.retried(url, lambda: store.isfile(url), attempts)):
        parent = url.split("?")[0].rsplit("/", 1)[0]
        details = remote.retried(url, lambda: store.info(url), attempts)
        files = [describe(url, parent, details)]
        # Download scripts often label data as HTML, so the MIME type alone is not enough.
        looks_like_data = source.format or extensions_of(files[0].name)[0] in FORMATS
        if details.get("mimetype") == "text/html" and (details["url"].endswith("/") or not looks_like_data):
            raise UserError(f"{remote.shown(url)} is a web page. To read the files it links to, end the URL with /.")
        if (index := index_name(url)) and remote.retried(index, lambda: store.exists(index), attempts):
            files.append(describe(index, parent))
        return Found(files, explicit=True)
    pattern = url if literal != url else url.rstrip("/") + "/**"
    root = url if literal == url else literal.rsplit("/", 1)[0]
    if web:
        remote.retried(url, lambda: store.info(root.rstrip("/") + "/"), attempts)  # `glob` would hide an outage.
    patterns = [pattern, *filter(None, [index_name(pattern)])]
    found: dict[str, Any] = {}
    for each in patterns:
        found |= remote.retried(url, lambda each=each: store.glob(each, detail=True), attempts)  # type: ignore[misc]
    if not found:
        raise NoMatchError(f"nothing matches {remote.shown(url)}. Check the address and your credentials.")
    files = [
        # An index page gives neither sizes nor ETags, so each file needs its own request.
        describe(path, root) if web else describe(store.unstrip_protocol(path), root, details)
        for path, details in found.items()
        if details["type"] == "file" and not (web and "?" in path)
    ]
    return Found(files, explicit=False)


def _name_prefixes(paths: list[str]) -> list[str]:
    """A prefix per path that keeps file names unique, such as web/ and code/ for data/web/0.txt and data/code/0.txt.

    URLs that differ only in their query strings are numbered.
    """
    parts = [_folder_of(path).strip("/").split("/") for path in paths]
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*parts, strict=False))))
    same_url = defaultdict[str, dict[str, int]](dict)
    for path in paths:
        numbers = same_url[remote.shown(path)]
        numbers.setdefault(path, len(numbers) + 1)
    prefixes = []
    for path, names in zip(paths, parts, strict=True):
        numbers = same_url[remote.shown(path)]
        number = f"{numbers[path]}/" if len(numbers) > 1 else ""
        prefixes.append("".join(f"{name}/" for name in names[shared:]) + number)
    return prefixes


def _saved_prefixes(prefixes: list[str], found: list[list[DataFile]], saved: list[DataFile]) -> list[str]:
    """A run identifies its files by name, so a path that has moved keeps its old prefix. `found` is per path."""
    names = [{prefix + file.name for file in files} for prefix, files in zip(prefixes, found, strict=True)]
    saved_names, claimed, result = {file.name for file in saved}, set[str]().union(*names), list(prefixes)
    for index, files in enumerate(found):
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


def _folder_of(path: str) -> str:
    """The folder that the names of the path's files are relative to."""
    if not _is_remote(path):
        local = Path(os.path.normpath(_local_path(path)))
        return str(next(each for each in (local, *local.parents) if each.is_dir()))
    address = remote.shown(path).partition("://")[2]
    literal = re.split(r"[*]" if remote.is_web(path) else r"[*?\[]", address)[0]
    # A bucket prefix needs no final slash. Without a request, only an extension distinguishes a file from it.
    is_prefix = literal == address and not remote.is_web(path) and not any(extensions_of(address.rpartition("/")[2]))
    return address if is_prefix else unquote(literal.rpartition("/")[0])
