"""Compare the current data files with the list that the run saved (its listing), and classify each change."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

from msgspec import structs

from llmtrain.config.data import SourceConfig
from llmtrain.config.fields import FIXED, walk
from llmtrain.data.files.decompressor_memory import with_decompressor_bytes
from llmtrain.data.files.downloads import Downloads
from llmtrain.data.files.extensions import extensions_of
from llmtrain.data.files.failures import has_failed
from llmtrain.data.files.file import DataFile, FileAccessError
from llmtrain.data.formats import format_for
from llmtrain.data.sources.checksums import checksum, load_checksums
from llmtrain.data.sources.discovery import DEFAULT_SPLITS
from llmtrain.data.sources.listing import MIN_FINGERPRINT_BYTES, list_files, with_fingerprint
from llmtrain.data.sources.paths import DEMO
from llmtrain.data.sources.selection import first_few
from llmtrain.data.sources.source import Source
from llmtrain.errors import UserError
from llmtrain.storage import remote_files as remote
from llmtrain.storage.redaction import has_secrets, redacted, url_identity

log = logging.getLogger(__name__)

LOG_CHECKSUM_BYTES = 1 << 30  # Log a message before computing the checksum of a file larger than this.
MAGIC_BYTES = 2  # Enough to recognise the start of a gzip, zstd, xz or bzip2 stream.
MISSING_SECRET_ADVICE = (
    "A run's config and its remote copy never store a password or a signature. "
    "If the URL had one, give the complete URL on the command line."
)

# "rewritten" means that only the timestamps differ: the size and fingerprint match, and there is no checksum.
FileStatus = Literal["repaired", "changed", "rewritten", "missing", "unreadable"]


@dataclass(frozen=True)
class SourceDiff:
    """How a source's files differ from its saved listing."""

    source: Source  # Unchanged files have their current locations. Changed files are as in the saved listing.
    # Maps a file's slot (its index in the listing) to its status and its new version, if there is one.
    changes: dict[int, tuple[FileStatus, DataFile | None]] = field(default_factory=dict)
    added: list[DataFile] = field(default_factory=list)
    # Files assumed to be copies, though not all their bytes were compared.
    unverified: list[str] = field(default_factory=list)
    # Files that a new run would skip, because they are named like another split.
    other_splits: list[str] = field(default_factory=list)

    def report(self, amended: Source, val_locations: set[str]) -> None:
        """Warn about differences that do not stop the run."""
        key = self.source.key
        if from_other_splits := sorted(set(self.other_splits) & {file.name for file in amended.files}):
            log.warning(
                f"{key}: this run reads {first_few(from_other_splits)}, whose name suggests a different split."
                f"{amended.how_to_skip(from_other_splits)}"
            )
        if self.unverified:
            log.warning(
                f"{key}: {first_few(self.unverified)} may have changed, since only sizes and sampled bytes could be "
                "compared. That is expected once after a copy, a move or a new URL."
            )
        if added := [file.name for file in self.added if file.location not in val_locations]:
            log.warning(
                f"{key}: ignoring {first_few(added)}, which the run did not start with. "
                "To train on new files, make them a source in a branch."
            )


def check_settings(role: str, saved: dict[str, Source], configs: dict[str, SourceConfig]) -> list[str]:
    """Return an error message for each fixed source setting that differs from its saved value."""
    if saved.keys() != configs.keys():
        saved_names, new_names = (" and ".join(map(repr, names)) or "none" for names in (saved, configs))
        return [f"data.{role}: the run's sources are {saved_names}, not {new_names}."]
    return [
        f"{source.key}: {key} is {getattr(source.config, key)!r} in this run, and cannot become {value!r}."
        for name, source in saved.items()
        for key, setting, value in walk(configs[name])
        if setting.metadata["kind"] == FIXED and key != "path" and value != getattr(source.config, key)
    ]


def compare_source(saved: Source, config: SourceConfig, downloads: Downloads, run_folder: Path) -> SourceDiff:
    """Compare a saved source of the run in `run_folder` with the files that `config` points to now."""
    same_path, cwd = config.path == saved.config.path, str(Path.cwd())
    saved = replace(saved, config=config)
    if not saved.stored_bytes or (same_path and remote.is_pinned(saved.files[0].location)):
        return SourceDiff(saved)
    if not same_path or saved.files[0].remote or config.path == DEMO:
        return _compare(saved if same_path else replace(saved, start_folder=cwd), config, downloads, run_folder)
    # The path is local. If it is relative, try both the current directory and the directory where it last worked.
    config_in_cwd, config_in_start_folder = _resolved_in(cwd, config), _resolved_in(saved.start_folder, config)
    if config_in_cwd == config_in_start_folder:
        return _compare(saved, config_in_start_folder, downloads, run_folder)
    diff = _compare(replace(saved, start_folder=cwd), config_in_cwd, downloads, run_folder)
    if not _problem_score(diff):
        return diff
    return min(diff, _compare(saved, config_in_start_folder, downloads, run_folder), key=_problem_score)


