"""The FLOPs of a forward and a backward pass. Only matrix multiplications count."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmtrain.model.parameter_groups import default_group

FLOPS_PER_WEIGHT = 6  # A multiply and an add, once in the forward pass and twice in the backward pass.


class AttentionCost(NamedTuple):
    """What an attention layer's scores cost. Unlike the other FLOPs, this depends on the documents' lengths."""

    flops_per_pair: int  # For each query and key that it attends to.
    causal: bool
    window: int | None
    queries_per_token: float = 1
    keys_per_token: float | None = None  # Set only for cross-attention, where the keys are other tokens.

    def flops(self, lengths: NDArray[Any]) -> float:
        """For documents of these lengths. Masked pairs cost nothing."""
        queries = lengths * self.queries_per_token
        if self.keys_per_token is not None:
            return float(self.flops_per_pair * queries @ (lengths * self.keys_per_token))
        reach = np.minimum(queries, self.window or queries)
        causal_pairs = (queries * reach - reach * (reach - 1) / 2).sum()
        return float(self.flops_per_pair * (causal_pairs if self.causal else 2 * causal_pairs - queries.sum()))


def flops_per_token(module: Any) -> float:
    """The module's own `flops_per_token()` if it has one. Attention scores are not included."""
    if hasattr(module, "flops_per_token"):
        return float(module.flops_per_token())
    # Otherwise assume that each weight of a matrix or a convolution is used once per token. Embeddings are free.
    chosen = getattr(module, "optimizer_groups", {})
    groups = {
        each: chosen.get(name) or default_group(module, each) for name, each in module.named_parameters(recurse=False)
    }
    weights = sum(weight.numel() for weight, group in groups.items() if group not in ("embedding", "gain"))
    return FLOPS_PER_WEIGHT * weights + sum(map(flops_per_token, module.children()))


def attention_costs(module: Any) -> list[AttentionCost]:
    return [each.attention_cost() for each in module.modules() if hasattr(each, "attention_cost")]
