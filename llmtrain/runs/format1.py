"""Support for run folders in format 1, which llmtrain wrote up to version 0.3.1.

Each function converts one part of such a run to the current format in memory, and leaves a newer run unchanged. The
first job that trains the run writes the result back as format 2. `lineage.py` explains histories.
"""

import json
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec.structs import replace

from llmtrain.config.resume import Settings, to_saved
from llmtrain.config.schema import LENGTH_KEYS, Config, TrainConfig
from llmtrain.recipe import total_steps
from llmtrain.runs.identity import FORMAT, IDENTITY_FILE, Identity, Location, short_digest
from llmtrain.runs.lineage import History, Lineage, Reason, Request, SetAside, root_id
from llmtrain.storage.atomic import write_atomically

# These settings affect the results, but format 1 left them out of checkpoints and automatic names.
UNRECORDED_SETTINGS = ("train.precision", "parallel.fp8", "guard.")
# Format 1 uploaded the held-out text to the remote. Format 2 uploads only the documents' locations.
HELD_OUT_TEXT, HELD_OUT_LOCATIONS = "data-held-out.json", "data-held-out-locations.json"

ReadFile = Callable[[str], bytes]  # Reads a file by its relative path, from a local folder or a remote.


class _Journal(msgspec.Struct):
    """`journal.json`, which `lineage.json` replaced."""

    rollbacks: list[dict[str, Any]] = []
    from_step: int | None = None


def migrate_identity(identity: Identity, folder: Path) -> Identity:
    """Add a location. Format 1 recorded only the name of the folder that last uploaded the run."""
    if identity.format > 1:
        return identity
    location = Location("", str(folder.resolve().parent / (identity.name or folder.resolve().name)), 0)
    return replace(identity, format=FORMAT, place=location, named_with=identity.source)


def migrate_state(state: dict[str, Any]) -> dict[str, Any]:
    """Add the history id, and the divergence guard's last good step, to the `state` of an old manifest."""
    train = {"history": {"sound": state["train"]["step"]}} | state["train"]
    return {"history": root_id(state["run_id"])} | state | {"train": train}


def migrate_settings(saved: Settings, lineage: Lineage) -> Settings:
    """Add the `UNRECORDED_SETTINGS` to a checkpoint's settings. `rebuild_lineage` took them from `config.yaml`."""
    return _unrecorded(lineage.root.settings) | saved


def rebuild_lineage(run_id: str, newest: dict[str, Any] | None, read: ReadFile) -> Lineage:
    """Build a lineage for a run that has no `lineage.json`, because it is in format 1 or has lost the file.

    `newest` is the `state` in the newest checkpoint's manifest. `read` must return empty bytes for a missing file.
    """
    journal = _Journal()
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        journal = msgspec.json.decode(read("journal.json"), type=_Journal)
    state = newest or {"settings": {}, "train": {"step": 0}}
    step, completed_rollbacks = state["train"]["step"], state["train"].get("history", {}).get("rollbacks", [])
    settings = state["settings"] and _unrecorded_in_yaml(read("config.yaml")) | state["settings"]
    root = History(id=root_id(run_id), settings=settings, steps=state.get("steps"))
    current = replace(root, rollbacks=tuple(journal.rollbacks), amendments=state["train"].get("amendments", 0))
    rollback_step = min((rollback["to"] for rollback in journal.rollbacks[len(completed_rollbacks) :]), default=step)
    if rollback_step >= step:
        return replace(Lineage.starting_with(current), last_request=Request(journal.from_step))
    # The job was killed after it recorded a rollback, but before it deleted the later checkpoints.
    current = replace(
        current, id=root_id(run_id[::-1]), parent=root.id if rollback_step else None, fork_step=rollback_step
    )
    lineage = Lineage.starting_with(root).switched(current, step, SetAside(Reason.ROLLED_BACK, (step,)))
    return replace(lineage, last_request=Request(journal.from_step))


def has_saved(events: Iterable[dict[str, Any]]) -> bool:
    """Whether the events show a save that no rollback to step 0 has undone. Format 1 had no `has-saved` file."""
    targets = [event.get("to") for event in events if event.get("event") in ("save", "rollback")]
    return targets[-1:] not in ([], [0])


def run_length(folder: Path, step: int, tokens: int) -> int | None:
    """The total number of steps, which the earliest versions did not record in their start events."""
    with suppress(OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
        train = yaml.safe_load((folder / "config.yaml").read_bytes())["train"]
        config = Config(train=TrainConfig(**{key: train[key] for key in (*LENGTH_KEYS, "batch_tokens")}))
        epoch_tokens = json.loads((folder / "data-tokens.json").read_bytes())["tokens"]
        return total_steps(config, sum(epoch_tokens.values()), step, tokens)
    return None


def restore_held_out_text(text: bytes, folder: Path) -> None:
    """Save the held-out text downloaded from a remote. `text` is empty unless the remote is in format 1."""
    if text:
        write_atomically(folder / HELD_OUT_TEXT, text, private=True)


def obsolete_at_remote(names: Collection[str]) -> list[str]:
    """The files on a remote that can be deleted, because their format 2 replacements have been uploaded."""
    return [HELD_OUT_TEXT] if HELD_OUT_TEXT in names and HELD_OUT_LOCATIONS in names else []


@dataclass(frozen=True)
class OldName:
    """Finds a run by its automatic name in format 1, which also included a hash of llmtrain's source code."""

    config: Config
    prefix: str  # The name without its last hash.
    changeable: Settings  # The changeable settings that differ from their defaults.

    def find_in(self, runs: Path) -> str | None:
        # In a sweep over a setting that the name did not cover, each job had a subfolder.
        patterns = ("-*", *(f"-*/*{key}*=*" for key in UNRECORDED_SETTINGS))
        folders = [folder for pattern in patterns for folder in runs.glob(self.prefix + pattern)]
        folders.sort(key=lambda folder: folder.stat().st_mtime, reverse=True)
        names = [str(folder.relative_to(runs)) for folder in folders]
        return self.find_among(names, lambda name: (runs / name).read_bytes())

    def find_among(self, names: Iterable[str], read: ReadFile) -> str | None:
        if self.config.run.plugins:
            return None
        hashed_settings = {
            key: value for key, value in self.changeable.items() if not key.startswith(UNRECORDED_SETTINGS)
        }
        unrecorded = _unrecorded(to_saved(self.config))
        for name in (name for name in names if name.startswith(self.prefix)):
            with suppress(OSError, ValueError, KeyError):
                identity = json.loads(read(f"{name}/{IDENTITY_FILE}"))
                digest = short_digest([hashed_settings, identity.get("named_with") or identity["source"]])
                same_name = Path(name).parts[0] == f"{self.prefix}-{digest}"
                if same_name and unrecorded == unrecorded | _unrecorded_in_yaml(read(f"{name}/config.yaml")):
                    return name
        return None


def _unrecorded(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key.startswith(UNRECORDED_SETTINGS)}


def _unrecorded_in_yaml(config: bytes) -> Settings:
    with suppress(yaml.YAMLError, AttributeError):
        sections = (yaml.safe_load(config) or {}).items()
        return _unrecorded({f"{section}.{key}": value for section, values in sections for key, value in values.items()})
    return {}