def _resolved_in(folder: str, config: SourceConfig) -> SourceConfig:
    paths = [str(folder / Path(path.removeprefix("file://")).expanduser()) for path in config.paths]
    return replace(config, path=paths[0] if isinstance(config.path, str) else paths)


def _problem_score(diff: SourceDiff) -> int:
    """Count the changed files. A missing file counts double, so the folder that still has the files scores lowest."""
    return sum(1 + (new is None) for status, new in diff.changes.values() if status != "repaired")


def _compare(saved: Source, config: SourceConfig, downloads: Downloads, run_folder: Path) -> SourceDiff:
    try:
        listing = list_files(config, DEFAULT_SPLITS[saved.role], downloads, saved.files)
    except remote.RefusedError as error:
        if any(map(remote.is_web, config.paths)) and not any(map(has_secrets, config.paths)):
            error.args = (f"{error} {MISSING_SECRET_ADVICE}",)
        raise
    listed_files = listing.files
    current_files = _by_saved_name(listed_files, saved)
    if len(listed_files) == len(saved.slots) == 1 and _may_be_renamed(saved.files[0], listed_files[0], config):
        current_files = {saved.files[0].name: listed_files[0]}
    checksums = load_checksums(run_folder)
    # Copying a corpus, or running `touch` or `chmod` on it, changes every file's timestamps. An edit changes only some.
    is_copy = not any(
        _has_same_metadata(file, current_files[file.name]) for file in saved.files if file.name in current_files
    )

    def classify(old: DataFile, new: DataFile | None, slot: int) -> FileStatus | Literal["same", "unverified"]:
        if new is None or (old.index and not new.index):
            return "missing"
        same_metadata = _has_same_metadata(old, new)
        if same_metadata and (new.remote or old.ctime):  # For a local file, the mtime alone is not proof.
            return "same"
        same_content = _has_same_content(old, new, checksums.get(saved.version(slot)))
        # Without an ETag, a remote file can never be checked more thoroughly than this.
        has_no_etag = new.remote and not new.stamp and not old.stamp
        if same_content or (same_content is None and (same_metadata or (has_no_etag and _same_location(old, new)))):
            return "same"
        if same_content is None and (is_copy or not _same_location(old, new)):
            return "unverified"
        if new.size and (has_failed(saved.version(slot), run_folder) or _was_truncated(old, new, saved)):
            return "repaired"
        return "rewritten" if same_content is None else "changed"

    slots, diff = list(saved.slots), SourceDiff(saved, other_splits=listing.other_splits)
    for slot, old in enumerate(saved.slots):
        if old is None or old.size == 0:  # A file that was empty at the first start is never read.
            continue
        new = current_files.pop(old.name, None)
        try:
            status = classify(old, new, slot)
            if new is None or status == "missing":
                diff.changes[slot] = "missing", None
            elif status == "same" or status == "unverified":
                slots[slot] = _relocated(old, new)
                if status == "unverified":
                    diff.unverified.append(old.name)
            else:
                diff.changes[slot] = status, _new_version(new, old)
        except remote.UnreachableError:
            raise
        except UserError:
            diff.changes[slot] = "unreadable", None
    skipped = {amendment.old.name for amendment in saved.amendments if amendment.action == "skipped"}
    added = [file for name, file in current_files.items() if file.size and name not in skipped]
    return replace(diff, source=replace(saved, files=[file for file in slots if file]), added=added)


def _by_saved_name(listed: list[DataFile], saved: Source) -> dict[str, DataFile]:
    """Index the files by their names in the saved listing. A renamed file is recognised by location, or by content."""
    files_by_name = {file.name: file for file in listed}
    saved_names = {file.name for file in (*saved.first_listing, *saved.files)}
    missing = [file for file in saved.files if file.size and file.name not in files_by_name]
    by_location = {file.location: file for file in missing}
    by_content = {(file.size, file.fingerprint, extensions_of(file.name)): file for file in missing}
    fingerprint_bytes = {file.size: file.fingerprint_bytes for file in missing if file.fingerprint}
    for new in (file for file in listed if missing and file.name not in saved_names):
        old = by_location.get(new.location)
        if not old and new.size in fingerprint_bytes:
            with suppress(FileAccessError):
                old = by_content.get(
                    (new.size, new.fingerprint_of_size(fingerprint_bytes[new.size]), extensions_of(new.name))
                )
        if old and old.name not in files_by_name:
            files_by_name[old.name] = structs.replace(files_by_name.pop(new.name), name=old.name)
    return files_by_name


