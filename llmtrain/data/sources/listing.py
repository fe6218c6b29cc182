"""Find the files that a source's paths lead to."""

import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from msgspec.structs import replace

from llmtrain.config.data import SourceConfig
from llmtrain.data.cache import TAG_FILE
from llmtrain.data.files.decoders import with_windows
from llmtrain.data.files.downloads import Downloads
from llmtrain.data.files.extensions import FORMATS, extensions_of
from llmtrain.data.files.file import DataFile, local_file
from llmtrain.data.sources import hub
from llmtrain.data.sources.prefixes import kept_prefixes, prefixes_of
from llmtrain.data.sources.selection import Selection, is_missing, select
from llmtrain.data.sources.side_files import as_kept, needed_beside
from llmtrain.errors import UserError
from llmtrain.storage import remote_files as remote

log = logging.getLogger(__name__)

DEMO = "demo:shakespeare"
LISTING_FILE = "data-listing.json"
MARKS_OF_OUTPUT = {LISTING_FILE, TAG_FILE}
SAMPLED_BYTES = 16 << 20  # Three times this is hashed in a source, however many files it has.
MIN_SAMPLE_BYTES = 4096
MAX_SAMPLED_URLS = 256
LISTING_ATTEMPTS = 4  # Fewer than in mid-run: at the start, a mistyped host is likelier than an outage.


class NoMatchError(UserError):
    """A path leads to nothing."""


def list_files(
    source: SourceConfig, default_split: str, downloads: Downloads, kept: list[DataFile] | None = None
) -> Selection:
    """The source's files in order of name. Local files are not sampled yet.

    `kept` are a run's files. Those that still exist are listed whatever would be chosen today, and nothing is refused.
    """
    split = source.split or default_split
    remotes = [path for path in source.paths if _is_remote(path)]
    if (
        len(source.paths) > 1
        and remotes
        and not all(path in remotes and not hub.dataset_name(path) for path in source.paths)
    ):
        raise UserError(
            f"a list holds local paths or URLs, not both, and no Hub dataset. If {remote.shown(remotes[0])} is no "
            "mistyped path, make it a source of its own, as in '{a: {path: ...}, b: {path: ...}}'."
        )
    if not remotes:
        return _listed(source, split, kept, attempts=0)
    downloaded = downloads.kept_listing(source)
    try:
        listing = _listed(source, split, kept, 1 if downloaded else LISTING_ATTEMPTS)
    except remote.UnreachableError:
        if not downloaded:
            raise
        log.warning(f"Cannot reach {remote.shown(remotes[0])}: using the files that were downloaded.")
        return Selection(downloaded)
    files = [downloads.attach(file) for file in listing.files]
    if len(files) <= MAX_SAMPLED_URLS and not hub.dataset_name(remotes[0]) and not remotes[0].startswith(hub.PREFIX):
        files = remote.in_parallel(lambda file: _sampled_url(file, downloads), files)
    elif any(file.size < 0 for file in files):
        files = remote.in_parallel(lambda file: _sampled_url(file, downloads) if file.size < 0 else file, files)
    return Selection(files, listing.skipped, listing.other_splits)


def _is_remote(path: str) -> bool:
    return (remote.is_url(path) and not path.startswith("file://")) or bool(hub.dataset_name(path))


