"""`train.init_from`: a new run that begins with another model's weights, shape and tokenizer."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmtrain.checkpoint.models import StoredModel, open_model, saved_model
from llmtrain.config.fields import walk
from llmtrain.config.inherit import inherit
from llmtrain.config.model import ModelConfig
from llmtrain.config.resume import to_saved
from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.runtime.world import World
from llmtrain.tokenizer import fingerprint, load_tokenizer, save_tokenizer

log = logging.getLogger(__name__)

LONGEST_DEFAULT_CONTEXT = 4096  # Stock models declare up to a million, which few can afford to train at.


def open_origin(asked: Config, world: World) -> StoredModel | None:
    """On all ranks, and only for a run that has no checkpoint yet."""
    try:
        return open_model(asked.train.init_from, world) if asked.train.init_from else None
    except UserError as error:
        raise UserError(f"train.init_from: {error}") from None


def begin_with(origin: StoredModel, asked: Config, folder: Path) -> Config:
    """The settings of the first start. The run keeps the model's tokenizer, so that it never needs the model again."""
    config = adopt(origin, asked)
    save_tokenizer(origin.tokenizer, folder)
    taken = [
        f"model.{key}={json.dumps(value)}"
        for (key, declared, value), (*_, given) in zip(walk(config.model), walk(asked.model), strict=True)
        if value != given and not declared.metadata["derived"] and not key.endswith("_context")
    ]
    log.info("Continuing from %s, with %s.", asked.train.init_from, ", ".join(["its shape and tokenizer", *taken]))
    saved = origin.state.get("settings", {})
    if all(saved.get(key) == to_saved(config)[key] for key in ("data.train", "run.seed")):
        log.warning(
            "With the same data.train and run.seed, this run reads first what that model has just learned. "
            "Set another run.seed, or go on from its place in the data with train.branch_from."
        )
    return config


def as_it_began(asked: Config, saved: Mapping[str, Any]) -> Config:
    """For a resume: what the first start took from the model is now taken from the checkpoint."""
    if not asked.train.init_from:
        return asked
    model = inherit(asked.model, saved_model(saved))
    return replace(asked, model=model, tokenizer=replace(asked.tokenizer, path=None))


def adopt(stored: StoredModel, asked: Config) -> Config:
    """These settings with the model's shape and vocabulary, and a context that suits it."""
    tokenizer, path = stored.tokenizer, asked.tokenizer.path
    if path and not _same_tokens(path, stored):
        raise UserError(f"tokenizer.path: {path} is not the model's own tokenizer. Leave the key out.")
    if asked.tokenizer.vocab_size not in (None, tokenizer.vocab_size):
        raise UserError(
            f"tokenizer.vocab_size={asked.tokenizer.vocab_size}, but the model has {tokenizer.vocab_size} tokens. "
            "Leave the key out."
        )
    seq_len = asked.data.seq_len or min(stored.seq_len, LONGEST_DEFAULT_CONTEXT)
    own = _with_its_context(stored)
    model = inherit(asked.model, own)
    if seq_len > stored.seq_len and model.positions == "rope" and model.rope == own.rope:
        log.warning(
            f"data.seq_len={seq_len} is beyond the model's context of {stored.seq_len}, where its loss is high until "
            f"it has learned those positions. model.rope.factor={model.rope.factor * seq_len / stored.seq_len:g} "
            "stretches the ones that it knows."
        )
    return replace(
        asked,
        model=model,
        data=replace(asked.data, seq_len=seq_len),
        tokenizer=replace(asked.tokenizer, path=None, vocab_size=tokenizer.vocab_size),
    )


def _with_its_context(stored: StoredModel) -> ModelConfig:
    """So that a shorter run does not shorten it, and `model.rope.factor` alone extends it."""
    model = replace(stored.config, max_context=stored.seq_len)
    if model.rope.factor > 1 or model.positions != "rope":
        return model
    return replace(model, rope=replace(model.rope, original_context=stored.seq_len))


def _same_tokens(path: str, stored: StoredModel) -> bool:
    return fingerprint(load_tokenizer(path)) == fingerprint(load_tokenizer(stored.path))
