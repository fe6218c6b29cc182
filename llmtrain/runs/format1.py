"""Read run folders of format 1, which versions up to 0.3.1 wrote. The first start that trains makes them format 2."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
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
    """Format 1 kept only the name of the folder that last uploaded, so a copy is known by having another."""
    if known.format > 1:
        return known
    here = Place.of(folder)
    renamed = known.name not in (None, Path(here.path).name)
    place = Place(known.id, str(Path(here.path).parent / known.name), 0) if known.name and renamed else here
    return replace(known, format=FORMAT, place=replace(place, id=known.id), named_with=known.source)


def has_saved(events: Iterable[dict[str, Any]]) -> bool:
    """Whether a checkpoint was published, and no rollback to step 0 deleted them all."""
    moves = [event.get("to") for event in events if event.get("event") in ("save", "rollback")]
    return moves[-1:] not in ([], [0])


def lineage_from(run_id: str, newest: dict[str, Any] | None, journal_bytes: bytes) -> Lineage:
    """One history that ends at the newest checkpoint, whose manifest's `state` is `newest`.

    This also serves a later run whose `lineage.json` is lost.
    """
    journal = _Journal()
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        journal = msgspec.json.decode(journal_bytes, type=_Journal)
    state = newest or {"settings": {}, "train": {"step": 0}}
    step, known = state["train"]["step"], state["train"].get("history", {}).get("rollbacks", [])
    root = History(id=root_id(run_id), settings=state["settings"], steps=state.get("steps"))
    later = replace(root, rollbacks=tuple(journal.rollbacks), amendments=state["train"].get("amendments", 0))
    back_to = min((rollback["to"] for rollback in journal.rollbacks[len(known) :]), default=step)
    if back_to >= step:
        return replace(Lineage.starting_with(later), last_request=Request(journal.from_step))
    # A kill came between the journal's entry for a rollback and the deletion of the checkpoints that it gave up.
    later = replace(later, id=root_id(run_id[::-1]), parent=root.id if back_to else None, fork_step=back_to)
    lineage = Lineage.starting_with(root).switched(later, step, SetAside(Reason.ROLLED_BACK, step))
    return replace(lineage, last_request=Request(journal.from_step))
