"""Open a stored model: a run folder, a checkpoint, a Hugging Face folder or a Hub name."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch

from llmtrain.checkpoint.manager import CheckpointManager
from llmtrain.checkpoint.manifest import NAME, read_manifest
from llmtrain.checkpoint.restore import find_damage, restore
from llmtrain.config.model import ModelConfig
from llmtrain.config.plugins import edited_plugins
from llmtrain.config.resume import PLUGIN_PREFIX
from llmtrain.errors import UserError
from llmtrain.hf.config import read_config
from llmtrain.hf.folder import CONFIG, download, has_weights, read_json
from llmtrain.hf.reading import Weights
from llmtrain.hf.tensor_map import parameters
from llmtrain.hf.tokenizer import read_tokenizer
from llmtrain.model import Model
from llmtrain.model.inherit import model_config
from llmtrain.model.linear import Parts
from llmtrain.model.meta import meta_model
from llmtrain.model.plugins import plugins_of
from llmtrain.registry import NotRegistered
from llmtrain.runs.folder import CHECKPOINT_NAME, RunFolder
from llmtrain.runtime.shards import Shard
from llmtrain.runtime.world import World
from llmtrain.tokenizer import Tokenizer, load_tokenizer
from llmtrain.tokenizer.load import could_be_on_the_hub

log = logging.getLogger(__name__)

SINGLE_PROCESS = World(torch.device("cpu"))
USAGE_HINT = "Give a run folder, a checkpoint, a Hugging Face folder or a Hub name."


@dataclass(frozen=True)
class StoredModel:
    path: Path  # The checkpoint, or the Hugging Face folder.
    config: ModelConfig
    tokenizer: Tokenizer
    seq_len: int  # The context length. For a published model, it can be too large to allocate buffers for.
    # Loads weights into the given shards, by parameter name. Only those parts of each tensor are read.
    fill: Callable[[Mapping[str, Shard]], None]
    state: dict[str, Any] = field(default_factory=dict)  # A checkpoint's contents other than its tensors.

    @property
    def vocab_size(self) -> int:
        """The tokenizer's size, without the objective's mask or sentinel tokens."""
        return self.tokenizer.vocab_size

    @property
    def step(self) -> int | None:
        return int(self.state["train"]["step"]) if self.state else None


def open_model(name: str | Path, world: World = SINGLE_PROCESS) -> StoredModel:
    """Open a model. Every rank must call this.

    A checkpoint is verified first. For a run folder, the newest valid checkpoint is used.
    """
    path = Path(name).expanduser()
    if checkpoint := _find_checkpoint(path, world):
        return world.on_all_ranks(lambda: _from_checkpoint(checkpoint))
    try:
        folder = path if world.on_rank_zero(lambda: _is_local(str(name))) else _from_hub(str(name), world)
        return world.on_all_ranks(lambda: _from_hugging_face(folder))
    except UserError as error:
        raise UserError(f"{name}: {error}") from None


def _find_checkpoint(path: Path, world: World) -> Path | None:
    """Return the checkpoint to load, or None if `path` is neither a checkpoint nor a run."""
    run = RunFolder(path.parent if path.name == "checkpoints" else path)
    if world.on_rank_zero(lambda: (path / CONFIG).exists() and not run.identity_file.exists()):
        return None
    if world.on_rank_zero(lambda: (path / NAME).exists() or (path.is_dir() and bool(CHECKPOINT_NAME.match(path.name)))):
        damaged = {path: damage} if (damage := find_damage(path, world)) else {}
        checkpoint = None if damaged else path
    else:
        manager = CheckpointManager(run, world)
        checkpoint, damaged = manager.newest(), manager.damaged
    if damaged and not checkpoint:
        path, damage = next(iter(damaged.items()))
        raise UserError(f"{path} is damaged: {damage}. Use another checkpoint, or restore this one from a copy.")
    if not checkpoint and world.on_rank_zero(run.identity_file.exists):
        raise UserError(f"{path}: this run has no checkpoint yet.")
    return checkpoint


def check_parts(path: Path, saved: dict[str, Parts], model: Model) -> None:
    """Raise if the checkpoint arranges its fused matrices, such as QKV, differently from `model`."""
    if saved != model.fused_parts():
        raise UserError(f"{path} orders the rows of its fused matrices differently from this version of llmtrain.")


def _from_checkpoint(path: Path) -> StoredModel:
    state, tokenizer = read_manifest(path).state, load_tokenizer(path)
    config = saved_model(state["settings"])
    _require_plugins(config, state["settings"])
    context = max(state["settings"]["data.seq_len"], config.max_context or 0)
    parts = msgspec.convert(state["parts"], dict[str, Parts])
    check_parts(path, parts, meta_model(config, tokenizer.vocab_size, context))
    return StoredModel(path, config, tokenizer, context, partial(_restore, path), state)


def _require_plugins(config: ModelConfig, settings: Mapping[str, Any]) -> None:
    """Raise if the model needs a plug-in that has not been imported, and warn if a plug-in has been edited.

    A stored model may come from someone else, so its plug-ins are never imported automatically.
    """
    saved_digests = {
        key.removeprefix(PLUGIN_PREFIX): digest for key, digest in settings.items() if key.startswith(PLUGIN_PREFIX)
    }
    try:
        needs_plugins = plugins_of(config)
    except NotRegistered as missing:
        trained_with = f" It was trained with {', '.join(saved_digests)}." if saved_digests else ""
        raise UserError(
            f"This model needs the {missing.kind} {missing.name!r} from a plug-in, and llmtrain runs only code that "
            f"you name.{trained_with} If you trust it, name its file: --plugin FILE, run.plugins=FILE for a new run, "
            "or plugins=FILE in llmtrain.load."
        ) from None
    if needs_plugins and (edited := edited_plugins(saved_digests)):
        log.warning("%s has changed since this model was trained, so the outputs may differ.", ", ".join(edited))


def saved_model(settings: Mapping[str, Any]) -> ModelConfig:
    return model_config({key.removeprefix("model."): settings[key] for key in settings if key.startswith("model.")})


def _restore(path: Path, shards: Mapping[str, Shard]) -> None:
    try:
        restore(path, {f"model.{name}": shard for name, shard in shards.items()})
    except Exception:
        if path.exists():
            raise
        raise UserError(
            f"{path} was deleted while it was being read, probably by a live run that prunes old checkpoints. "
            "Try again; if it recurs, raise the run's checkpoint.keep."
        ) from None


def _is_local(name: str) -> bool:
    """Whether `name` is a local Hugging Face folder rather than a Hub name. Raise if it can be neither."""
    path = Path(name).expanduser()
    if path.is_file() and (path.parent / CONFIG).exists():
        raise UserError(f"it is one file of a model. Give the folder, {path.parent}.")
    if path.exists() and not (path / CONFIG).exists():
        raise UserError(f"it is not a model. {USAGE_HINT}")
    if not path.exists() and not could_be_on_the_hub(name.partition("@")[0]):
        raise UserError(f"there is no such folder. {USAGE_HINT}")
    return path.exists()


def _from_hub(name: str, world: World) -> Path:
    """Rank 0 downloads the model. A node that does not share rank 0's Hub cache then downloads the same commit."""
    name, _, revision = name.partition("@")
    folder = world.on_rank_zero(lambda: download(name, revision or None))
    return world.on_all_ranks(lambda: folder if has_weights(folder) else download(name, folder.name))


def _from_hugging_face(folder: Path) -> StoredModel:
    hf_config = read_config(read_json(folder / CONFIG))
    tokenizer = read_tokenizer(folder, hf_config)
    _require_plugins(hf_config.model, {})
    model = meta_model(hf_config.model, tokenizer.vocab_size, hf_config.context)
    weights = Weights(folder, parameters(model, hf_config.family))
    return StoredModel(folder, hf_config.model, tokenizer, hf_config.context, weights.fill)
