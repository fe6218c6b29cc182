"""Find a source's files, and tell data from whatever else lies beside it."""

import glob
import logging
import os
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from msgspec.structs import replace

from llmtrain.config.data import SourceConfig
from llmtrain.data import hub, remote
from llmtrain.data.cache import TAG_FILE
from llmtrain.data.decoders import with_windows
from llmtrain.data.downloads import Downloads
from llmtrain.data.extensions import EXTENSIONS, FORMATS, extensions_of
from llmtrain.data.files import DataFile
from llmtrain.errors import UserError

log = logging.getLogger(__name__)

DEMO = "demo:shakespeare"
LISTING_FILE = "data-listing.json"
MARKS_OF_OUTPUT = {LISTING_FILE, TAG_FILE}
NOT_DATA = re.compile(
    r"(^|/)(\.|__MACOSX/|~\$)"
    r"|(^|/)readme([_-][a-z]{2}([_-][a-z]{2,4})?)?(\.[^/]*)?$"  # With its translations, such as README_zh-CN.md.
    r"|(^|/)((licen[cs]e|copying|notice)(\.md|\.txt|\.rst)?|dataset_(infos?|dict)\.json)$",
    re.IGNORECASE,
)
ARCHIVE = re.compile(r"\.(zip|7z|rar|tgz|tar|tar\.(gz|zst|xz|bz2))$", re.IGNORECASE)
SAMPLED_BYTES = 16 << 20  # Three times this is hashed in a source, however many files it has.
MIN_SAMPLE_BYTES = 4096
MAX_SAMPLED_URLS = 256
LISTING_ATTEMPTS = 4  # Fewer than in mid-run: at the start, a mistyped host is likelier than an outage.


@dataclass(frozen=True)
class Listing:
    files: list[DataFile]
    left: list[str]


def list_files(
    source: SourceConfig, default_split: str, downloads: Downloads, kept: list[DataFile] | None = None
) -> Listing:
    """The source's files in order of name. Local files are not sampled yet."""
    split = source.split or default_split
    if not (remote.is_url(source.path) and not source.path.startswith("file://")) and not hub.dataset_name(source.path):
        return _select(*_local(source, split), source)
    downloaded = downloads.kept_listing(source)
    try:
        listing = _select(*_remote(source, split, 1 if downloaded else LISTING_ATTEMPTS), source)
    except remote.UnreachableError:
        if not downloaded:
            raise
        log.warning(f"Cannot reach {remote.shown(source.path)}: using the files that were downloaded.")
        return Listing(downloaded, [])
    files = [downloads.attach(file) for file in listing.files]
    if len(files) <= MAX_SAMPLED_URLS and not files[0].location.startswith(hub.PREFIX):
        files = remote.in_parallel(lambda file: _sampled_url(file, downloads), files)
    elif any(file.size < 0 for file in files):
        files = remote.in_parallel(lambda file: _sampled_url(file, downloads) if file.size < 0 else file, files)
    return Listing(files, listing.left)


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


def _local(source: SourceConfig, split: str) -> tuple[list[DataFile], bool]:
    """The files that the path leads to, and whether they were asked for by name."""
    demo = Path(__file__).parents[1] / "demo" / "shakespeare.jsonl.xz"
    path = demo if source.path == DEMO else Path(source.path.removeprefix("file://")).expanduser().absolute()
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
            raise UserError(f"{source.path} is a pipe or a device, which cannot be read twice. Save it to a file.")
        else:
            # What exists is taken literally, so a folder's name may hold [ or *.
            root = next(parent for parent in path.parents if parent.is_dir())
            found = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
            # `**` follows links, and so can reach one folder by several paths. The shortest stays.
            paths = [root / name for name in sorted(found, key=lambda name: (len(name), name), reverse=True)]
            real = cache(os.path.realpath)
            named, matches = False, list({(real(each.parent), each.name): str(each) for each in paths}.values())
        if not matches:
            several = " Several sources are written '{a: {path: ...}, b: {path: ...}}'." * ("," in source.path)
            raise UserError(f"nothing matches {source.path} (looked in {root}). Check the path.{several}")
        seen: set[str] = set()
        locations = {file for match in matches for file in (_walk(match, seen) if Path(match).is_dir() else [match])}
        locations |= {index for file in locations if (index := _index_of(file)) and Path(index).exists()}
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
            if entry.is_dir() and not entry.name.startswith("."):
                yield from _walk(entry.path, seen)
            elif entry.is_file() or (entry.is_symlink() and not entry.is_dir() and not NOT_DATA.search(entry.name)):
                yield entry.path


