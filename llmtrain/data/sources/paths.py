"""Find every file under one path: a file, a folder, a glob pattern, a URL or a Hub dataset."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from llmtrain.config.data import SourceConfig
from llmtrain.data.files.extensions import FORMATS, extensions_of
from llmtrain.data.files.file import DataFile, local_file
from llmtrain.data.sources import hub
from llmtrain.data.sources.file_kinds import index_name
from llmtrain.data.token_cache import TAG_FILE
from llmtrain.errors import UserError
from llmtrain.runs.folder import LISTING_FILE
from llmtrain.storage import remote_files as remote

DEMO = "demo:shakespeare"
OUTPUT_MARKERS = {LISTING_FILE, TAG_FILE}  # Files that mark a run folder or a token cache.


class NoMatchError(UserError):
    """A path matches no file."""


class FoundFiles(NamedTuple):
    """The files under one path, before the data files are selected."""

    files: list[DataFile]
    explicit: bool  # True if the path or a dataset's metadata names each file. False for a folder or a glob pattern.


def find_files(path: str, source: SourceConfig, split: str, attempts: int, *, missing_ok: bool) -> FoundFiles:
    try:
        return _find_remote(path, source, split, attempts) if is_remote(path) else _find_local(path, source, split)
    except UserError as error:
        if missing_ok and (isinstance(error, NoMatchError) or _is_not_found(error)):
            return FoundFiles([], explicit=False)
        raise


def is_remote(path: str) -> bool:
    return (remote.is_url(path) and not path.startswith("file://")) or bool(hub.dataset_name(path))


def folder_of(path: str) -> str:
    """The folder that the names of the path's files are relative to."""
    if not is_remote(path):
        local = Path(os.path.normpath(_local_path(path)))
        return str(next(folder for folder in (local, *local.parents) if folder.is_dir()))
    address = remote.display_url(path).partition("://")[2]
    literal = re.split(r"[*]" if remote.is_web(path) else r"[*?\[]", address)[0]
    # A folder in a bucket may be written without a final slash. To avoid a request, assume that a name with no
    # extension is a folder.
    is_prefix = literal == address and not remote.is_web(path) and not any(extensions_of(address.rpartition("/")[2]))
    return address if is_prefix else unquote(literal.rpartition("/")[0])


def _is_not_found(error: UserError) -> bool:
    """Whether the file really is missing. fsspec raises FileNotFoundError for any HTTP error, so check the status."""
    cause = error.__cause__
    return isinstance(cause, FileNotFoundError) and getattr(cause.__cause__, "status", 404) in (404, 410, 451)


def _local_path(user_path: str) -> Path:
    demo = Path(__file__).parents[2] / "demo" / "shakespeare.jsonl.xz"
    return demo if user_path == DEMO else Path(user_path.removeprefix("file://")).expanduser().absolute()


def _find_local(user_path: str, source: SourceConfig, split: str) -> FoundFiles:
    path = _local_path(user_path)
    try:
        if path.is_dir():
            if hub.is_saved_dataset(path):
                return FoundFiles(_stat_files(hub.saved_files(path, split), path), explicit=True)
            if source.config or source.split:
                path = path.resolve()
                return FoundFiles(_stat_files(hub.split_files(str(path), source, split), path), explicit=True)
            return FoundFiles(_stat_files(_walk(str(path), set()), path), explicit=False)
        if path.is_file() and path.suffix != ".idx":
            explicit, matches, root = True, [str(path)], path.parent
        elif (prefix := str(path).removesuffix(".idx")) and Path(f"{prefix}.idx").is_file():
            explicit, matches, root = True, [f"{prefix}.bin"], path.parent  # Megatron names a dataset by its prefix.
        elif path.exists():
            raise UserError(f"{user_path} is a pipe or a device, which cannot be read twice. Save it to a file.")
        else:
            # The part of the path that exists is taken literally, so a folder's name may contain [ or *.
            root = next(parent for parent in path.parents if parent.is_dir())
            glob_matches = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
            # `**` follows links, and so can reach one folder by several paths. Keep the shortest.
            paths = [root / name for name in sorted(glob_matches, key=lambda name: (len(name), name), reverse=True)]
            real_path = cache(os.path.realpath)
            unique_paths = {(real_path(match.parent), match.name): str(match) for match in paths}
            explicit, matches = False, list(unique_paths.values())
        if not matches:
            several = " Write a list of paths as '[a,b]'." if "," in user_path else ""
            raise NoMatchError(f"nothing matches {user_path} (looked in {root}). Check the path.{several}")
        visited: set[str] = set()
        locations = {file for match in matches for file in (_walk(match, visited) if Path(match).is_dir() else [match])}
        locations |= {index for file in locations if (index := index_name(file)) and Path(index).exists()}
        return FoundFiles(_stat_files(locations, root), explicit)
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}.") from error


