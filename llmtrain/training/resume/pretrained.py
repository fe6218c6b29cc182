"""The settings of a run that starts from a stored model, with `train.init_from` or `train.branch_from`."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmtrain.checkpoint.models import StoredModel, open_model, saved_model
from llmtrain.config.changes import SettingChange
from llmtrain.config.fields import walk
from llmtrain.config.model import ModelConfig
from llmtrain.config.resume import changes_between, reconcile, to_saved
from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.model.inherit import inherit
from llmtrain.runs.folder import LISTING_FILE, RunFolder
from llmtrain.runtime.world import World
from llmtrain.storage.remote_files import is_url
from llmtrain.tokenizer import fingerprint, load_tokenizer
from llmtrain.training.guard.state import GuardState
from llmtrain.training.state import Saved, TrainState

log = logging.getLogger(__name__)

MAX_DEFAULT_CONTEXT = 4096  # Published models declare up to a million tokens, which is too costly to train at.


def open_init_model(asked: Config, world: World) -> StoredModel | None:
    """Open the model of `train.init_from`, if it is set. Every rank must call this."""
    try:
        return open_model(asked.train.init_from, world) if asked.train.init_from else None
    except UserError as error:
        raise UserError(f"train.init_from: {error}") from None


def open_parent(asked: Config, world: World) -> StoredModel | None:
    """Open the checkpoint of `train.branch_from`, if it is set. Every rank must call this."""
    if not (name := asked.train.branch_from):
        return None
    try:
        world.on_rank_zero(lambda: _check_is_in_a_run(name))
        return open_model(name, world)
    except UserError as error:
        raise UserError(f"train.branch_from: {error}") from None


def _check_is_in_a_run(name: str) -> None:
    if is_url(name):
        raise UserError("it is a URL. Copy the run to a local folder, and give that folder.")
    if not (path := Path(name).expanduser()).exists():
        raise UserError(f"there is no {name}. Give a run folder, or one of its checkpoints.")
    if not (RunFolder.containing(path).path / LISTING_FILE).exists():
        raise UserError(
            f"{name} is not in a run folder. A branch needs the run's list of data files. "
            "To take only the weights, use train.init_from."
        )


def branch_off(parent: StoredModel, saved: Saved, asked: Config) -> tuple[Config, TrainState, list[SettingChange]]:
    """Return a new branch's settings, its initial state, and how its settings differ from the parent's."""
    config = replace(asked, data=replace(asked.data, seq_len=asked.data.seq_len or saved.settings["data.seq_len"]))
    if asked.tokenizer.path == saved.settings["tokenizer.path"]:  # That file may no longer exist.
        config = replace(config, tokenizer=replace(config.tokenizer, path=None))
    config, old = reconcile(with_stored_model(parent, config), saved.settings, branching=True), saved.train
    state = TrainState(old.step, old.tokens, old.position, guard=GuardState(last_good_step=old.step))
    # These are set automatically, so they are not changes that the user made.
    inherited = ("model.max_context", *["model.rope.original_context"] * (config.model.rope.factor == 1))
    changes = changes_between(saved.settings, to_saved(config), branching=True)
    return config, state, [change for change in changes if change.key not in inherited]


def continue_from(origin: StoredModel, asked: Config) -> Config:
    """Return the settings of a new run with `train.init_from`."""
    config = with_stored_model(origin, asked)
    applied = [
        f"model.{key}={json.dumps(value)}"
        for (key, declared, value), (*_, given) in zip(walk(config.model), walk(asked.model), strict=True)
        if value != given and not declared.metadata["derived"] and not key.endswith("_context")
    ]
    log.info("Continuing from %s, with %s.", asked.train.init_from, ", ".join(["its shape and tokenizer", *applied]))
    saved = origin.state.get("settings", {})
    if all(saved.get(key) == to_saved(config)[key] for key in ("data.train", "run.seed")):
        log.warning(
            "With the same data.train and run.seed, this run starts with the batches that the model was trained on. "
            "Set another run.seed, or resume from its data position with train.branch_from."
        )
    return config


def inherit_on_resume(asked: Config, saved: Mapping[str, Any]) -> Config:
    """A resumed run takes the inherited settings from its checkpoint, so it does not need the original model."""
    if not asked.train.init_from:
        return asked
    model = inherit(asked.model, saved_model(saved))
    return replace(asked, model=model, tokenizer=replace(asked.tokenizer, path=None))


def with_stored_model(stored: StoredModel, asked: Config) -> Config:
    """Return the settings with the stored model's shape and vocabulary, and by default its context length."""
    tokenizer, path = stored.tokenizer, asked.tokenizer.path
    if path and not _same_tokenizer(path, stored):
        raise UserError(f"tokenizer.path: {path} is not the model's own tokenizer. Leave the key out.")
    if asked.tokenizer.vocab_size not in (None, tokenizer.vocab_size):
        raise UserError(
            f"tokenizer.vocab_size={asked.tokenizer.vocab_size}, but the model has {tokenizer.vocab_size} tokens. "
            "Leave the key out."
        )
    seq_len = asked.data.seq_len or min(stored.seq_len, MAX_DEFAULT_CONTEXT)
    stored_config = _with_context_length(stored)
    model = inherit(asked.model, stored_config)
    if seq_len > stored.seq_len and model.positions == "rope" and model.rope == stored_config.rope:
        log.warning(
            f"data.seq_len={seq_len} is longer than the model's context of {stored.seq_len}, so the loss will be high "
            "until it learns the new positions. "
            f"model.rope.factor={model.rope.factor * seq_len / stored.seq_len:g} "
            "scales RoPE to this length."
        )
    return replace(
        asked,
        model=model,
        data=replace(asked.data, seq_len=seq_len),
        tokenizer=replace(asked.tokenizer, path=None, vocab_size=tokenizer.vocab_size),
    )


def _with_context_length(stored: StoredModel) -> ModelConfig:
    """Record the context length, so that a run on shorter sequences keeps it and `model.rope.factor` scales it."""
    model = replace(stored.config, max_context=stored.seq_len)
    if model.rope.factor > 1 or model.positions != "rope":
        return model
    return replace(model, rope=replace(model.rope, original_context=stored.seq_len))


def _same_tokenizer(path: str, stored: StoredModel) -> bool:
    return fingerprint(load_tokenizer(path)) == fingerprint(load_tokenizer(stored.path))
