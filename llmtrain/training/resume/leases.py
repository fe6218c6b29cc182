"""Take the leases (locks with a heartbeat) on a run's folder and its remote, and bring the folder up to date."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from llmtrain.checkpoint.connect import Command
from llmtrain.checkpoint.manager import CheckpointManager
from llmtrain.checkpoint.remote import absolute_remote
from llmtrain.config.saving import NO_REMOTE
from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from llmtrain.runs.identity import Location, new_id, source_digest
from llmtrain.runs.naming import remote_folder
from llmtrain.runtime.world import World
from llmtrain.storage.redaction import is_redacted, redacted
from llmtrain.training.resume.start_point import resumed_settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Claim:
    """The run's location and remote. They are written to `run.json` once the start-up checks have passed."""

    place: Location
    remote: str | None
    is_copy: bool  # The original folder still exists, so this copy becomes a separate run.

    def write_identity(self, run: RunFolder) -> None:
        identity = run.identity()
        if identity.source != source_digest():
            log.info("llmtrain's source code has changed since this run last started.")
        remote, name = (redacted(self.remote), run.path.resolve().name) if self.remote else (None, None)
        run_id = new_id() if self.is_copy else identity.id
        run.write_identity(
            replace(identity, id=run_id, source=source_digest(), remote=remote, name=name, place=self.place)
        )


@contextmanager
def acquire_run(
    user_config: Config, run: RunFolder, world: World, *, verify_tensors: bool = True
) -> Iterator[tuple[CheckpointManager, Claim]]:
    with ExitStack() as stack:
        world.on_rank_zero(lambda: stack.enter_context(run.claim()))
        _check_shared(run, world)
        claim = world.on_rank_zero(lambda: _claim(user_config.checkpoint.remote, run))
        manager = CheckpointManager(run, world, verify_tensors=verify_tensors)
        manager.recover()
        if claim.remote:
            url = remote_folder(claim.remote, run.path)
            stack.enter_context(
                manager.connected(url, claim.place, Command(user_config, partial(resumed_settings, user_config)))
            )
        yield manager, claim


def _claim(requested_remote: str | None, run: RunFolder) -> Claim:
    """Detect a copied run, and choose the remote. The default is the run's previous remote, or none for a copy."""
    identity = run.identity()
    assert identity.place
    place, original = Location.of(run.path, identity.place), RunFolder(Path(identity.place.path))
    is_copy = False
    with suppress(OSError, UserError):
        is_copy = (
            place.id != identity.place.id
            and not original.path.samefile(run.path)
            and original.identity().id == identity.id
        )
    if is_copy and run.checkpoints_folder.resolve() == original.checkpoints_folder.resolve():
        raise UserError(
            f"run.dir: {run.path} is a copy of {original.path}, and their checkpoints/ link to the same folder. "
            "Copy the run again with `cp -rL`."
        )
    if is_copy and identity.remote and not requested_remote:
        log.warning(
            f"{run.path} is a copy of {original.path}, so it will not upload to that run's remote. "
            f"If it replaces the original, add checkpoint.remote={identity.remote}"
        )
    remote = requested_remote or (None if is_copy else identity.remote)
    if remote and is_redacted(remote):
        raise UserError(f"checkpoint.remote: this run uploads to {remote}. Give the complete URL, or {NO_REMOTE}.")
    remote = absolute_remote(remote) if remote and remote != NO_REMOTE else None
    replaces_original = remote is not None and redacted(remote) == identity.remote
    return Claim(place, remote, is_copy and not replaces_original)


def _check_shared(run: RunFolder, world: World) -> None:
    """Check that every rank sees the same folder.

    The check creates a new file, because a node with an old copy of the run would have the existing files too.
    """

    def create_marker() -> Path:
        (path := run.path / f".shared-{uuid.uuid4().hex}").touch()
        return path

    marker = world.on_rank_zero(create_marker)
    missing_on_a_rank = world.any(not marker.exists())
    if world.is_rank_zero:
        marker.unlink()
    if missing_on_a_rank:
        raise UserError(f"run.dir: not every node sees the same {run.path}. Put it on a shared filesystem.")
