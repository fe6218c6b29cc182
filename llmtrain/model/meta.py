"""Build a model on the meta device. It gets memory only after sharding, so no rank holds more than its shards."""

from collections.abc import Mapping

import torch
from torch import nn

from llmtrain.config.model import ModelConfig
from llmtrain.errors import UserError
from llmtrain.model.base import Model
from llmtrain.model.layer_config import LayerConfig
from llmtrain.model.plugins import check_args, create
from llmtrain.registry import look_up


def meta_model(
    config: ModelConfig,
    vocab_size: int,
    seq_len: int,
    dtype: torch.dtype = torch.float32,
    losses: Mapping[str, float] | None = None,
) -> Model:
    """Its parameters have names and shapes but no memory. `vocab_size` is the tokenizer's, and `dtype` for compute."""
    with torch.device("meta"):
        return new_model(LayerConfig.of(config, vocab_size, seq_len, dtype), losses or {})


def new_model(config: LayerConfig, losses: Mapping[str, float]) -> Model:
    required = Model if config.objective == "causal" else look_up("model", config.default_name, "model.name")
    chosen = look_up("model", config.name or config.default_name, "model.name")
    if not (isinstance(chosen, type) and issubclass(chosen, required)):
        raise UserError(f"model.name: {config.name} must be a subclass of {required.__module__}.{required.__name__}.")
    check_args(config)
    model: Model = create("model", config.name or config.default_name, config)  # type: ignore[assignment]
    if not isinstance(getattr(model, "blocks", None), nn.ModuleDict) or not model.blocks:
        raise UserError(f"model.name: {config.name} must keep its blocks in `self.blocks`, an nn.ModuleDict.")
    model.add_losses(losses)
    return model