def _listed(source: SourceConfig, split: str, kept: list[DataFile] | None, attempts: int) -> Selection:
    def find(path: str) -> tuple[list[DataFile], bool]:
        try:
            return _remote(path, source, split, attempts) if _is_remote(path) else _local(path, source, split)
        except UserError as error:
            if kept is None or not (isinstance(error, NoMatchError) or _is_not_found(error)):
                raise
            return [], False

    by_path, prefixes = list(map(find, source.paths)), [""]
    if len(source.paths) > 1:
        prefixes = prefixes_of(source.paths, list(map(_folder_of, source.paths)))
        prefixes = kept_prefixes(prefixes, [found for found, _ in by_path], kept) if kept else prefixes
    files, skipped, other_splits = dict[str, DataFile](), list[str](), list[str]()
    chosen_names = set[str]()
    kept_by_name = {file.name: file for file in kept or ()}
    for path, prefix, (found, named) in zip(source.paths, prefixes, by_path, strict=True):
        chosen = select(found, source, split, named=named)
        if chosen.problem and kept is None:
            raise UserError(f"{remote.shown(path)}: {chosen.problem}")
        present = {file.name: file for file in found if not is_missing(file)}
        again = [as_kept(old, name, present) for name in present if (old := kept_by_name.get(prefix + name))]
        for file in (*(() if chosen.problem else chosen.files), *again):
            files[prefix + file.name] = replace(file, name=prefix + file.name) if prefix else file
        chosen_names |= {prefix + file.name for file in chosen.files}
        skipped += [prefix + name for name in chosen.skipped]
        other_splits += [prefix + name for name in chosen.other_splits]
    skipped = [name for name in skipped if name not in files]
    other_splits = [name for name in other_splits if name not in chosen_names]  # A run may have kept some.
    return Selection([files[name] for name in sorted(files)], skipped, other_splits)


def _is_not_found(error: UserError) -> bool:
    """fsspec raises FileNotFoundError for any refusal by a web server, with the reply as its cause."""
    cause = error.__cause__
    return isinstance(cause, FileNotFoundError) and getattr(cause.__cause__, "status", 404) in (404, 410, 451)


def _folder_of(path: str) -> str:
    """The folder that the names of the path's files start from."""
    if not _is_remote(path):
        local = Path(os.path.normpath(_local_path(path)))
        return str(next(each for each in (local, *local.parents) if each.is_dir()))
    address = remote.shown(path).partition("://")[2]
    literal = re.split(r"[*]" if remote.is_web(path) else r"[*?\[]", address)[0]
    # In a store, a prefix needs no final slash. Without asking, only an extension tells a file from a prefix.
    is_prefix = literal == address and not remote.is_web(path) and not any(extensions_of(address.rpartition("/")[2]))
    return address if is_prefix else unquote(literal.rpartition("/")[0])


def with_samples(files: list[DataFile]) -> list[DataFile]:
    size = max(MIN_SAMPLE_BYTES, SAMPLED_BYTES >> (len(files) - 1).bit_length())
    return with_windows([file if file.remote else sampled(file, size) for file in files])


def sampled(file: DataFile, size: int) -> DataFile:
    index = sampled(file.index, size) if file.index else None
    return replace(file, sample=file.take_sample(size), sample_bytes=size, index=index)


def _sampled_url(file: DataFile, downloads: Downloads) -> DataFile:
    index = _sampled_url(file.index, downloads) if file.index else None
    file = replace(file, index=None)
    if file.size >= 0 and remote.sends_ranges(file.location, file.size):
        return replace(sampled(replace(file, copy=""), MIN_SAMPLE_BYTES), copy=file.copy, index=index)
    if not file.stamp and file.downloaded:  # Nothing tells whether the copy is current.
        Path(file.copy).unlink(missing_ok=True)
    if not file.downloaded:
        log.info(f"Downloading {file}: its server cannot send it in parts.")
    return replace(sampled(downloads.fetch(file), MIN_SAMPLE_BYTES), index=index)


def _local_path(given: str) -> Path:
    demo = Path(__file__).parents[2] / "demo" / "shakespeare.jsonl.xz"
    return demo if given == DEMO else Path(given.removeprefix("file://")).expanduser().absolute()