def _described(locations: Iterator[str] | list[str] | set[str], root: Path) -> list[DataFile]:
    prefix = str(root).rstrip("/") + "/"
    statuses = ((location, os.stat(location)) for location in locations)  # noqa: PTH116
    return [DataFile(at.removeprefix(prefix), at, status.st_size, str(status.st_mtime_ns)) for at, status in statuses]


def _remote(source: SourceConfig, split: str, attempts: int) -> tuple[list[DataFile], bool]:
    if name := hub.dataset_name(source.path):
        return hub.hub_files(name, source, split, attempts), True
    url = source.path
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
        if (index := _index_of(url)) and remote.retried(index, lambda: store.exists(index), attempts):
            files.append(describe(index, parent))
        return files, True
    pattern = url if literal != url else url.rstrip("/") + "/**"
    root = url if literal == url else literal.rsplit("/", 1)[0]
    if web:
        remote.retried(url, lambda: store.info(root.rstrip("/") + "/"), attempts)  # A glob hides an outage.
    patterns = [pattern, *filter(None, [_index_of(pattern)])]
    found: dict[str, Any] = {}
    for each in patterns:
        found |= remote.retried(url, lambda each=each: store.glob(each, detail=True), attempts)  # type: ignore[misc]
    if not found:
        raise UserError(f"nothing matches {remote.shown(url)}. Check the address and your credentials.")
    return [
        # A web folder's page gives neither sizes nor versions.
        describe(path, root) if web else describe(store.unstrip_protocol(path), root, details)
        for path, details in found.items()
        if details["type"] == "file" and not (web and "?" in path)
    ], False


def _index_of(location: str) -> str | None:
    return (
        location[:-3] + {".bin": "idx", ".BIN": "IDX"}[location[-4:]] if location.endswith((".bin", ".BIN")) else None
    )


def _select(candidates: list[DataFile], named: bool, source: SourceConfig) -> Listing:
    by_name = {file.name: file for file in candidates}
    indexes = {index for name in by_name if (index := _index_of(name)) in by_name}
    files, left = [], []
    for name in sorted(by_name.keys() - indexes):
        known = (source.format and not ARCHIVE.search(name)) or extensions_of(name)[0] in FORMATS
        if known and (named or not (NOT_DATA.search(name) or _is_dataset_state(name, by_name))):
            index = _index_of(name)
            files.append(replace(by_name[name], index=by_name.get(index)) if index else by_name[name])
        else:
            left.append(name)
    if not files:
        if archives := [name for name in left if ARCHIVE.search(name)]:
            raise UserError(f"{archives[0]} is an archive. Unpack it, and give the folder.")
        endings = ", ".join(f".{extensions[0]}" for extensions in EXTENSIONS.values())
        seen = f" It has only {some(left)}." if left else ""
        raise UserError(
            f"{remote.shown(source.path)} has no data file.{seen} Data files end in {endings}, perhaps compressed; "
            "for other names set data.format, such as data.format=text."
        )
    _warn_of_doubles(files, source)
    return Listing(files, left)


def _is_dataset_state(name: str, names: Container[str]) -> bool:
    """Whether it is the state.json that `save_to_disk` writes."""
    return f"/{name}".endswith("/state.json") and name.removesuffix("state.json") + "dataset_info.json" in names


def _warn_of_doubles(files: list[DataFile], source: SourceConfig) -> None:
    """A folder often holds a file beside what it was made from."""
    names = [file.name for file in files]
    taken = set(names)
    pairs = [(plain, name) for name in names if (plain := name.rpartition(".")[0]) in taken and extensions_of(name)[1]]
    if not source.format:
        tokens = {name for name in names if FORMATS[extensions_of(name)[0]] == "tokens"}
        by_folder = {name.rpartition("/")[0]: name for name in reversed(names) if name in tokens}
        pairs += [
            (name, other) for name in names if name not in tokens and (other := by_folder.get(name.rpartition("/")[0]))
        ]
    if pairs:
        log.warning(
            f"{remote.shown(source.path)} has {some([f'{one} beside {other}' for one, other in pairs])}. "
            "All are read, so if they hold the same text, narrow the path with a pattern."
        )


def some(names: list[str], count: int = 3) -> str:
    more = f" and {len(names) - count:,} more" if len(names) > count else ""
    return ", ".join(names[:count]) + more
