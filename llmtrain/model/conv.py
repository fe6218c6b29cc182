"""The gated short convolution of LFM2 (arXiv 2511.23404), a mixer that is cheaper than attention."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from llmtrain.model.batch import Batch
from llmtrain.model.init import Initializer, Normal, set_default_values
from llmtrain.model.layer_config import LayerConfig
from llmtrain.model.linear import Linear
from llmtrain.model.token_shift import TokenShift
from llmtrain.registry import register


@register("mixer", "conv")
class ShortConv(nn.Module):
    """out(c * conv(b * v)), where b, c and v are linear projections of the input."""

    tensor_parallel_plan: ClassVar = {"bcv": "colwise", "conv": "colwise", "out": "rowwise"}

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        # Group the channels so that any tensor-parallel degree that divides `dim` and `kv_heads` can split the layer.
        groups = math.gcd(config.dim, config.kv_heads)
        self.bcv = Linear(config, config.dim, dict.fromkeys("bcv", config.dim // groups), groups=groups)
        self.conv = DepthwiseConv(config)
        self.out = Linear(config, config.dim, {"out": config.dim}, is_output=True)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        b, c, v = self.bcv.parts.grouped(self.bcv(x), -1)
        return self.out((c * self.conv((b * v).flatten(1), batch).view_as(c)).flatten(1))


class DepthwiseConv(nn.Module):
    """A causal depthwise convolution that does not cross document boundaries."""

    output_dim: ClassVar = 0  # The dimension of `weight` that tensor parallelism splits.

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.dim, 1, config.conv_kernel))  # The layout of nn.Conv1d.
        self.shift = TokenShift(config.conv_kernel - 1, config.dim, config.dtype)
        set_default_values(self)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        *earlier_taps, current_tap = self.local_weight().to(x.dtype)[:, 0].T.contiguous()
        output = x * current_tap
        for shifted, tap in zip(self.shift(x, batch), reversed(earlier_taps), strict=True):
            output = output + shifted * tap
        return output

    def local_weight(self) -> Tensor:
        """Under tensor parallelism, this returns only this rank's channels."""
        return self.weight

    def initializers(self) -> dict[str, Initializer]:
        channels, _, kernel = self.weight.shape
        return {"weight": Normal(torch.full((channels, 1), kernel**-0.5))}
