"""A run's copy in another store, laid out like its folder. A checkpoint there counts once its manifest has arrived."""

import atexit
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import yaml

from llmtrain.checkpoint.manifest import NAME as MANIFEST
from llmtrain.checkpoint.manifest import Damaged, decode_manifest, encode_manifest
from llmtrain.checkpoint.names import identify
from llmtrain.config.saving import NO_REMOTE
from llmtrain.config.schema import Config
from llmtrain.data.sources.listing import LISTING_FILE
from llmtrain.errors import UserError
from llmtrain.runs import format1, superseded
from llmtrain.runs.folder import (
    CHECKPOINT_NAME,
    INPUT_FILES,
    LAYOUT,
    OVERWRITTEN,
    RunFolder,
    checkpoint_name,
    steps_among,
)
from llmtrain.runs.identity import Identity
from llmtrain.runs.lineage import CheckpointId, Lineage
from llmtrain.runs.naming import format1_name, remote_folder, run_path
from llmtrain.storage.redaction import redacted, scrub
from llmtrain.storage.store import Store, absolute

IDENTITY, LINEAGE, HAS_SAVED = LAYOUT.identity_file.name, LAYOUT.lineage_file.name, LAYOUT.has_saved_file.name
CONFIG, PENDING_CONFIG = LAYOUT.config_file.name, LAYOUT.pending_config_file.name
LOGS = LAYOUT.events_file.name, LAYOUT.log_file.name  # Only ever appended to.
CHECKPOINTS, SUPERSEDED = LAYOUT.checkpoints_folder.name, LAYOUT.superseded_folder.name


class Remote:
    def __init__(self, url: str, fence: Callable[[], None] = lambda: None) -> None:
        self.store = Store(url, fence)
        self.shown = self.store.shown

    def identity(self) -> Identity | None:
        """Whose copy this is. It refuses a place where an upload would overwrite something else."""
        if IDENTITY in (names := self.store.names()):
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(self.store.read(IDENTITY), type=Identity)
        if theirs := [name for name in (IDENTITY, *OVERWRITTEN) if name in names]:
            raise UserError(f"checkpoint.remote: {self.shown} is not a run's, and holds {theirs[0]}. Choose another.")
        return None

    def lineage(self, known: Identity) -> Lineage:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.json.decode(self.store.read(LINEAGE), type=Lineage)
        states = (self._state(checkpoint_name(step)) for step in reversed(steps_among(self.complete())))
        return format1.lineage_from(known.id, next(filter(None, states), None), self.store.read)

    def has_saved(self) -> bool:
        return HAS_SAVED in self.store.names()

    def folders(self) -> list[str]:
        return list(filter(CHECKPOINT_NAME.match, self.store.names(CHECKPOINTS)))

    def complete(self) -> list[str]:
        return [name for name in self.folders() if self.files(name)]

    def checkpoints(self, lineage: Lineage) -> dict[str, CheckpointId]:
        """By the names that they have there."""
        return identify(self.complete(), lineage, self._state)

    def files(self, checkpoint: str) -> list[str]:
        """Empty unless the checkpoint is complete."""
        names = self.store.names(f"{CHECKPOINTS}/{checkpoint}")
        return names if MANIFEST in names else []

    def _state(self, checkpoint: str) -> dict[str, Any] | None:
        with suppress(Damaged):
            return decode_manifest(self.store.read(f"{CHECKPOINTS}/{checkpoint}/{MANIFEST}"), self.shown).state
        return None

    def upload(self, checkpoint: Path) -> bool:
        """Return whether it had to be sent: a step that was trained again has the name of the one that is there."""
        folder, original = f"{CHECKPOINTS}/{checkpoint.name}", (checkpoint / MANIFEST).read_bytes()
        manifest = _manifest_without_credentials(original)
        if self.store.read(f"{folder}/{MANIFEST}") == manifest:
            return False
        self.delete(checkpoint.name)
        for path in sorted(set(checkpoint.iterdir()) - {checkpoint / MANIFEST}):
            self.store.upload(path, f"{folder}/{path.name}")
        if (checkpoint / MANIFEST).read_bytes() != original:
            raise FileNotFoundError(f"{checkpoint} was replaced while it was being uploaded.")
        self.store.write(f"{folder}/{MANIFEST}", manifest)
        return True

    def download(self, checkpoint: str, name: str, target: Path) -> None:
        self.store.download(f"{CHECKPOINTS}/{checkpoint}/{name}", target / name)

    def delete(self, checkpoint: str) -> None:
        self.store.remove_folder(f"{CHECKPOINTS}/{checkpoint}", first=MANIFEST)

    def rename(self, checkpoint: str, name: str) -> None:
        self.store.rename_folder(f"{CHECKPOINTS}/{checkpoint}", f"{CHECKPOINTS}/{name}", marker=MANIFEST)


def small_files(run: RunFolder) -> list[Path]:
    """All that is uploaded beside the checkpoints, in an order that can be cut short anywhere.

    A history's files are set aside before the lineage says so, and replaced only afterwards.
    """
    inputs = sorted(path for path in run.path.iterdir() if INPUT_FILES.fullmatch(path.name))
    set_aside = sorted(path for name in superseded.FILES for path in run.superseded_folder.glob(f"*/{name}"))
    own = (run.path / name for name in (PENDING_CONFIG, *superseded.FILES, *LOGS))
    return [path for path in (run.identity_file, *inputs, *set_aside, run.lineage_file, *own) if path.is_file()]


def without_credentials(name: str, content: bytes) -> bytes:
    """A resume lists the corpus again with the credentials in its command, so the copy needs none."""
    if name in (LISTING_FILE, IDENTITY, LINEAGE):
        return json.dumps(redacted(json.loads(content))).encode()
    if name in (CONFIG, PENDING_CONFIG):  # Slurm's set-up lines are shell text, which may hold a token.
        sections = {key: section for key, section in (yaml.safe_load(content) or {}).items() if key != "slurm"}
        return yaml.safe_dump(redacted(sections), sort_keys=False, allow_unicode=True).encode()
    if name in LOGS:  # Another library's error may quote a URL.
        return scrub(content.decode("utf-8", "replace")).encode()
    return content


def _manifest_without_credentials(content: bytes) -> bytes:
    """Versions up to 0.3.1 left some query values in a checkpoint's settings."""
    with suppress(Damaged):
        manifest = decode_manifest(content, MANIFEST)
        if (state := redacted(manifest.state)) != manifest.state:
            return encode_manifest(msgspec.structs.replace(manifest, state=state))
    return content


def locate(config: Config) -> Path:
    """The run's folder. On an empty disk, only the remote knows an automatic name from format 1."""
    path, remote = run_path(config), config.checkpoint.remote
    if config.run.dir or path.exists() or not remote or remote == NO_REMOTE:
        return path
    names = (store := Store(absolute(remote))).names()
    return path if path.name in names else path.with_name(format1_name(config, names, store.read) or path.name)


def config_of(remote: str, run: Path, history: str | None = None) -> Path | None:
    """A temporary copy of the remote's settings, for a command that names only a run and its remote."""
    if remote == NO_REMOTE or not (copy := Remote(remote_folder(absolute(remote), run))).identity():
        return None
    names = *[f"{SUPERSEDED}/{history}/{CONFIG}"] * bool(history), PENDING_CONFIG, CONFIG
    if not (content := next(filter(None, map(copy.store.read, names)), None)):
        return None
    atexit.register((folder := TemporaryDirectory()).cleanup)
    (path := Path(folder.name, CONFIG)).write_bytes(content)
    return path
