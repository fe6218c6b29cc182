"""Decide whether a run may continue after its data files have changed.

The listing is the run's saved list of data files. Each accepted change is recorded in it as an amendment. Repairing a
corrupt or truncated file is always accepted. Any other change needs `data.skip_files` or `data.accept_changes`.
"""

import os
from dataclasses import replace
from pathlib import Path

from llmtrain.config.changes import FileChange
from llmtrain.config.data import DataConfig
from llmtrain.data.corpus.compare import FileStatus, SourceDiff
from llmtrain.data.files.file import DataFile
from llmtrain.data.sources.listing import with_fingerprints
from llmtrain.data.sources.selection import first_few
from llmtrain.data.sources.source import FileAction, Source
from llmtrain.data.token_cache import key_of
from llmtrain.errors import UserError
from llmtrain.storage import remote_files as remote

ACTIONS: dict[FileStatus, FileAction] = {
    "repaired": "repaired",
    "changed": "edited",
    "rewritten": "edited",
    "missing": "removed",
    "unreadable": "removed",
}
HEADINGS: dict[FileStatus, str] = {
    "changed": "changed",
    "rewritten": "rewritten with the same size",
    "missing": "missing",
    "unreadable": "unreadable",
}
RESTORE_ADVICE = (
    "Restore them, or correct the path if they have moved. For a new run on other data, set another run.dir."
)


def amend(diffs: list[SourceDiff], data: DataConfig) -> tuple[list[Source], list[FileChange]]:
    """Return the amended sources and the newly accepted changes. Raise an error for any change that is not accepted."""
    slots_to_skip = _slots_to_skip([diff.source for diff in diffs], data)
    train_locations = {file.location for diff in diffs if diff.source.role == "train" for file in diff.source.files}
    sources, changes, unaccepted = [], [], []
    for diff in diffs:
        source, skipped_slots = diff.source, slots_to_skip[diff.source.key]
        actions: dict[int, tuple[FileAction, DataFile | None]] = {
            slot: (ACTIONS[status], new) for slot, (status, new) in diff.changes.items()
        }
        amended = source.amended(actions | dict.fromkeys(skipped_slots, ("skipped", None)))
        changes += [
            FileChange(source.key, new.old.name, new.action) for new in amended.amendments[len(source.amendments) :]
        ]
        if source.role == "val" and (actions or skipped_slots) and not amended.stored_bytes:
            # No validation text is left. The data position does not refer to validation files, so newly added files can
            # replace them.
            replacements = [file for file in diff.added if file.location not in train_locations]
            amended = replace(amended, files=[*amended.files, *with_fingerprints(replacements)])
        sources.append(amended)
        needs_consent = {
            slot: change
            for slot, change in diff.changes.items()
            if change[0] != "repaired" and slot not in skipped_slots
        }
        if needs_consent:
            unaccepted.append(replace(diff, changes=needs_consent))
    _check_text_remains(sources, unaccepted)
    if unaccepted and data.accept_changes != (code := _acceptance_code(unaccepted)):
        raise UserError(
            f"{_describe(unaccepted)}\n{RESTORE_ADVICE} "
            f"To continue with the files as they are now, add data.accept_changes={code}"
        )
    val_locations = {file.location for source in sources if source.role == "val" for file in source.files}
    sources = with_skip_advice(sources, data)
    for diff, source in zip(diffs, sources, strict=True):
        diff.report(source, val_locations)
    return sources, changes


def with_skip_advice(sources: list[Source], data: DataConfig) -> list[Source]:
    """Enable the `data.skip_files` hint in each source's errors, unless skipping would leave nothing to read."""

    def can_skip(source: Source) -> bool:
        return len(source.files) > 1 or any(
            other is not source and other.role == source.role and _is_in_use(other) for other in sources
        )

    return [replace(source, skip_files=_skip_entries(data) if can_skip(source) else None) for source in sources]


def _skip_entries(data: DataConfig) -> tuple[str, ...]:
    return (data.skip_files,) if isinstance(data.skip_files, str) else tuple(data.skip_files or ())


