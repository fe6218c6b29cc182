"""Find a run's files again, perhaps at another path, and tell which of them have changed."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

from msgspec import structs

from llmtrain.config.data import SourceConfig
from llmtrain.config.fields import FIXED, walk
from llmtrain.data.files.decoders import with_windows
from llmtrain.data.files.downloads import Downloads
from llmtrain.data.files.extensions import extensions_of
from llmtrain.data.files.failures import has_failed
from llmtrain.data.files.file import DataFile, FileAccessError
from llmtrain.data.formats import format_for
from llmtrain.data.sources.checksums import checksum, load_checksums
from llmtrain.data.sources.discovery import DEFAULT_SPLITS
from llmtrain.data.sources.listing import DEMO, MIN_SAMPLE_BYTES, list_files, sampled
from llmtrain.data.sources.selection import some
from llmtrain.data.sources.source import Source
from llmtrain.errors import UserError
from llmtrain.storage import remote_files as remote
from llmtrain.storage.redaction import has_secrets, redacted, url_identity

log = logging.getLogger(__name__)

QUIET_BYTES = 1 << 30
MAGIC_BYTES = 2  # Enough to know the start of a gzip, zstd, xz or bzip2 stream.
NO_STORED_KEYS = (
    "A run's config and its remote copy hold no password or signature. "
    "If the URL had one, give the complete URL on the command line."
)

# A file is "rewritten" if only its times show it: it has no checksum, and its size and sampled bytes are the same.
Finding = Literal["repaired", "changed", "rewritten", "missing", "unreadable"]


@dataclass(frozen=True)
class Found:
    source: Source  # Its unchanged files are where they are now. The others are as they were listed.
    changes: dict[int, tuple[Finding, DataFile | None]] = field(default_factory=dict)  # By slot, with the new version.
    added: list[DataFile] = field(default_factory=list)
    unsure: list[str] = field(default_factory=list)  # Taken for copies, without a comparison of all their bytes.
    other_splits: list[str] = field(default_factory=list)  # What a new run would leave out for its name.

    def report(self, amended: Source, validation: set[str]) -> None:
        """`validation` has the locations of files that were left out on purpose."""
        key = self.source.key
        if read := sorted(set(self.other_splits) & {file.name for file in amended.files}):
            log.warning(f"{key}: this run reads {some(read)}, named as another split.{amended.how_to_skip(read)}")
        if self.unsure:
            log.warning(
                f"{key}: {some(self.unsure)} may have changed, since only sizes and sampled bytes could be compared. "
                "That is expected once after a copy, a move or a new URL."
            )
        if added := [file.name for file in self.added if file.location not in validation]:
            log.warning(
                f"{key}: ignoring {some(added)}, which the run did not begin with. A branch can add them as a source."
            )


def check_settings(role: str, kept: dict[str, Source], given: dict[str, SourceConfig]) -> list[str]:
    if kept.keys() != given.keys():
        before, now = (" and ".join(map(repr, names)) or "none" for names in (kept, given))
        return [f"data.{role}: the run's sources are {before}, not {now}."]
    return [
        f"{source.key}: {key} is {getattr(source.config, key)!r} in this run, and cannot become {value!r}."
        for name, source in kept.items()
        for key, declared, value in walk(given[name])
        if declared.metadata["kind"] == FIXED and key != "path" and value != getattr(source.config, key)
    ]


def find_again(kept: Source, config: SourceConfig, downloads: Downloads, run_folder: Path) -> Found:
    """Compare a source of the run in `run_folder` with the files that `config` leads to."""
    same_path, here = config.path == kept.config.path, str(Path.cwd())
    kept = replace(kept, config=config)
    if not kept.stored_bytes or (same_path and remote.is_pinned(kept.files[0].location)):
        return Found(kept)
    if not same_path or kept.files[0].remote or config.path == DEMO:
        return _compare(kept if same_path else replace(kept, start_folder=here), config, downloads, run_folder)
    # A relative path may start here, or where it did before. It is no Hub name.
    from_here, as_before = _within(here, config), _within(kept.start_folder, config)
    if from_here == as_before:
        return _compare(kept, as_before, downloads, run_folder)
    found = _compare(replace(kept, start_folder=here), from_here, downloads, run_folder)
    return min(found, _compare(kept, as_before, downloads, run_folder), key=_problems) if _problems(found) else found


def _within(folder: str, config: SourceConfig) -> SourceConfig:
    paths = [str(folder / Path(path.removeprefix("file://")).expanduser()) for path in config.paths]
    return replace(config, path=paths[0] if isinstance(config.path, str) else paths)


def _problems(found: Found) -> int:
    """A missing file counts double, so that the folder that still has the files wins."""
    return sum(1 + (new is None) for finding, new in found.changes.values() if finding != "repaired")


def _compare(kept: Source, config: SourceConfig, downloads: Downloads, run_folder: Path) -> Found:
    try:
        listing = list_files(config, DEFAULT_SPLITS[kept.role], downloads, kept.files)
    except remote.RefusedError as error:
        if any(map(remote.is_web, config.paths)) and not any(map(has_secrets, config.paths)):
            error.args = (f"{error} {NO_STORED_KEYS}",)
        raise
    listed = listing.files
    now = _by_kept_name(listed, kept)
    if len(listed) == len(kept.slots) == 1 and _may_be_renamed(kept.files[0], listed[0], config):
        now = {kept.files[0].name: listed[0]}
    checksums = load_checksums(run_folder)
    # A copy, a `touch` or a `chmod` of a corpus gives all of its files new times, and an edit only some.
    is_copy = not any(_is_untouched(file, now[file.name]) for file in kept.files if file.name in now)

    def verdict(old: DataFile, new: DataFile | None, slot: int) -> Finding | Literal["same", "unsure"]:
        if new is None or (old.index and not new.index):
            return "missing"
        untouched = _is_untouched(old, new)
        if untouched and (new.remote or old.ctime):
            return "same"
        same = _has_same_content(old, new, checksums.get(kept.version(slot)))
        has_no_etag = new.remote and not new.stamp and not old.stamp  # Nothing more will ever be known of it.
        if same or (same is None and (untouched or (has_no_etag and _same_address(old, new)))):
            return "same"
        if same is None and (is_copy or not _same_address(old, new)):
            return "unsure"
        if new.size and (has_failed(kept.version(slot), run_folder) or _completes(old, new, kept)):
            return "repaired"
        return "rewritten" if same is None else "changed"

    slots, found = list(kept.slots), Found(kept, other_splits=listing.other_splits)
    for slot, old in enumerate(kept.slots):
        if old is None or old.size == 0:  # An empty file gives no text, whatever becomes of it.
            continue
        new = now.pop(old.name, None)
        try:
            finding = verdict(old, new, slot)
            if new is None or finding == "missing":
                found.changes[slot] = "missing", None
            elif finding == "same" or finding == "unsure":
                slots[slot] = _relocated(old, new)
                found.unsure.extend([old.name] if finding == "unsure" else [])
            else:
                found.changes[slot] = finding, _described(new, old)
        except remote.UnreachableError:
            raise
        except UserError:
            found.changes[slot] = "unreadable", None
    skipped = {each.old.name for each in kept.amendments if each.action == "skipped"}
    added = [file for name, file in now.items() if file.size and name not in skipped]
    return replace(found, source=replace(kept, files=[file for file in slots if file]), added=added)


def _by_kept_name(listed: list[DataFile], kept: Source) -> dict[str, DataFile]:
    """A file that was renamed keeps its old name in the run. It is known by its location, or by its size and sample."""
    now, known = {file.name: file for file in listed}, {file.name for file in (*kept.first_listing, *kept.files)}
    missing = [file for file in kept.files if file.size and file.name not in now]
    by_location = {file.location: file for file in missing}
    by_content = {(file.size, file.sample, extensions_of(file.name)): file for file in missing}
    sample_bytes = {file.size: file.sample_bytes for file in missing if file.sample}
    for new in (file for file in listed if missing and file.name not in known):
        old = by_location.get(new.location)
        if not old and new.size in sample_bytes:
            with suppress(FileAccessError):
                old = by_content.get((new.size, new.sample_of(sample_bytes[new.size]), extensions_of(new.name)))
        if old and old.name not in now:
            now[old.name] = structs.replace(now.pop(new.name), name=old.name)
    return now


def _may_be_renamed(old: DataFile, new: DataFile, config: SourceConfig) -> bool:
    """For a source of one file. What is left in its folder may also be another file, such as a test split."""
    is_named = unquote(remote.shown(config.paths[0])).endswith(new.name)
    return extensions_of(new.name) == extensions_of(old.name) and (is_named or new.size == old.size)


def _same_address(old: DataFile, new: DataFile) -> bool:
    """A listing that came back from the remote has hidden values."""
    return url_identity(new.location) == url_identity(old.location) or redacted(new.location) == old.location


def _is_untouched(old: DataFile, new: DataFile) -> bool:
    """Whether the times or the ETag are the same. A listing of format 1 has no ctime."""
    if not new.stamp or (new.size, new.stamp) != (old.size, old.stamp):
        return False
    if old.index and not (new.index and _is_untouched(old.index, new.index)):
        return False
    return _same_address(old, new) if new.remote else old.ctime in (0, new.ctime)


def _has_same_content(old: DataFile, new: DataFile, known_checksum: str | None) -> bool | None:
    """None if all that can be compared is the same, but that is not all of it."""
    for before, now in zip(old.parts, new.parts, strict=False):
        if now.size != before.size or (before.sample and now.sample_of(before.sample_bytes) != before.sample):
            return False
        has_new_etag = now.remote and now.stamp and now.stamp != before.stamp and _same_address(before, now)
        if has_new_etag and not before.fully_sampled:  # Unlike an mtime, an ETag changes with the content.
            return False
    if old.fully_sampled:
        return True
    if not known_checksum or new.remote:
        return None
    if new.size > QUIET_BYTES:
        log.info(f"Computing the checksum of {new}, whose times have changed.")
    return checksum(new) == known_checksum


def _relocated(old: DataFile, new: DataFile) -> DataFile:
    index = _relocated(old.index, new.index) if old.index and new.index else None
    found = structs.replace(
        old, name=new.name, location=new.location, stamp=new.stamp, ctime=new.ctime, copy=new.copy, index=index
    )
    if new.remote:  # Its sample may be checked at each opening, so it keeps a small one.
        return found if old.remote else structs.replace(found, sample=new.sample, sample_bytes=new.sample_bytes)
    # One of many remote files was known by its size alone. A local file needs a sample.
    return found if found.sample else sampled(found, MIN_SAMPLE_BYTES)


def _described(new: DataFile, old: DataFile) -> DataFile:
    """A new version, with all that a first listing would hold of it."""
    if new.remote:
        return structs.replace(new, window=old.window)
    return with_windows([sampled(new, old.sample_bytes or MIN_SAMPLE_BYTES)])[0]


def _completes(old: DataFile, new: DataFile, source: Source) -> bool:
    """Whether `old` was `new`, cut short in a place that makes it unreadable. Appending to a file is no repair."""
    if new.size <= old.size or not old.sample:
        return False
    if structs.replace(new, size=old.size).take_sample(old.sample_bytes) != old.sample:
        return False
    with new.open_stored(request_bytes=1) as stored:
        magic = stored.read(MAGIC_BYTES)
        stored.seek(old.size - 1)
        before, after = stored.read(1), stored.read(MAGIC_BYTES)
    if new.compression:
        return after != magic
    kind = format_for(new, source.options)
    return kind in ("parquet", "arrow") or (kind == "json" and before not in b"\n}]")
