"""Set up the corpus of a branch, which is a new run that starts from a checkpoint of a parent run.

Sources that the parent also has resume from the parent's data position. New sources start from the beginning.
"""

import json
import logging
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from llmtrain.config.data import DataConfig, SourceConfig
from llmtrain.data.corpus.amend import amend
from llmtrain.data.corpus.compare import SourceDiff, check_settings, compare_source
from llmtrain.data.corpus.held_out import HeldOut, choose_held_out, refresh_held_out
from llmtrain.data.corpus.pin import Corpus, by_name, load_corpus, newly_listed, save_corpus, with_start_time
from llmtrain.data.corpus.read_json import read_run_json
from llmtrain.data.files.downloads import Downloads
from llmtrain.data.files.file import DataFile
from llmtrain.data.reading.chunk_reader import ChunkLocation
from llmtrain.data.reading.sample import cached_scan
from llmtrain.data.sources.discovery import discover, list_sources, source_configs, source_key, validation_files_in
from llmtrain.data.sources.selection import first_few
from llmtrain.data.sources.source import Source, prefix_errors
from llmtrain.data.token_cache import TokenCache, cache_root
from llmtrain.errors import UserError
from llmtrain.storage.atomic import write_atomically
from llmtrain.storage.redaction import redacted, url_identity
from llmtrain.storage.remote_files import UnreachableError

log = logging.getLogger(__name__)

ORIGINS_FILE = "data-origins.json"  # Maps the name of each resumed source to its name in the parent run.
# A source at a new path counts as the parent's source if enough of its bytes are unchanged and few enough are added.
MIN_UNCHANGED_FRACTION = 0.25
MAX_ADDED_FRACTION = 0.1

MAX_CHANCE_OVERLAP = 0.01  # Even unrelated sources share a few documents, such as licences.


def pin_branch(data: DataConfig, folder: Path, parent_folder: Path) -> Corpus:
    """List a branch's data files and save the listing in its run folder, as `pin_corpus` does for other runs.

    A source shared with the parent keeps the parent's listing and held-out documents, because the data position depends
    on both.
    """
    parent, configs = load_corpus(data, parent_folder), source_configs(data, "train")
    diffs, origins = _match_parent_sources(configs, parent, Downloads(cache_root(data, folder)), parent_folder)
    new_configs = {name: config for name, config in configs.items() if name not in diffs}
    new_sources, val = (
        discover(replace(data, train=new_configs), folder) if new_configs else ({}, list_sources(data, "val", folder))
    )
    diffs |= {name: newly_listed(source) for name, source in new_sources.items()}
    val_diffs = [newly_listed(_without_skipped(source, parent)) for source in val.values()]
    sources, changes = amend([*(diffs[name] for name in configs), *val_diffs], data)
    sources = with_start_time(sources)
    corpus = Corpus.of(sources, {}, 0, TokenCache(data, folder), changes)

    candidates_by_source, text_bytes = choose_held_out(corpus.train, corpus.val)
    held_out, train = {}, by_name(sources, "train")
    for name, source in train.items():
        candidates = candidates_by_source.get(name, HeldOut())
        if name in origins:
            held_out[name] = parent.held_out[origins[name]]
            if shared_files := sorted(validation_files_in(source, corpus.val)):
                log.warning(
                    f"data.val includes {first_few(shared_files)}, which the parent run trains on, "
                    "so the model may have seen it."
                )
        else:
            held_out[name] = _unseen_by_parent(candidates, source, parent) if candidates.hashes.size else candidates
        if not val and name in candidates_by_source and not held_out[name].hashes.size:
            raise UserError(
                f"data.val: the parent trained on all of {source.key}, so none of it can be held out. "
                "Give the branch validation text, such as the parent's."
            )
        log.info(
            f"{source.key}: {'resumes where the parent left off' if name in origins else 'is new in this branch'}."
        )
    corpus = replace(corpus, held_out=refresh_held_out(held_out, train), text_bytes=text_bytes)
    write_atomically(folder / ORIGINS_FILE, json.dumps(origins).encode())
    save_corpus(corpus, folder, is_new=True)
    return corpus


