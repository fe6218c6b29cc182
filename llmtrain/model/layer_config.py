"""The config that is passed to the constructor of every model, layer and loss."""

from dataclasses import dataclass, fields, replace
from typing import Self

import torch

from llmtrain.config.model import ModelConfig


@dataclass(frozen=True, kw_only=True)
class LayerConfig(ModelConfig):
    """The `model.*` settings, plus the vocabulary size, sequence length, compute dtype and layer index."""

    vocab_size: int  # The tokenizer's tokens, plus the objective's mask or sentinel tokens.
    seq_len: int
    dtype: torch.dtype  # The compute dtype.
    layer: int = 0  # The index of the block that is being built.

    @classmethod
    def of(cls, model: ModelConfig, tokenizer_vocab_size: int, seq_len: int, dtype: torch.dtype) -> Self:
        settings = {each.name: getattr(model, each.name) for each in fields(ModelConfig)}
        return cls(**settings, vocab_size=tokenizer_vocab_size + model.extra_ids, seq_len=seq_len, dtype=dtype)

    def for_layer(self, layer: int) -> Self:
        """Return the config for one layer. Its `window` is None if that layer uses full attention."""
        return replace(self, layer=layer, window=self.window_at(layer))
