"""`run.json`, which marks a folder as a run's, and tells the folder from a copy of it."""

import uuid
from functools import cache
from pathlib import Path

import msgspec
import xxhash

FORMAT = 2
NAME = "run.json"


class Place(msgspec.Struct, frozen=True):
    """One folder that holds the run. A rename keeps its inode, and a copy has another."""

    id: str
    path: str
    inode: int

    @classmethod
    def of(cls, folder: Path, last: "Place | None" = None) -> "Place":
        """With the id of `last`, if it is the same folder."""
        inode = folder.stat().st_ino
        return cls(last.id if last and last.inode == inode else new_id(), str(folder.resolve()), inode)


class Identity(msgspec.Struct, frozen=True):
    format: int
    id: str  # Also the wandb run's.
    source: str  # A digest of the code that last ran here.
    remote: str | None = None  # Where the run is copied to, without credentials.
    name: str | None = None  # Of the folder, when it was last copied there.
    place: Place | None = None  # Where the run last trained.
    named_with: str | None = None  # For a run begun in format 1, the `source` that went into its automatic name.

    @classmethod
    def new(cls, folder: Path) -> "Identity":
        return cls(FORMAT, new_id(), source_digest(), place=Place.of(folder))


def new_id() -> str:
    """For a run, a folder or a job."""
    return uuid.uuid4().hex[:12]


@cache
def source_digest() -> str:
    package = Path(__file__).resolve().parents[1]
    return short_digest([path.read_bytes() for path in sorted(package.rglob("*.py")) if path.parent.name != "configs"])


def short_digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(value, order="sorted"))[:8]
