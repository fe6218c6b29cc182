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


def open_init_model(user_config: Config, world: World) -> StoredModel | None:
    """Open the model of `train.init_from`, if it is set. Every rank must call this."""
    try:
        return open_model(user_config.train.init_from, world) if user_config.train.init_from else None
    except UserError as error:
        raise UserError(f"train.init_from: {error}") from None


def open_parent(user_config: Config, world: World) -> StoredModel | None:
    """Open the checkpoint of `train.branch_from`, if it is set. Every rank must call this."""
    if not (name := user_config.train.branch_from):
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


def branch_off(
    parent: StoredModel, saved: Saved, user_config: Config
) -> tuple[Config, TrainState, list[SettingChange]]:
    """Return a new branch's settings, its initial state, and how its settings differ from the parent's."""
    config = replace(
        user_config, data=replace(user_config.data, seq_len=user_config.data.seq_len or saved.settings["data.seq_len"])
    )
    if user_config.tokenizer.path == saved.settings["tokenizer.path"]:  # That file may no longer exist.
        config = replace(config, tokenizer=replace(config.tokenizer, path=None))
    config, parent_state = reconcile(with_stored_model(parent, config), saved.settings, branching=True), saved.train
    state = TrainState(
        parent_state.step,
        parent_state.tokens,
        parent_state.position,
        guard=GuardState(last_good_step=parent_state.step),
    )
    # These are set automatically, so they are not changes that the user made.
    inherited = ("model.max_context", *["model.rope.original_context"] * (config.model.rope.factor == 1))
    changes = changes_between(saved.settings, to_saved(config), branching=True)
    return config, state, [change for change in changes if change.key not in inherited]


def continue_from(source_model: StoredModel, user_config: Config) -> Config:
    """Return the settings of a new run with `train.init_from`."""
    config = with_stored_model(source_model, user_config)
    inherited_settings = [
        f"model.{key}={json.dumps(value)}"
        for (key, declared, value), (*_, user_value) in zip(walk(config.model), walk(user_config.model), strict=True)
        if value != user_value and not declared.metadata["derived"] and not key.endswith("_context")
    ]
    log.info(
        "Continuing from %s, with %s.",
        user_config.train.init_from,
        ", ".join(["its shape and tokenizer", *inherited_settings]),
    )
    saved = source_model.state.get("settings", {})
    if all(saved.get(key) == to_saved(config)[key] for key in ("data.train", "run.seed")):
        log.warning(
            "With the same data.train and run.seed, this run starts with the batches that the model was trained on. "
            "Set another run.seed, or resume from its data position with train.branch_from."
        )
    return config


def inherit_on_resume(user_config: Config, saved: Mapping[str, Any]) -> Config:
    """Take the inherited settings from the run's checkpoint, so that a resume does not need the original model."""
    if not user_config.train.init_from:
        return user_config
    model = inherit(user_config.model, saved_model(saved))
    return replace(user_config, model=model, tokenizer=replace(user_config.tokenizer, path=None))


def with_stored_model(stored: StoredModel, user_config: Config) -> Config:
    """Return the settings with the stored model's shape and vocabulary, and by default its context length."""
    tokenizer, path = stored.tokenizer, user_config.tokenizer.path
    if path and not _same_tokenizer(path, stored):
        raise UserError(f"tokenizer.path: {path} is not the model's own tokenizer. Leave the key out.")
    if user_config.tokenizer.vocab_size not in (None, tokenizer.vocab_size):
        raise UserError(
            f"tokenizer.vocab_size={user_config.tokenizer.vocab_size}, "
            f"but the model has {tokenizer.vocab_size} tokens. Leave the key out."
        )
    seq_len = user_config.data.seq_len or min(stored.seq_len, MAX_DEFAULT_CONTEXT)
    stored_config = _with_context_length(stored)
    model = inherit(user_config.model, stored_config)
    if seq_len > stored.seq_len and model.positions == "rope" and model.rope == stored_config.rope:
        log.warning(
            f"data.seq_len={seq_len} is longer than the model's context of {stored.seq_len}, so the loss will be high "
            "until it learns the new positions. "
            f"model.rope.factor={model.rope.factor * seq_len / stored.seq_len:g} "
            "scales RoPE to this length."
        )
    return replace(
        user_config,
        model=model,
        data=replace(user_config.data, seq_len=seq_len),
        tokenizer=replace(user_config.tokenizer, path=None, vocab_size=tokenizer.vocab_size),
    )


def _with_context_length(stored: StoredModel) -> ModelConfig:
    """Return the stored model's config, with its context length recorded.

    A run on shorter sequences then still exports that length, and `model.rope.factor` scales RoPE relative to it.
    """
    model = replace(stored.config, max_context=stored.seq_len)
    if model.rope.factor > 1 or model.positions != "rope":
        return model
    return replace(model, rope=replace(model.rope, original_context=stored.seq_len))


def _same_tokenizer(path: str, stored: StoredModel) -> bool:
    return fingerprint(load_tokenizer(path)) == fingerprint(load_tokenizer(stored.path))
