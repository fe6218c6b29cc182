"""The FLOPs of a forward and a backward pass. Only matrix multiplications count."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmtrain.model.parameter_groups import default_group

FLOPS_PER_WEIGHT = 6  # A multiply and an add, once in the forward pass and twice in the backward pass.


class AttentionCost(NamedTuple):
    """The FLOP count of one layer's attention kernel. Unlike all other FLOPs, it depends on document lengths."""

    flops_per_pair: int  # Per unmasked query-key pair.
    causal: bool
    window: int | None
    queries_per_token: float = 1
    keys_per_token: float | None = None  # Set only for cross-attention, whose keys come from the encoder.

    def flops(self, lengths: NDArray[Any]) -> float:
        """Total FLOPs for documents of these lengths. Masked pairs are not counted."""
        queries = lengths * self.queries_per_token
        if self.keys_per_token is not None:
            return float(self.flops_per_pair * queries @ (lengths * self.keys_per_token))
        span = np.minimum(queries, self.window or queries)
        causal_pairs = (queries * span - span * (span - 1) / 2).sum()
        return float(self.flops_per_pair * (causal_pairs if self.causal else 2 * causal_pairs - queries.sum()))


def flops_per_token(module: Any) -> float:
    """A module's FLOPs per token, without attention scores. A module may define `flops_per_token()` to override it."""
    if hasattr(module, "flops_per_token"):
        return float(module.flops_per_token())
    # Otherwise assume that each weight of a matrix or a convolution is used once per token. Embeddings are free.
    group_overrides = getattr(module, "optimizer_groups", {})
    groups = {
        weight: group_overrides.get(name) or default_group(module, weight)
        for name, weight in module.named_parameters(recurse=False)
    }
    num_weights = sum(weight.numel() for weight, group in groups.items() if group in ("matrix", "head", "router"))
    return FLOPS_PER_WEIGHT * num_weights + sum(map(flops_per_token, module.children()))


def attention_costs(module: Any) -> list[AttentionCost]:
    return [each.attention_cost() for each in module.modules() if hasattr(each, "attention_cost")]
