"""Decide which changes to a run's files are accepted: repairs, `data.skip_files` and `data.accept_changes`."""

import os
from dataclasses import replace
from pathlib import Path

from llmtrain.config.changes import FileChange
from llmtrain.config.data import DataConfig
from llmtrain.data.cache import key_of
from llmtrain.data.corpus.resume import Finding, Found
from llmtrain.data.files.file import DataFile
from llmtrain.data.sources.listing import with_samples
from llmtrain.data.sources.selection import some
from llmtrain.data.sources.source import FileAction, Source
from llmtrain.errors import UserError
from llmtrain.storage import remote_files as remote

ACTIONS: dict[Finding, FileAction] = {
    "repaired": "repaired",
    "changed": "edited",
    "rewritten": "edited",
    "missing": "removed",
    "unreadable": "removed",
}
HEADINGS: dict[Finding, str] = {
    "changed": "changed",
    "rewritten": "rewritten with the same size",
    "missing": "missing",
    "unreadable": "unreadable",
}
RESTORE = "Restore them, or correct the path if they have moved. For a new run on other data, set another run.dir."


def amend(found: list[Found], data: DataConfig) -> tuple[list[Source], list[FileChange]]:
    """The amended sources, and the new amendments. It refuses any change that the settings do not accept."""
    skipped = _named_by_skip_files([each.source for each in found], data)
    training = {file.location for each in found if each.source.role == "train" for file in each.source.files}
    sources, changes, unasked = [], [], []
    for each in found:
        source, skips = each.source, skipped[each.source.key]
        actions: dict[int, tuple[FileAction, DataFile | None]] = {
            slot: (ACTIONS[finding], new) for slot, (finding, new) in each.changes.items()
        }
        amended = source.amended(actions | dict.fromkeys(skips, ("skipped", None)))
        changes += [
            FileChange(source.key, new.old.name, new.action) for new in amended.amendments[len(source.amendments) :]
        ]
        if source.role == "val" and (actions or skips) and not amended.stored_bytes:
            # No position refers to validation files, so others can take their place.
            others = [file for file in each.added if file.location not in training]
            amended = replace(amended, files=[*amended.files, *with_samples(others)])
        sources.append(amended)
        asking = {slot: it for slot, it in each.changes.items() if it[0] != "repaired" and slot not in skips}
        unasked += [replace(each, changes=asking)] * bool(asking)
    _require_text(sources, unasked)
    if unasked and data.accept_changes != (code := _code(unasked)):
        raise UserError(
            f"{_described(unasked)}\n{RESTORE} To go on with the files as they are now, add data.accept_changes={code}"
        )
    validation = {file.location for source in sources if source.role == "val" for file in source.files}
    sources = offering_skips(sources, data)
    for each, source in zip(found, sources, strict=True):
        each.report(source, validation)
    return sources, changes


def offering_skips(sources: list[Source], data: DataConfig) -> list[Source]:
    """Let each source's errors print the value of `data.skip_files`, unless skipping would leave nothing to read."""

    def can_skip(source: Source) -> bool:
        return len(source.files) > 1 or any(
            other is not source and other.role == source.role and _is_read(other) for other in sources
        )

    return [replace(source, skip_files=_entries(data) if can_skip(source) else None) for source in sources]


def _entries(data: DataConfig) -> tuple[str, ...]:
    return (data.skip_files,) if isinstance(data.skip_files, str) else tuple(data.skip_files or ())


def _named_by_skip_files(sources: list[Source], data: DataConfig) -> dict[str, list[int]]:
    """The slots to skip, by source. An entry is `SOURCE:NAME`, a name that only one file has, or a path."""
    skipped: dict[str, list[int]] = {source.key: [] for source in sources}
    labels = {source.label for source in sources}
    for entry in _entries(data):
        label, _, name = entry.partition(":")
        path = entry if remote.is_url(entry) else os.path.realpath(Path(entry).expanduser())
        matches = [
            (source, slot)
            for source in sources
            for slot, file in enumerate(map(_latest, source.slots, source.first_listing))
            # A branch may have renamed the source.
            if (file.name == name and (label == source.label or label not in labels))
            or file.name == entry
            or _is_at(file, path)
        ]
        if not matches:
            raise UserError(f"data.skip_files: the run has no file {remote.shown(entry)}. Correct it, or leave it out.")
        files = [(source, slot, now) for source, slot in matches if (now := source.slots[slot])]
        if len({file.location for _, _, file in files}) > 1:
            choices = " or ".join(f"{source.label}:{file.name}" for source, _, file in files)
            raise UserError(f"data.skip_files: several sources have {entry}. Write {choices}.")
        for source, slot, _ in files:
            skipped[source.key].append(slot)
    return skipped


def _latest(now: DataFile | None, first: DataFile) -> DataFile:
    return now or first


def _is_at(file: DataFile, path: str) -> bool:
    base = path.partition("?")[0].rpartition("/")[2]
    if not file.name.endswith(base) and not file.location.endswith(base):  # Resolving a million paths would be slow.
        return False
    return path in (file.location, remote.shown(file.location) if file.remote else os.path.realpath(file.location))


def _is_read(source: Source) -> bool:
    return source.stored_bytes > 0 and (source.role == "val" or source.config.weight > 0)


def _require_text(sources: list[Source], unasked: list[Found]) -> None:
    for role, use in (("train", "train"), ("val", "validate")):
        own = [source for source in sources if source.role == role]
        if any(source.amendments for source in own) and not any(map(_is_read, own)):
            if changed := [each for each in unasked if each.source.role == role]:
                other = f" Or give data.{role} other text." * (role == "val")
                raise UserError(f"{_described(changed)}\nThat leaves nothing to {use} on. {RESTORE}{other}")
            raise UserError(f"data.{role}: with its files skipped or removed, nothing is left to {use} on.")


def _described(unasked: list[Found]) -> str:
    lines = []
    for each in unasked:
        names: dict[str, list[str]] = {}
        for slot, (finding, _) in each.changes.items():
            names.setdefault(HEADINGS[finding], []).append(each.source.first_listing[slot].name)
        lists = "; ".join(f"{heading}: {some(names[heading], 10)}" for heading in HEADINGS.values() if heading in names)
        lines.append(f"{each.source.key}: these files differ from those that the run has used ({lists}).")
    return "\n".join(lines)


def _code(unasked: list[Found]) -> str:
    """Names these very changes, so that a value that stays in a script accepts no later ones."""

    def content(file: DataFile) -> list[object]:
        """Without local times, since each job may copy the corpus to its own disk."""
        return [(part.size, part.sample, part.remote and part.stamp) for part in file.parts]

    changes = [
        (each.source.version(slot), each.source.first_listing[slot].name, new and content(new))
        for each in unasked
        for slot, (_, new) in each.changes.items()
    ]
    return f"{len(changes)}-file{'s' * (len(changes) > 1)}-{key_of(changes)[:10]}"
