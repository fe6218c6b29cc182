"""Build a model on the meta device. Memory is allocated only after sharding, so each rank holds only its shards."""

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
    """Build a model whose parameters have no memory. `vocab_size` is the tokenizer's; `dtype` is the compute dtype."""
    with torch.device("meta"):
        return new_model(LayerConfig.of(config, vocab_size, seq_len, dtype), losses or {})


def new_model(config: LayerConfig, losses: Mapping[str, float]) -> Model:
    base_class = Model if config.objective == "causal" else look_up("model", config.default_name, "model.name")
    model_class = look_up("model", config.name or config.default_name, "model.name")
    if not (isinstance(model_class, type) and issubclass(model_class, base_class)):
        raise UserError(
            f"model.name: {config.name} must be a subclass of {base_class.__module__}.{base_class.__name__}."
        )
    check_args(config)
    model: Model = create("model", config.name or config.default_name, config)  # type: ignore[assignment]
    if not isinstance(getattr(model, "blocks", None), nn.ModuleDict) or not model.blocks:
        raise UserError(f"model.name: {config.name} must keep its blocks in `self.blocks`, an nn.ModuleDict.")
    model.add_losses(losses)
    return model