def _local(given: str, source: SourceConfig, split: str) -> tuple[list[DataFile], bool]:
    """The files that the path leads to, and whether they were asked for by name."""
    path = _local_path(given)
    try:
        if path.is_dir():
            if hub.is_saved_dataset(path):
                return _described(hub.saved_files(path, split), path), True
            if source.config or source.split:
                return _described(hub.split_files(str(path.resolve()), source, split), path.resolve()), True
            return _described(_walk(str(path), set()), path), False
        if path.is_file() and path.suffix != ".idx":
            named, matches, root = True, [str(path)], path.parent
        elif (prefix := str(path).removesuffix(".idx")) and Path(f"{prefix}.idx").is_file():
            named, matches, root = True, [f"{prefix}.bin"], path.parent  # Megatron names a dataset by its prefix.
        elif path.exists():
            raise UserError(f"{given} is a pipe or a device, which cannot be read twice. Save it to a file.")
        else:
            # What exists is taken literally, so a folder's name may hold [ or *.
            root = next(parent for parent in path.parents if parent.is_dir())
            found = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
            # `**` follows links, and so can reach one folder by several paths. The shortest stays.
            paths = [root / name for name in sorted(found, key=lambda name: (len(name), name), reverse=True)]
            real = cache(os.path.realpath)
            named, matches = False, list({(real(each.parent), each.name): str(each) for each in paths}.values())
        if not matches:
            several = " Several paths are written '[a,b]'." * ("," in given)
            raise NoMatchError(f"nothing matches {given} (looked in {root}). Check the path.{several}")
        seen: set[str] = set()
        locations = {file for match in matches for file in (_walk(match, seen) if Path(match).is_dir() else [match])}
        locations |= {index for file in locations if (index := needed_beside(file)) and Path(index).exists()}
        return _described(locations, root), named
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}.") from error


def _walk(folder: str, seen: set[str]) -> Iterator[str]:
    """Every file beneath a folder, following links once, and leaving out runs and caches."""
    if (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    if len(seen) == 1 or MARKS_OF_OUTPUT.isdisjoint(entry.name for entry in entries):
        for entry in entries:
            if entry.is_dir() and not entry.name.startswith(".") and entry.name != "lost+found":
                yield from _walk(entry.path, seen)
            elif entry.is_file() or (entry.is_symlink() and not Path(entry.path).exists()):
                yield entry.path


def _described(locations: Iterable[str], root: Path) -> list[DataFile]:
    prefix = str(root).rstrip("/") + "/"
    return [_file_or_broken_link(location.removeprefix(prefix), location) for location in locations]


def _file_or_broken_link(name: str, location: str) -> DataFile:
    try:
        return local_file(name, location)
    except FileNotFoundError:
        return DataFile(name, location, 0, stamp="")  # An error only if it could be data: see `is_missing`.


def _remote(url: str, source: SourceConfig, split: str, attempts: int) -> tuple[list[DataFile], bool]:
    if name := hub.dataset_name(url):
        return hub.hub_files(name, source, split, attempts), True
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
        # Scripts that serve data often call it HTML too.
        like_data = source.format or extensions_of(files[0].name)[0] in FORMATS
        if details.get("mimetype") == "text/html" and (details["url"].endswith("/") or not like_data):
            raise UserError(f"{remote.shown(url)} is a web page. To read the files it links to, end the URL with /.")
        if (index := needed_beside(url)) and remote.retried(index, lambda: store.exists(index), attempts):
            files.append(describe(index, parent))
        return files, True
    pattern = url if literal != url else url.rstrip("/") + "/**"
    root = url if literal == url else literal.rsplit("/", 1)[0]
    if web:
        remote.retried(url, lambda: store.info(root.rstrip("/") + "/"), attempts)  # A glob hides an outage.
    patterns = [pattern, *filter(None, [needed_beside(pattern)])]
    found: dict[str, Any] = {}
    for each in patterns:
        found |= remote.retried(url, lambda each=each: store.glob(each, detail=True), attempts)  # type: ignore[misc]
    if not found:
        raise NoMatchError(f"nothing matches {remote.shown(url)}. Check the address and your credentials.")
    return [
        # A web folder's page gives neither sizes nor versions.
        describe(path, root) if web else describe(store.unstrip_protocol(path), root, details)
        for path, details in found.items()
        if details["type"] == "file" and not (web and "?" in path)
    ], False
