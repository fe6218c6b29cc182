"""Read run folders of format 1, which versions up to 0.3.1 wrote. The first start that trains makes them format 2."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec.structs import replace

from llmtrain.runs.identity import FORMAT, Identity, Place
from llmtrain.runs.lineage import History, Lineage, Reason, Request, SetAside, root_id

JOURNAL = "journal.json"
# These change the numbers, but were left out of checkpoints and automatic names.
UNRECORDED_SETTINGS = ("train.precision", "parallel.fp8", "guard.")


class _Journal(msgspec.Struct):
    rollbacks: list[dict[str, Any]] = []
    from_step: int | None = None


def migrate_identity(known: Identity, folder: Path) -> Identity:
    """Format 1 kept only the name of the folder that last uploaded."""
    if known.format > 1:
        return known
    place = Place("", str(folder.resolve().parent / (known.name or folder.resolve().name)), 0)
    return replace(known, format=FORMAT, place=place, named_with=known.source)


def unrecorded_in(config: bytes) -> dict[str, Any]:
    """Those of `UNRECORDED_SETTINGS` that a `config.yaml` has, by dotted key."""
    with suppress(yaml.YAMLError, AttributeError):
        sections = (yaml.safe_load(config) or {}).items()
        flat = {f"{section}.{name}": value for section, values in sections for name, value in values.items()}
        return unrecorded_among(flat)
    return {}


def unrecorded_among(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key.startswith(UNRECORDED_SETTINGS)}


def has_saved(events: Iterable[dict[str, Any]]) -> bool:
    """Whether a checkpoint was published, and no rollback to step 0 deleted them all."""
    moves = [event.get("to") for event in events if event.get("event") in ("save", "rollback")]
    return moves[-1:] not in ([], [0])


def lineage_from(run_id: str, newest: dict[str, Any] | None, read: Callable[[str], bytes]) -> Lineage:
    """One history that ends at the newest checkpoint, whose manifest's `state` is `newest`.

    `read` gives a file of the run by name, or nothing. This also serves a later run whose `lineage.json` is lost.
    """
    journal = _Journal()
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        journal = msgspec.json.decode(read(JOURNAL), type=_Journal)
    state = newest or {"settings": {}, "train": {"step": 0}}
    step, known = state["train"]["step"], state["train"].get("history", {}).get("rollbacks", [])
    settings = state["settings"] and unrecorded_in(read("config.yaml")) | state["settings"]
    root = History(id=root_id(run_id), settings=settings, steps=state.get("steps"))
    later = replace(root, rollbacks=tuple(journal.rollbacks), amendments=state["train"].get("amendments", 0))
    back_to = min((rollback["to"] for rollback in journal.rollbacks[len(known) :]), default=step)
    if back_to >= step:
        return replace(Lineage.starting_with(later), last_request=Request(journal.from_step))
    # A kill came between the journal's entry for a rollback and the deletion of the checkpoints that it gave up.
    later = replace(later, id=root_id(run_id[::-1]), parent=root.id if back_to else None, fork_step=back_to)
    lineage = Lineage.starting_with(root).switched(later, step, SetAside(Reason.ROLLED_BACK, (step,)))
    return replace(lineage, last_request=Request(journal.from_step))
