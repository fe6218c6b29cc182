"""A model's parameters and FLOPs, counted on the meta device."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from llmtrain.config.model import ModelConfig
from llmtrain.config.schema import Config
from llmtrain.model.flops import AttentionCost, flops_per_token
from llmtrain.model.meta import meta_model
from llmtrain.model.parameter_groups import matrices
from llmtrain.model.plugins import plugins_of

_sizes: dict[Any, "ModelSize"] = {}


@dataclass(frozen=True)
class ModelSize:
    parameters: int  # Without the vocabulary's padding.
    active_parameters: int  # Without the experts that a token skips, and without value and n-gram embeddings.
    matrix_parameters: int  # Parameters that the main optimizer, `optim.name`, updates.
    frozen_parameters: int
    flops_per_token: float  # Forward and backward, without attention scores.
    attention: Counter[AttentionCost]  # The number of layers with each attention cost.

    def flops(self, lengths: Sequence[int]) -> float:
        """Forward and backward FLOPs for documents of these lengths, including attention scores."""
        array = np.array(lengths, dtype=float)
        scores = sum(layers * cost.flops(array) for cost, layers in self.attention.items())
        return float(self.flops_per_token * array.sum() + scores)


def model_size(config: ModelConfig, vocab_size: int, seq_len: int) -> ModelSize:
    """Count a model's parameters and FLOPs. `vocab_size` is the tokenizer's.

    The result is cached, because the planner asks for it thousands of times.
    """
    key = repr(config), vocab_size, seq_len, *plugins_of(config).values()
    if key not in _sizes:
        model = meta_model(config, vocab_size, seq_len)
        parameters = sum(weight.numel() for weight in model.parameters()) - model.padding_parameters()
        inactive = sum(getattr(module, "inactive_parameters", int)() for module in model.modules())
        _sizes[key] = ModelSize(
            parameters,
            active_parameters=parameters - inactive,
            matrix_parameters=sum(matrix.weight.numel() for matrix in matrices(model).values()),
            frozen_parameters=sum(weight.numel() for weight in model.parameters() if not weight.requires_grad),
            flops_per_token=flops_per_token(model),
            attention=Counter(model.attention_costs()),
        )
    return _sizes[key]


def size_of(config: Config) -> ModelSize:
    return model_size(config.model, config.tokenizer.vocab_size, config.data.seq_len)


def state_bytes(config: Config) -> int:
    """Bytes of fp32 weights and optimizer state, assuming one moment for Muon and two for any other optimizer."""
    size = size_of(config)
    moments = 2 * (size.parameters - size.frozen_parameters) - size.matrix_parameters * (config.optim.name == "muon")
    return 4 * (size.parameters + moments)
