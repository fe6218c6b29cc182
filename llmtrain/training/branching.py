"""`train.branch_from`: a new run that goes on from another's weights, optimizer, step and place in the data."""

from dataclasses import replace
from pathlib import Path

from llmtrain.checkpoint.models import StoredModel, open_model
from llmtrain.config.resume import reconcile
from llmtrain.config.schema import Config
from llmtrain.data.listing import LISTING_FILE
from llmtrain.data.remote import is_url
from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from llmtrain.runtime.world import World
from llmtrain.tokenizer import save_tokenizer
from llmtrain.training.continuing import adopt
from llmtrain.training.guard_state import History
from llmtrain.training.state import Saved, TrainState


def open_parent(asked: Config, world: World) -> StoredModel | None:
    """On all ranks, and only for a run that has no checkpoint yet."""
    if not (name := asked.train.branch_from):
        return None
    try:
        world.on_first(lambda: _check_is_in_a_run(name))
        return open_model(name, world)
    except UserError as error:
        raise UserError(f"train.branch_from: {error}") from None


def branch_off(
    parent: StoredModel, saved: Saved, asked: Config, run: RunFolder
) -> tuple[Config, TrainState, list[str]]:
    """The settings and the state of the first start, and how the settings differ from the parent's."""
    config = replace(asked, data=replace(asked.data, seq_len=asked.data.seq_len or saved.settings["data.seq_len"]))
    if asked.tokenizer.path == saved.settings["tokenizer.path"]:  # That file may be long gone.
        config = replace(config, tokenizer=replace(config.tokenizer, path=None))
    config, changes = reconcile(adopt(parent, config), saved.settings, branching=True)
    save_tokenizer(parent.tokenizer, run.path)
    old = saved.train
    state = TrainState(old.step, old.tokens, old.position, history=History(sound=old.step))
    idle = ("model.max_context", *["model.rope.original_context"] * (config.model.rope.factor == 1))  # Set by `adopt`.
    return config, state, [change for change in changes if not change.startswith(idle)]


def _check_is_in_a_run(name: str) -> None:
    if is_url(name):
        raise UserError("it is a URL. Copy the run to a folder here, and give that.")
    if not (path := Path(name).expanduser()).exists():
        raise UserError(f"there is no {name}. Give a run folder, or one of its checkpoints.")
    if not (RunFolder.around(path).path / LISTING_FILE).exists():
        raise UserError(
            f"{name} is not in a run folder, whose list of files its place in the data refers to. "
            "To take only the weights, use train.init_from."
        )
