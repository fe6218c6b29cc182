"""The dense feed-forward layers."""

import math
from collections.abc import Callable
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from llmtrain.model.batch import Batch
from llmtrain.model.layer_config import LayerConfig
from llmtrain.model.linear import Linear
from llmtrain.registry import register

GATE_GROUP = 32  # The gate and up matrices are interleaved in groups of this many rows, enough for vectorised loads.


class MLP(nn.Module):
    """down(activation(gate(x), up(x))), or down(activation(up(x))) if it is not gated."""

    tensor_parallel_plan: ClassVar = {"gate_up": "colwise", "down": "rowwise"}
    activation: Callable[..., Tensor]

    def __init__(self, config: LayerConfig, experts: int = 1) -> None:
        super().__init__()
        rows = math.gcd(config.ffn_dim, GATE_GROUP)
        parts = {"gate": rows, "up": rows} if config.gated else {"up": rows}
        self.gate_up = Linear(config, config.dim, parts, groups=config.ffn_dim // rows, experts=experts)
        self.down = Linear(config, config.ffn_dim, {"down": config.dim}, experts=experts, is_output=True)

    def forward(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        return self.transform(x)

    def transform(self, x: Tensor, *expert_ends: Tensor) -> Tensor:
        hidden = self.activation(*self.gate_up.parts.grouped(self.gate_up(x, *expert_ends), -1))
        return self.down(hidden.flatten(1), *expert_ends)


@register("feed_forward", "swiglu")
class SwiGLU(MLP):
    @staticmethod
    def activation(gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up


@register("feed_forward", "gelu")
class GeluMLP(MLP):
    activation = staticmethod(F.gelu)


@register("feed_forward", "relu")
class ReluMLP(MLP):
    activation = staticmethod(F.relu)