def _walk(folder: str, visited: set[str]) -> Iterator[str]:
    """Yield every file under a folder.

    Linked folders are visited once, and nested run folders and caches are skipped.
    """
    if (real_path := os.path.realpath(folder)) in visited:
        return
    visited.add(real_path)
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    if len(visited) == 1 or OUTPUT_MARKERS.isdisjoint(entry.name for entry in entries):
        for entry in entries:
            if entry.is_dir() and not entry.name.startswith(".") and entry.name != "lost+found":
                yield from _walk(entry.path, visited)
            elif entry.is_file() or (entry.is_symlink() and not Path(entry.path).exists()):
                yield entry.path


def _stat_files(locations: Iterable[str], root: Path) -> list[DataFile]:
    prefix = str(root).rstrip("/") + "/"
    return [_file_or_broken_link(location.removeprefix(prefix), location) for location in locations]


def _file_or_broken_link(name: str, location: str) -> DataFile:
    try:
        return local_file(name, location)
    except FileNotFoundError:
        # An empty stamp marks a broken link (see `selection.is_missing`). That is an error only if it could be data.
        return DataFile(name, location, 0, stamp="")


def _find_remote(url: str, source: SourceConfig, split: str, attempts: int) -> FoundFiles:
    if name := hub.dataset_name(url):
        return FoundFiles(hub.hub_files(name, source, split, attempts), explicit=True)
    store = remote.filesystem(url)
    store.invalidate_cache()
    is_web = remote.is_web(url)
    literal_prefix = re.split(r"[*]" if is_web else r"[*?\[]", url)[0]

    def describe(address: str, root: str, details: dict[str, object] | None = None) -> DataFile:
        details = details or remote.retry_request(address, lambda: store.info(address), attempts)
        name = unquote(urlsplit(address).path) if is_web else store._strip_protocol(address)
        root = unquote(urlsplit(root).path) if is_web else store._strip_protocol(root)
        size = details["size"] if isinstance(details["size"], int) else -1
        return DataFile(name.removeprefix(root).lstrip("/"), address, size, remote.version_of(details))

    if (
        literal_prefix == url
        and not url.endswith("/")
        and (is_web or remote.retry_request(url, lambda: store.isfile(url), attempts))
    ):
        parent = url.split("?")[0].rsplit("/", 1)[0]
        details = remote.retry_request(url, lambda: store.info(url), attempts)
        files = [describe(url, parent, details)]
        # Download scripts often label data as HTML, so the MIME type alone is not enough.
        looks_like_data = source.format or extensions_of(files[0].name)[0] in FORMATS
        if details.get("mimetype") == "text/html" and (details["url"].endswith("/") or not looks_like_data):
            raise UserError(
                f"{remote.display_url(url)} is a web page. To read the files it links to, end the URL with /."
            )
        if (index := index_name(url)) and remote.retry_request(index, lambda: store.exists(index), attempts):
            files.append(describe(index, parent))
        return FoundFiles(files, explicit=True)
    pattern = url if literal_prefix != url else url.rstrip("/") + "/**"
    root = url if literal_prefix == url else literal_prefix.rsplit("/", 1)[0]
    if is_web:
        remote.retry_request(url, lambda: store.info(root.rstrip("/") + "/"), attempts)  # `glob` would hide an outage.
    patterns = [pattern, *filter(None, [index_name(pattern)])]
    matches: dict[str, Any] = {}
    for glob_pattern in patterns:
        matches |= remote.retry_request(url, partial(store.glob, glob_pattern, detail=True), attempts)
    if not matches:
        raise NoMatchError(f"nothing matches {remote.display_url(url)}. Check the address and your credentials.")
    files = [
        # An index page gives neither sizes nor ETags, so each file needs its own request.
        describe(path, root) if is_web else describe(store.unstrip_protocol(path), root, details)
        for path, details in matches.items()
        if details["type"] == "file" and not (is_web and "?" in path)
    ]
    return FoundFiles(files, explicit=False)
