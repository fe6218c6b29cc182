"""The feed-forward layer: one for all tokens, or a mixture of experts."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llmtrain.config.model import ModelConfig
from llmtrain.model.linear import Linear

GATE_GROUP = 32  # Rows of gate and of up that alternate: enough for vector loads.


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


ACTIVATIONS = {"swiglu": swiglu, "gelu": F.gelu, "relu": F.relu}


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[config.feed_forward]
        experts, rows = config.experts.count or 1, math.gcd(config.ffn_dim, GATE_GROUP)
        parts = dict.fromkeys(("gate", "up") if config.gated else ("up",), rows)
        bias = config.bias and not config.experts.count
        self.gate_up = Linear(config.dim, config.ffn_dim // rows, bias=bias, experts=experts, **parts)
        self.down = Linear(config.ffn_dim, bias=bias, experts=experts, down=config.dim)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.transform(x), None

    def transform(self, x: Tensor, *ends: Tensor) -> Tensor:
        hidden = self.activation(*self.gate_up.parts.grouped(self.gate_up(x, *ends), -1))  # type: ignore[operator]
        return self.down(hidden.flatten(1), *ends)


class Experts(FeedForward):
    """Each token goes to its `top_k` likeliest experts, however many others chose them."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.top_k, self.renormalise = config.experts.top_k, config.experts.renormalised
        self.router = nn.Parameter(torch.empty(self.down.experts, config.dim))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output, and the router's probabilities [tokens, experts]."""
        routing = F.linear(x.float(), self.router.float()).softmax(-1)
        gates, choices = routing.topk(self.top_k)
        if self.renormalise:
            gates = gates / gates.sum(-1, keepdim=True)
        chosen, order = choices.flatten().sort(stable=True)
        ends = torch.searchsorted(chosen, torch.arange(len(self.router), device=x.device), right=True, out_int32=True)
        # Rows are only ever permuted, so that no gradient is added up in an order left to chance.
        inputs = x.repeat_interleave(self.top_k, dim=0).index_select(0, order)
        back = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
        outputs = self.transform(inputs, ends).index_select(0, back)
        return (outputs.unflatten(0, (-1, self.top_k)) * gates[..., None]).sum(1).to(x.dtype), routing
