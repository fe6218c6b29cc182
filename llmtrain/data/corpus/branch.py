"""The corpus of a branch: a source that its parent read resumes where it was, and any other starts at its beginning."""

import json
import logging
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from llmtrain.config.data import DataConfig, SourceConfig
from llmtrain.data.cache import Cache, cache_root
from llmtrain.data.corpus.amend import amend
from llmtrain.data.corpus.corpus import Corpus, as_listed_now, by_name, keep_corpus, load_corpus, with_listing_times
from llmtrain.data.corpus.resume import Found, check_settings, find_again
from llmtrain.data.corpus.stored import read_stored
from llmtrain.data.files.downloads import Downloads
from llmtrain.data.files.file import DataFile
from llmtrain.data.sources.discovery import discover, list_sources, source_configs, source_key, validation_files_in
from llmtrain.data.sources.selection import some
from llmtrain.data.sources.source import Source, blaming
from llmtrain.data.stream.reading import Location
from llmtrain.data.validation.holdout import HeldOut, choose_held_out, refresh_held_out
from llmtrain.data.validation.sample import usual_scan
from llmtrain.errors import UserError
from llmtrain.storage.atomic import write_atomically
from llmtrain.storage.redaction import redacted, url_identity
from llmtrain.storage.remote_files import UnreachableError

log = logging.getLogger(__name__)

ORIGINS_FILE = "data-origins.json"  # For each source that resumes, its name in the parent.
MIN_SAME_SHARE = 0.25  # A source at another path is the parent's if this share of its bytes is there unchanged.
MAX_ADDED_SHARE = 0.1  # And if other files there add no more than this share.
MAX_CHANCE_SHARE = 0.01  # Unrelated sources have a few documents in common, such as licences.


def pin_branch(data: DataConfig, folder: Path, parent_folder: Path) -> Corpus:
    """As `pin_corpus`, but the parent's sources keep its listing and its held-out text, which their cursors need."""
    parent, configs = load_corpus(data, parent_folder), source_configs(data, "train")
    found, origins = _inherited(configs, parent, Downloads(cache_root(data, folder)), parent_folder)
    others = {name: config for name, config in configs.items() if name not in found}
    new, val = discover(replace(data, train=others), folder) if others else ({}, list_sources(data, "val", folder))
    found |= {name: as_listed_now(source) for name, source in new.items()}
    validation = [as_listed_now(_without_skipped(source, parent)) for source in val.values()]
    sources, changes = amend([*(found[name] for name in configs), *validation], data)
    sources = with_listing_times(sources)
    corpus = Corpus.of(sources, {}, 0, Cache(data, folder), changes)

    chosen, text_bytes = choose_held_out(corpus.train, corpus.val)
    held_out, train = {}, by_name(sources, "train")
    for name, source in train.items():
        own = chosen.get(name, HeldOut())
        if name in origins:
            held_out[name] = parent.held_out[origins[name]]
            if shared := sorted(validation_files_in(source, corpus.val)):
                log.warning(f"data.val has {some(shared)}, which the parent trains on, so it is not unseen text.")
        else:
            held_out[name] = _unseen(own, source, parent) if own.hashes.size else own
        if not val and name in chosen and not held_out[name].hashes.size:
            raise UserError(
                f"data.val: the parent trained on all of {source.key}, so none of it can be held out. "
                "Give the branch validation text, such as the parent's."
            )
        log.info(f"{source.key}: {'resumes where the parent was' if name in origins else 'is new in this branch'}.")
    corpus = replace(corpus, held_out=refresh_held_out(held_out, train), text_bytes=text_bytes)
    write_atomically(folder / ORIGINS_FILE, json.dumps(origins).encode())
    keep_corpus(corpus, folder, anew=True)
    return corpus


