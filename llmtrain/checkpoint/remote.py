"""The remote: a copy of a run at `checkpoint.remote`, with the same structure as the run folder.

A checkpoint's manifest is uploaded last, so its presence shows that the upload is complete.
"""

import atexit
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import yaml

from llmtrain.checkpoint.folders import identify
from llmtrain.checkpoint.manifest import NAME as MANIFEST
from llmtrain.checkpoint.manifest import Damaged, decode_manifest, encode_manifest
from llmtrain.config.saving import NO_REMOTE
from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.runs import format1, superseded
from llmtrain.runs.folder import (
    CHECKPOINT_NAME,
    INPUT_FILES,
    LISTING_FILE,
    RESERVED_NAMES,
    RUN_FILES,
    RunFolder,
    checkpoint_name,
    checkpoint_steps,
)
from llmtrain.runs.identity import Identity
from llmtrain.runs.lineage import CheckpointId, Lineage
from llmtrain.runs.naming import old_name, remote_folder, run_path
from llmtrain.storage.redaction import redacted, scrub
from llmtrain.storage.remote_files import is_url
from llmtrain.storage.store import Store

IDENTITY, LINEAGE, HAS_SAVED = RUN_FILES.identity_file.name, RUN_FILES.lineage_file.name, RUN_FILES.has_saved_file.name
CONFIG, PENDING_CONFIG = RUN_FILES.config_file.name, RUN_FILES.pending_config_file.name
LOGS = RUN_FILES.events_file.name, RUN_FILES.log_file.name  # Append-only files.
CHECKPOINTS, SUPERSEDED = RUN_FILES.checkpoints_folder.name, RUN_FILES.superseded_folder.name


class Remote:
    def __init__(self, url: str, check_lease: Callable[[], None] = lambda: None) -> None:
        self.store = Store(url, check_lease)
        self.display_url = self.store.display_url

    def identity(self) -> Identity | None:
        """The stored run's identity, if any. Raise if this is not a run folder and an upload would overwrite files."""
        if IDENTITY in (names := self.store.names()):
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(self.store.read(IDENTITY), type=Identity)
        if existing := [name for name in (IDENTITY, *RESERVED_NAMES) if name in names]:
            raise UserError(
                f"checkpoint.remote: {self.display_url} is not a run folder, "
                f"and already holds {existing[0]}. Choose another remote."
            )
        return None

    def lineage(self, identity: Identity) -> Lineage:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.json.decode(self.store.read(LINEAGE), type=Lineage)
        states = (self._state(checkpoint_name(step)) for step in reversed(checkpoint_steps(self.complete())))
        return format1.rebuild_lineage(identity.id, next(filter(None, states), None), self.store.read)

    def has_saved(self) -> bool:
        return HAS_SAVED in self.store.names()

    def folders(self) -> list[str]:
        return list(filter(CHECKPOINT_NAME.match, self.store.names(CHECKPOINTS)))

    def complete(self) -> list[str]:
        """The folder names of the checkpoints that are fully uploaded."""
        return [name for name in self.folders() if self.files(name)]

    def checkpoints(self, lineage: Lineage) -> dict[str, CheckpointId]:
        """The complete checkpoints, by their folder names on the remote."""
        return identify(self.complete(), lineage, self._state)

    def files(self, checkpoint: str) -> list[str]:
        """The checkpoint's file names. Empty if its upload is incomplete."""
        names = self.store.names(f"{CHECKPOINTS}/{checkpoint}")
        return names if MANIFEST in names else []

    def _state(self, checkpoint: str) -> dict[str, Any] | None:
        with suppress(Damaged):
            return decode_manifest(self.store.read(f"{CHECKPOINTS}/{checkpoint}/{MANIFEST}"), self.display_url).state
        return None

    def upload(self, checkpoint: Path) -> bool:
        """Upload a checkpoint. Return False if the remote already has it.

        The manifests are compared, because a step that is trained again keeps its folder name.
        """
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


def metadata_files(run: RunFolder) -> list[Path]:
    """The files to upload besides the checkpoints, in an order that is safe to interrupt.

    When the run switches history, the old history's files must be uploaded to `superseded/` before the new lineage is
    uploaded. Only after that may the top-level files be overwritten.
    """
    inputs = sorted(path for path in run.path.iterdir() if INPUT_FILES.fullmatch(path.name))
    set_aside = sorted(path for name in superseded.FILES for path in run.superseded_folder.glob(f"*/{name}"))
    top_level = (run.path / name for name in (PENDING_CONFIG, *superseded.FILES, *LOGS))
    return [path for path in (run.identity_file, *inputs, *set_aside, run.lineage_file, *top_level) if path.is_file()]


def without_credentials(name: str, content: bytes) -> bytes:
    """Remove credentials from a file's content before upload. A job that resumes must supply them again."""
    if name in (LISTING_FILE, IDENTITY, LINEAGE):
        return json.dumps(redacted(json.loads(content))).encode()
    if name in (CONFIG, PENDING_CONFIG):  # `slurm.setup` is shell code, which may contain a token.
        sections = {key: section for key, section in (yaml.safe_load(content) or {}).items() if key != "slurm"}
        return yaml.safe_dump(redacted(sections), sort_keys=False, allow_unicode=True).encode()
    if name in LOGS:  # Another library's error may quote a URL.
        return scrub(content.decode("utf-8", "replace")).encode()
    return content


def _manifest_without_credentials(content: bytes) -> bytes:
    """Redact the settings again, because an older llmtrain may have left some credentials in them."""
    with suppress(Damaged):
        manifest = decode_manifest(content, MANIFEST)
        if (state := redacted(manifest.state)) != manifest.state:
            return encode_manifest(msgspec.structs.replace(manifest, state=state))
    return content


def absolute_remote(remote: str) -> str:
    """Return a URL unchanged, or a folder's absolute path. Raise if the parent is missing, as when unmounted."""
    if is_url(remote) and not remote.startswith("file://"):
        return remote
    path = Path(remote.removeprefix("file://")).expanduser().absolute()
    if not path.parent.is_dir():
        raise UserError(f"checkpoint.remote: there is no folder {path.parent}. Mount it or create it.")
    if path.is_file():
        raise UserError(f"checkpoint.remote: {path} is a file. Give a folder or a URL.")
    return str(path)


def find_run_folder(config: Config) -> Path:
    """Like `run_path`, but also looks on the remote for a run that an older version named differently."""
    path, remote = run_path(config), config.checkpoint.remote
    if config.run.dir or path.exists() or not remote or remote == NO_REMOTE:
        return path
    names = (store := Store(absolute_remote(remote))).names()
    return path if path.name in names else path.with_name(old_name(config).find_among(names, store.read) or path.name)


def download_config(remote: str, run: Path, history: str | None = None) -> Path | None:
    """Download the remote's settings to a temporary file, for a command that gives only a run and its remote."""
    if remote == NO_REMOTE or not (remote_run := Remote(remote_folder(absolute_remote(remote), run))).identity():
        return None
    names = *[f"{SUPERSEDED}/{history}/{CONFIG}"] * bool(history), PENDING_CONFIG, CONFIG
    if not (content := next(filter(None, map(remote_run.store.read, names)), None)):
        return None
    atexit.register((folder := TemporaryDirectory()).cleanup)
    (path := Path(folder.name, CONFIG)).write_bytes(content)
    return path
