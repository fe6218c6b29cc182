"""The mixture of experts, and its load-balancing loss."""

from collections.abc import Callable
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llmtrain.model.batch import Batch
from llmtrain.model.feed_forward import MLP
from llmtrain.model.flops import FLOPS_PER_WEIGHT
from llmtrain.model.init import Constant, Initializer, Normal, set_default_values
from llmtrain.model.layer_config import LayerConfig
from llmtrain.model.losses import Outputs
from llmtrain.registry import look_up, register


class Experts(MLP):
    """A dropless mixture of experts. Each token goes to its `top_k` most probable experts, with no capacity limit."""

    tensor_parallel_plan: ClassVar = None  # type: ignore[assignment]
    optimizer_groups: ClassVar = {"router": "router"}

    def __init__(self, config: LayerConfig) -> None:
        assert config.experts.count
        super().__init__(config, config.experts.count)
        self.activation = look_up("feed_forward", config.feed_forward, "model.feed_forward").activation
        self.top_k, self.renormalise = config.experts.top_k, config.experts.renormalised
        self.router = nn.Parameter(torch.empty(config.experts.count, config.dim))
        set_default_values(self)

    def forward(self, x: Tensor, batch: Batch | None = None) -> tuple[Tensor, dict[str, Tensor]]:  # type: ignore[override]
        routing = F.linear(x.float(), self.router.float()).softmax(-1)  # [tokens, experts]
        gates, expert_ids = routing.topk(self.top_k)
        if self.renormalise:
            gates = gates / gates.sum(-1, keepdim=True)
        sorted_experts, order = expert_ids.flatten().sort(stable=True)
        expert_ends = torch.searchsorted(
            sorted_experts, torch.arange(len(self.router), device=x.device), right=True, out_int32=True
        )
        # Rows are only permuted, never scatter-added, so the backward pass is deterministic.
        inputs = x.repeat_interleave(self.top_k, dim=0).index_select(0, order)
        inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
        outputs = self.transform(inputs, expert_ends).index_select(0, inverse)
        return (outputs.unflatten(0, (-1, self.top_k)) * gates[..., None]).sum(1).to(x.dtype), {"routing": routing}

    def initializers(self) -> dict[str, Initializer]:
        experts, dim = self.router.shape
        return {"router": Normal(torch.full((experts, 1), dim**-0.5))}

    def inactive_parameters(self) -> int:
        """The number of parameters in the experts that a token is not routed to."""
        per_expert = (self.gate_up.weight.numel() + self.down.weight.numel()) // len(self.router)
        return per_expert * (len(self.router) - self.top_k)

    def flops_per_token(self) -> float:
        return FLOPS_PER_WEIGHT * (sum(weight.numel() for weight in self.parameters()) - self.inactive_parameters())


@register("loss", "balance")
class LoadBalancingLoss(nn.Module):
    """The Switch Transformer's load-balancing loss, computed with the previous step's expert loads over all ranks.

    Using earlier loads makes the loss a plain sum over tokens, so it does not depend on how a batch is split.
    """

    loads: Tensor  # [layers, experts]: tokens per expert, divided by the mean over experts.

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        assert config.experts.count
        self.top_k = config.experts.top_k
        self.register_buffer("loads", torch.ones(config.depth, config.experts.count))
        self.counts: Tensor | int = 0  # [layers, experts]: tokens routed so far in this step, on this rank.

    def initializers(self) -> dict[str, Initializer]:
        return {"loads": Constant(1)}

    def forward(self, outputs: Outputs) -> Tensor:
        layers = [extra for extra in outputs.batch.extras if extra.name == "routing"]
        probabilities = [(extra.value * extra.mask[:, None]).sum(0) * extra.targets_per_token for extra in layers]
        self.counts += torch.stack([(self._top_k_mask(extra.value) * extra.mask[:, None]).sum(0) for extra in layers])
        # Each token's probabilities sum to 1, so subtracting 1 from the loads does not change the gradient
        # mathematically. But it makes the gradient exactly 0 for balanced loads, instead of rounding noise that the
        # optimizer would amplify.
        return ((self.loads - 1) * torch.stack(probabilities)).sum(-1).mean()

    def _top_k_mask(self, routing: Tensor) -> Tensor:
        return F.one_hot(routing.topk(self.top_k).indices, routing.size(-1)).sum(1)

    def after_step(self, sum_over_ranks: Callable[[Tensor], Tensor], applied: Tensor) -> dict[str, Tensor]:
        assert isinstance(self.counts, Tensor)
        counts, self.counts = sum_over_ranks(self.counts.double()), 0
        loads = (counts / counts.mean(-1, keepdim=True)).float()
        self.loads.copy_(loads.where(applied > 0, self.loads))
        return {"expert_load_max": loads.max(), "expert_load_min": loads.min()}