def position_for_branch(position: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Translate the parent's data position to the source names of the branch that `pin_branch` set up in `folder`."""
    origins = read_run_json(folder / ORIGINS_FILE)
    return position | {
        key: {name: position[key][parent_name] for name, parent_name in origins.items() if parent_name in position[key]}
        for key in ("shares", "drawn", "cursors")
    }


def _match_parent_sources(
    configs: dict[str, SourceConfig], parent: Corpus, downloads: Downloads, parent_folder: Path
) -> tuple[dict[str, SourceDiff], dict[str, str]]:
    """Match the branch's sources with the parent's sources, which may have been at other paths.

    Return two dicts, both keyed by the name in the branch: each matched source's diff, and its name in the parent.
    """
    old_sources = by_name(parent.sources, "train").values()
    pairs = [
        (name, old)
        for name, config in configs.items()
        for old in old_sources
        if not check_settings("train", {"": old}, {"": config})
    ]
    # Match by path first, then by name.
    pairs.sort(key=lambda pair: (not _same_path(pair[1], configs[pair[0]]), pair[0] != pair[1].name))
    diffs, origins = dict[str, SourceDiff](), dict[str, str]()
    for name, old in pairs:
        if name in origins or old.name in origins.values():
            continue
        key = source_key("train", name)
        # A source at the same path always matches, however much its files changed. Treating it as a new source would
        # repeat text that the parent has trained on.
        compare = compare_source if _same_path(old, configs[name]) else _compare_moved
        with prefix_errors(key):
            diff = compare(old, configs[name], downloads, parent_folder)
        if diff:
            diffs[name] = replace(diff, source=replace(diff.source, name=name, key=key))
            origins[name] = old.name
    return diffs, origins


def _same_path(old: Source, config: SourceConfig) -> bool:
    old_paths, new_paths = old.config.paths, config.paths
    return list(map(url_identity, old_paths)) == list(map(url_identity, new_paths)) or old_paths == redacted(new_paths)


def _compare_moved(old: Source, config: SourceConfig, downloads: Downloads, parent_folder: Path) -> SourceDiff | None:
    """Compare a parent's source with the files at a new path. None if they differ too much to be the same source."""
    try:
        diff = compare_source(old, config, downloads, parent_folder)
    except UnreachableError:
        raise
    except UserError:  # The same error is reported when the path is listed as a new source.
        return None
    changed_files = [
        file
        for slot, (status, new) in diff.changes.items()
        if (file := old.slots[slot]) and not (status == "repaired" and new and new.name == file.name)
    ]
    unchanged_bytes = old.stored_bytes - sum(file.size for file in changed_files)
    # A resumed source ignores added files, but the user probably gave this path in order to train on them. So if too
    # much was added, treat the path as a new source.
    added_bytes = sum(file.size for file in diff.added)
    if added_bytes > (0 if len(config.paths) > len(old.config.paths) else MAX_ADDED_FRACTION * unchanged_bytes):
        return None
    return diff if unchanged_bytes > 0 and unchanged_bytes >= MIN_UNCHANGED_FRACTION * old.stored_bytes else None


def _unseen_by_parent(held_out: HeldOut, source: Source, parent: Corpus) -> HeldOut:
    """For a new source, choose validation documents that the parent never trained on.

    The source may contain the parent's files under new names, or the parent's text in new files.
    """
    scanned = cached_scan(source)
    for name, old in by_name(parent.sources, "train").items():
        parent_held_out, shared_files = parent.held_out[name], _shared_files(source, old)
        matches = scanned.find(parent_held_out.hashes)
        max_chance_matches = MAX_CHANCE_OVERLAP * min(len(scanned.seen_hashes), len(parent_held_out.hashes))
        if not shared_files and len(matches) <= max_chance_matches:
            continue
        unseen = {
            hash_: location
            for hash_, location in held_out.locations.items()
            if shared_files and location and location.file not in shared_files
        }
        if 2 * len(unseen) < len(held_out.locations):  # Too few are left, so use the parent's held-out documents.
            locations: dict[int, ChunkLocation | None] = {
                hash_: matches[hash_] for hash_ in parent_held_out.locations if hash_ in matches
            }
            return replace(
                parent_held_out, locations=locations or dict.fromkeys(parent_held_out.locations), versions={}
            )
        held_out = replace(held_out, locations=dict(unseen))
    return held_out


def _shared_files(source: Source, old: Source) -> set[str]:
    """The names of the files that are in both sources.

    Files are matched by content. If at least one file matches that way, files with the same base name match too.
    """
    fingerprint_bytes_by_size = {file.size: file.fingerprint_bytes for file in old.files}
    old_identities = {(file.size, file.fingerprint or file.stamp) for file in old.files}

    def is_copy(file: DataFile) -> bool:
        fingerprint_bytes = fingerprint_bytes_by_size.get(file.size)
        identity = file.fingerprint_of_size(fingerprint_bytes) if fingerprint_bytes else file.stamp
        return (file.size, identity) in old_identities

    copies = {file.name for file in source.files if file.size and is_copy(file)}
    old_base_names = {PurePath(file.name).name for file in old.first_listing} if copies else set()
    return copies | {file.name for file in source.files if PurePath(file.name).name in old_base_names}


def _without_skipped(source: Source, parent: Corpus) -> Source:
    """Skip the validation files that the parent skipped. A branch lists its validation files from scratch."""
    parent_sources = [old for old in by_name(parent.sources, "val").values() if _same_path(old, source.config)]
    skipped = {
        amendment.old.name for old in parent_sources for amendment in old.amendments if amendment.action == "skipped"
    }
    return source.amended({slot: ("skipped", None) for slot, file in enumerate(source.files) if file.name in skipped})