def _may_be_renamed(old: DataFile, new: DataFile, config: SourceConfig) -> bool:
    """For a source with one file: whether `new` is that file renamed, and not some other file such as a test split."""
    path_names_file = unquote(remote.display_url(config.paths[0])).endswith(new.name)
    return extensions_of(new.name) == extensions_of(old.name) and (path_names_file or new.size == old.size)


def _same_location(old: DataFile, new: DataFile) -> bool:
    """Whether two files have the same location, ignoring any secrets in their URLs.

    The secrets may have been renewed, and they are redacted in a listing restored from `checkpoint.remote`.
    """
    return url_identity(new.location) == url_identity(old.location) or redacted(new.location) == old.location


def _has_same_metadata(old: DataFile, new: DataFile) -> bool:
    """Whether the size and the timestamps or ETag are unchanged. Listings in run format 1 have a ctime of 0."""
    if not new.stamp or (new.size, new.stamp) != (old.size, old.stamp):
        return False
    if old.index and not (new.index and _has_same_metadata(old.index, new.index)):
        return False
    return _same_location(old, new) if new.remote else old.ctime in (0, new.ctime)


def _has_same_content(old: DataFile, new: DataFile, known_checksum: str | None) -> bool | None:
    """Whether two files have the same content. None if no difference was found but not every byte was compared."""
    for old_part, new_part in zip(old.parts, new.parts, strict=False):
        if new_part.size != old_part.size or (
            old_part.fingerprint and new_part.fingerprint_of_size(old_part.fingerprint_bytes) != old_part.fingerprint
        ):
            return False
        has_new_etag = (
            new_part.remote
            and new_part.stamp
            and new_part.stamp != old_part.stamp
            and _same_location(old_part, new_part)
        )
        if has_new_etag and not old_part.fully_fingerprinted:  # Unlike an mtime, an ETag changes with the content.
            return False
    if old.fully_fingerprinted:
        return True
    if not known_checksum or new.remote:
        return None
    if new.size > LOG_CHECKSUM_BYTES:
        log.info(f"Computing the checksum of {new}, whose timestamps have changed.")
    return checksum(new) == known_checksum


def _relocated(old: DataFile, new: DataFile) -> DataFile:
    """The saved entry `old`, with the location and timestamps of `new`."""
    index = _relocated(old.index, new.index) if old.index and new.index else None
    file = structs.replace(
        old, name=new.name, location=new.location, stamp=new.stamp, ctime=new.ctime, copy=new.copy, index=index
    )
    # A remote file's fingerprint may be recomputed whenever the file is opened, so it should cover few bytes. If a
    # local file has become remote, use the fingerprint of `new`, which covers fewer bytes than the saved one.
    if new.remote:
        return (
            file
            if old.remote
            else structs.replace(file, fingerprint=new.fingerprint, fingerprint_bytes=new.fingerprint_bytes)
        )
    # In a large remote source, a file may have no fingerprint. A local file needs one.
    return file if file.fingerprint else with_fingerprint(file, MIN_FINGERPRINT_BYTES)


def _new_version(new: DataFile, old: DataFile) -> DataFile:
    """Add the fingerprint and the decompressor memory that a new run would have recorded for `new`."""
    if new.remote:
        return structs.replace(new, decompressor_bytes=old.decompressor_bytes)
    return with_decompressor_bytes([with_fingerprint(new, old.fingerprint_bytes or MIN_FINGERPRINT_BYTES)])[0]


def _was_truncated(old: DataFile, new: DataFile, source: Source) -> bool:
    """Whether `old` was a prefix of `new` that ended in the middle of a record. Appending records is not a repair."""
    if new.size <= old.size or not old.fingerprint:
        return False
    if structs.replace(new, size=old.size).compute_fingerprint(old.fingerprint_bytes) != old.fingerprint:
        return False
    with new.open_stored(request_bytes=1) as stored:
        magic = stored.read(MAGIC_BYTES)
        stored.seek(old.size - 1)
        last_old_byte, first_new_bytes = stored.read(1), stored.read(MAGIC_BYTES)
    if new.compression:
        return first_new_bytes != magic  # If a new compressed stream starts where `old` ended, data was appended.
    format = format_for(new, source.options)
    return format in ("parquet", "arrow") or (format == "json" and last_old_byte not in b"\n}]")
