"""`run.json`, which marks a run folder and distinguishes it from its copies."""

import uuid
from functools import cache
from pathlib import Path

import msgspec
import xxhash

FORMAT = 2
IDENTITY_FILE = "run.json"


class Location(msgspec.Struct, frozen=True):
    """One folder that holds the run. A renamed folder keeps its inode, whereas a copy gets a new one."""

    id: str
    path: str
    inode: int

    @classmethod
    def of(cls, folder: Path, previous: "Location | None" = None) -> "Location":
        """The location of `folder`. It keeps the id of `previous` if the inode is the same."""
        inode = folder.stat().st_ino
        return cls(previous.id if previous and previous.inode == inode else new_id(), str(folder.resolve()), inode)


class Identity(msgspec.Struct, frozen=True):
    format: int
    id: str  # Also used as the wandb run id.
    source: str  # A hash of the llmtrain source code that last ran here.
    remote: str | None = None  # `checkpoint.remote`, without credentials.
    name: str | None = None  # The folder's name at the last upload.
    place: Location | None = None  # Where the run last trained.
    named_with: str | None = None  # Used only by `format1.OldName`.

    @classmethod
    def new(cls, folder: Path) -> "Identity":
        return cls(FORMAT, new_id(), source_digest(), place=Location.of(folder))


def new_id() -> str:
    """A random id for a run, a location or a job."""
    return uuid.uuid4().hex[:12]


@cache
def source_digest() -> str:
    package = Path(__file__).resolve().parents[1]
    return short_digest([path.read_bytes() for path in sorted(package.rglob("*.py")) if path.parent.name != "configs"])


def short_digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(value, order="sorted"))[:8]
