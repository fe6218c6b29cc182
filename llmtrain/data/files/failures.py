"""Record which files stopped a run, so that a resume accepts their repaired versions without `data.accept_changes`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llmtrain.errors import UserError
from llmtrain.storage.atomic import write_atomically

FAILURE_FILE = "data-failure-{}.json"  # One record per data file, so that ranks need no lock.


class BadFileError(UserError):
    """A file's content cannot be used."""

    name: str
    version: str  # From `Source.version`.


@contextmanager
def record_failures(folder: Path) -> Iterator[None]:
    """Record any `BadFileError` in the run folder, and raise it again."""
    try:
        yield
    except BadFileError as error:
        with suppress(OSError):  # Without the record, a resume asks the user to confirm the repair.
            write_atomically(folder / FAILURE_FILE.format(error.version), json.dumps({"file": error.name}).encode())
        raise


def has_failed(version: str, folder: Path) -> bool:
    return (folder / FAILURE_FILE.format(version)).exists()


def forget_failures(folder: Path) -> None:
    for path in folder.glob(FAILURE_FILE.format("*")):
        path.unlink()
