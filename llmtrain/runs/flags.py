"""Small files in a run folder, by which a job and those outside it tell each other things."""

from pathlib import Path

import msgspec
import xxhash

from llmtrain.config.resume import to_saved
from llmtrain.config.schema import Config
from llmtrain.storage.atomic import write_atomically


class Flags:
    def __init__(self, folder: Path) -> None:
        self.stop = folder / "stop"  # Save and stop.
        self.pause = folder / "pause"  # The same, but a Slurm job then requeues itself.
        self.done = folder / "done"  # The last start trained as far as it was asked to.
        self.diverged = folder / "diverged"  # It failed in a way that another start would repeat.
        self._pinned = folder / "pinned"

    def clear(self) -> None:
        """What was said to one start, or by it, does not hold for the next."""
        for flag in (self.stop, self.pause, self.done, self.diverged):
            flag.unlink(missing_ok=True)

    def pin(self, asked: Config) -> None:
        """Have a first start with these settings keep the listing and the tokenizer that are in the folder."""
        write_atomically(self._pinned, _digest(asked))

    def is_pinned(self, asked: Config) -> bool:
        """A start with other settings replaces those files, so it also takes the pin away."""
        if self._pinned.exists() and self._pinned.read_bytes() != _digest(asked):
            self._pinned.unlink()
        return self._pinned.exists()

    def unpin(self) -> None:
        self._pinned.unlink(missing_ok=True)


def _digest(config: Config) -> bytes:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(to_saved(config), order="sorted")).encode()
