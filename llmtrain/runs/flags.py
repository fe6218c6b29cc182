"""Marker files in a run folder, through which a job and outside commands signal each other."""

from pathlib import Path

import msgspec
import xxhash

from llmtrain.config.resume import to_saved
from llmtrain.config.schema import Config
from llmtrain.storage.atomic import write_atomically


class Flags:
    def __init__(self, folder: Path) -> None:
        self.stop = folder / "stop"  # Save and stop.
        self.pause = folder / "pause"  # Like `stop`, but a Slurm job then requeues itself.
        self.done = folder / "done"  # The run reached its last step, or `train.stop_at`.
        self.diverged = folder / "diverged"  # The run diverged, and would diverge again if restarted.
        self._pinned = folder / "pinned"

    def clear(self) -> None:
        """Remove the flags that the previous job left."""
        for flag in (self.stop, self.pause, self.done, self.diverged):
            flag.unlink(missing_ok=True)

    def pin(self, config: Config) -> None:
        """Mark the folder's corpus listing and tokenizer as prepared for `config`, so the first job reuses them."""
        write_atomically(self._pinned, _digest(config))

    def is_pinned(self, config: Config) -> bool:
        """Whether `pin` was called with these settings.

        If it was called with other settings, remove the marker, because this job will overwrite the prepared files.
        """
        if self._pinned.exists() and self._pinned.read_bytes() != _digest(config):
            self._pinned.unlink()
        return self._pinned.exists()

    def unpin(self) -> None:
        self._pinned.unlink(missing_ok=True)


def _digest(config: Config) -> bytes:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(to_saved(config), order="sorted")).encode()
