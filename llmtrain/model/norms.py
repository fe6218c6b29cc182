"""RMSNorm and LayerNorm. They compute in the dtype of their input."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llmtrain.model.init import Constant, Initializer, set_default_values
from llmtrain.model.layer_config import LayerConfig
from llmtrain.registry import register


@register("norm", "rms")
class RMSNorm(nn.Module):
    def __init__(self, config: LayerConfig, size: int | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size or config.dim))
        self.eps = config.norm_eps
        set_default_values(self)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), self.eps)

    def initializers(self) -> dict[str, Initializer]:
        return {"weight": Constant(1)}


@register("norm", "layer")
class LayerNorm(nn.Module):
    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.dim))
        self.bias = nn.Parameter(torch.empty(config.dim)) if config.bias else None
        self.eps = config.norm_eps
        set_default_values(self)

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.layer_norm(x, self.weight.shape, self.weight.to(x.dtype), bias, self.eps)

    def initializers(self) -> dict[str, Initializer]:
        return {"weight": Constant(1), "bias": Constant(0)}