def _slots_to_skip(sources: list[Source], data: DataConfig) -> dict[str, list[int]]:
    """Return the slots (indices in the listing) of the files in `data.skip_files`, by source key.

    Each entry of the setting is `SOURCE:NAME`, a unique file name, or a path.
    """
    skipped: dict[str, list[int]] = {source.key: [] for source in sources}
    labels = {source.label for source in sources}
    for entry in _skip_entries(data):
        label, _, name = entry.partition(":")
        path = entry if remote.is_url(entry) else os.path.realpath(Path(entry).expanduser())
        matches = [
            (source, slot)
            for source in sources
            for slot, file in enumerate(_latest_versions(source))
            # An unknown SOURCE matches every source, because the source may have been renamed in a branch run.
            if (file.name == name and (label == source.label or label not in labels))
            or file.name == entry
            or _is_at(file, path)
        ]
        if not matches:
            raise UserError(
                f"data.skip_files: the run has no file {remote.display_url(entry)}. Correct it, or leave it out."
            )
        files = [(source, slot, current) for source, slot in matches if (current := source.slots[slot])]
        if len({file.location for _, _, file in files}) > 1:
            choices = " or ".join(f"{source.label}:{file.name}" for source, _, file in files)
            raise UserError(f"data.skip_files: several sources have {entry}. Write {choices}.")
        for source, slot, _ in files:
            skipped[source.key].append(slot)
    return skipped


def _latest_versions(source: Source) -> list[DataFile]:
    """The latest version of each file. For a removed or skipped file, the version that was first listed."""
    return [current or first for current, first in zip(source.slots, source.first_listing, strict=True)]


def _is_at(file: DataFile, path: str) -> bool:
    base_name = path.partition("?")[0].rpartition("/")[2]
    # A cheap check first, since resolving a million paths is slow.
    if not file.name.endswith(base_name) and not file.location.endswith(base_name):
        return False
    return path in (
        file.location,
        remote.display_url(file.location) if file.remote else os.path.realpath(file.location),
    )


def _is_in_use(source: Source) -> bool:
    return source.stored_bytes > 0 and (source.role == "val" or source.config.weight > 0)


def _check_text_remains(sources: list[Source], unaccepted: list[SourceDiff]) -> None:
    for role, verb in (("train", "train"), ("val", "validate")):
        role_sources = [source for source in sources if source.role == role]
        if any(source.amendments for source in role_sources) and not any(map(_is_in_use, role_sources)):
            if changed := [diff for diff in unaccepted if diff.source.role == role]:
                alternative = f" Or point data.{role} at other text." if role == "val" else ""
                raise UserError(
                    f"{_describe(changed)}\nThat leaves nothing to {verb} on. {RESTORE_ADVICE}{alternative}"
                )
            raise UserError(f"data.{role}: with its files skipped or removed, nothing is left to {verb} on.")


def _describe(unaccepted: list[SourceDiff]) -> str:
    lines = []
    for diff in unaccepted:
        names: dict[str, list[str]] = {}
        for slot, (status, _) in diff.changes.items():
            names.setdefault(HEADINGS[status], []).append(diff.source.first_listing[slot].name)
        summary = "; ".join(
            f"{heading}: {first_few(names[heading], 10)}" for heading in HEADINGS.values() if heading in names
        )
        lines.append(f"{diff.source.key}: these files differ from those that the run has used ({summary}).")
    return "\n".join(lines)


def _acceptance_code(unaccepted: list[SourceDiff]) -> str:
    """The value of `data.accept_changes` that accepts these changes.

    It contains a hash of the changes, so that a value left in a script does not accept later changes.
    """

    def content(file: DataFile) -> list[object]:
        """Identify a file's content. Local timestamps are left out, since each job may copy the corpus to its node."""
        return [(part.size, part.fingerprint, part.remote and part.stamp) for part in file.parts]

    changes = [
        (diff.source.version(slot), diff.source.first_listing[slot].name, new and content(new))
        for diff in unaccepted
        for slot, (_, new) in diff.changes.items()
    ]
    return f"{len(changes)}-file{'s' * (len(changes) > 1)}-{key_of(changes)[:10]}"