def carried_over(position: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The parent's position, under the names of the branch that `pin_branch` made in this folder."""
    origins = read_stored(folder / ORIGINS_FILE)
    return position | {
        part: {name: position[part][old] for name, old in origins.items() if old in position[part]}
        for part in ("shares", "drawn", "cursors")
    }


def _inherited(
    configs: dict[str, SourceConfig], parent: Corpus, downloads: Downloads, parent_folder: Path
) -> tuple[dict[str, Found], dict[str, str]]:
    """The parent's sources that the branch has too, here or moved, and their names in the parent."""
    old_sources = by_name(parent.sources, "train").values()
    pairs = [
        (name, old)
        for name, config in configs.items()
        for old in old_sources
        if not check_settings("train", {"": old}, {"": config})
    ]
    found, origins = dict[str, Found](), dict[str, str]()
    for name, old in sorted(
        pairs, key=lambda pair: (not _same_path(pair[1], configs[pair[0]]), pair[0] != pair[1].name)
    ):
        if name in origins or old.name in origins.values():
            continue
        # At the same path, changed files need a decision, and do not make a new source that repeats the old text.
        key, find = source_key("train", name), find_again if _same_path(old, configs[name]) else _moved
        with blaming(key):
            same = find(old, configs[name], downloads, parent_folder)
        if same:
            found[name], origins[name] = replace(same, source=replace(same.source, name=name, key=key)), old.name
    return found, origins


def _same_path(old: Source, config: SourceConfig) -> bool:
    before, now = old.config.paths, config.paths
    return list(map(url_identity, before)) == list(map(url_identity, now)) or before == redacted(now)


def _moved(old: Source, config: SourceConfig, downloads: Downloads, parent_folder: Path) -> Found | None:
    try:
        found = find_again(old, config, downloads, parent_folder)
    except UnreachableError:
        raise
    except UserError:  # Listing it as a new source says what is wrong.
        return None
    differing = [
        file
        for slot, (finding, new) in found.changes.items()
        if (file := old.slots[slot]) and not (finding == "repaired" and new and new.name == file.name)
    ]
    same_bytes = old.stored_bytes - sum(file.size for file in differing)
    # The parent's source would ignore added files, and the user gave this path to have them read.
    added_bytes = sum(file.size for file in found.added)
    if added_bytes > (0 if len(config.paths) > len(old.config.paths) else MAX_ADDED_SHARE * same_bytes):
        return None
    return found if same_bytes > 0 and same_bytes >= MIN_SAME_SHARE * old.stored_bytes else None


def _unseen(own: HeldOut, source: Source, parent: Corpus) -> HeldOut:
    """What a new source can validate on. It may have the parent's files under other names, or its text in new files."""
    scanned = usual_scan(source)
    for name, old in by_name(parent.sources, "train").items():
        theirs, shared = parent.held_out[name], _shared_files(source, old)
        here = scanned.find(theirs.hashes)
        if not shared and len(here) <= MAX_CHANCE_SHARE * min(len(scanned.seen_hashes), len(theirs.hashes)):
            continue
        fresh = {hash_: at for hash_, at in own.locations.items() if shared and at and at.file not in shared}
        if 2 * len(fresh) < len(own.locations):
            located: dict[int, Location | None] = {hash_: here[hash_] for hash_ in theirs.locations if hash_ in here}
            return replace(theirs, locations=located or dict.fromkeys(theirs.locations), versions={})
        own = replace(own, locations=dict(fresh))
    return own


def _shared_files(source: Source, old: Source) -> set[str]:
    """The names of the source's files that `old` has too. If there are any, one with the same base name counts."""
    sampled_as = {file.size: file.sample_bytes for file in old.files}
    known = {(file.size, file.sample or file.stamp) for file in old.files}

    def is_copy(file: DataFile) -> bool:
        sample_bytes = sampled_as.get(file.size)
        return (file.size, file.sample_of(sample_bytes) if sample_bytes else file.stamp) in known

    copies = {file.name for file in source.files if file.size and is_copy(file)}
    names = {PurePath(file.name).name for file in old.first_listing} if copies else set()
    return copies | {file.name for file in source.files if PurePath(file.name).name in names}


def _without_skipped(source: Source, parent: Corpus) -> Source:
    """Validation files are listed anew, but those that the parent skipped stay out."""
    same = [old for old in by_name(parent.sources, "val").values() if _same_path(old, source.config)]
    skipped = {each.old.name for old in same for each in old.amendments if each.action == "skipped"}
    return source.amended({slot: ("skipped", None) for slot, file in enumerate(source.files) if file.name in skipped})
