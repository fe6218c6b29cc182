"""Auxiliary losses: named terms that are weighted, added to the cross-entropy and logged.

A term comes from a registered `loss`, or from a layer that returns one value per token beside its output.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from llmtrain.errors import UserError
from llmtrain.model.batch import Batch

if TYPE_CHECKING:
    from llmtrain.model.base import Model

LOSSES = "losses."  # The name prefix of the auxiliary losses' parameters and buffers.
Z_LOSS = "z"  # The fused cross-entropy computes z-loss, so that the logits are not computed twice.


class Losses(NamedTuple):
    """A micro-batch's losses. They are sums over tokens, so their totals do not depend on how a batch is split."""

    cross_entropy: Tensor
    target_count: Tensor
    statistics: dict[str, Tensor]  # Each is divided by `target_count` and logged.
    auxiliary: Tensor | None = None  # The weighted sum of the auxiliary terms. Training adds it to `cross_entropy`.


@dataclass(frozen=True)
class Outputs:
    """The argument of a registered loss: the model's final hidden states, and its batch."""

    model: "Model"
    batch: Batch
    hidden: Tensor  # [tokens, dim]: the input of the output layer.

    def logits(self) -> Tensor:
        """Return the fp32 logits, [tokens, vocab_size]. This tensor is large, so prefer `cross_entropy`."""
        index, slices = self.model.token_slice
        return self.model.logits(self.hidden, slice(None)).chunk(slices)[index]

    def cross_entropy(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The summed cross-entropy of the output layer on any hidden states. A target of -100 is ignored."""
        return self.model.cross_entropy(hidden.to(self.hidden.dtype), targets).loss


def loss_terms(outputs: Outputs, losses: nn.ModuleDict) -> dict[str, Tensor]:
    """Return each auxiliary term, unweighted and summed over tokens. Terms from several layers are averaged."""
    by_layer = defaultdict[str, list[Tensor]](list)
    for name, value, mask, targets_per_token in outputs.batch.extras:
        if value.ndim < 2:  # An extra with more dimensions is not a loss term, but registered losses can read it.
            by_layer[name].append(_sum_over_tokens(name, value, mask) * targets_per_token)
    terms = {name: sum(values[1:], values[0]) / len(values) for name, values in by_layer.items()}
    for name, loss in losses.items():
        value = loss(outputs)
        terms[name] = value.float() if value.ndim == 0 else _sum_over_tokens(name, value, outputs.batch.mask)
    return terms


def _sum_over_tokens(name: str, value: Tensor, mask: Tensor) -> Tensor:
    if value.shape != mask.shape:
        raise UserError(
            f"The loss term {name!r} has the shape {list(value.shape)}, but needs one value per token: "
            f"{list(mask.shape)}. Do not take the mean over tokens: llmtrain does that, over all ranks."
        )
    return value.float().where(mask, 0).sum()
