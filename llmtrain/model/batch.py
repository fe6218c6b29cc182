"""What the model takes and returns."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from llmtrain.kernels.attention.interface import Spans
from llmtrain.kernels.loss import IGNORED
from llmtrain.runtime.device import upload


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [tokens]
    targets: Tensor  # [tokens]; IGNORED where nothing is predicted
    positions: Tensor  # [tokens], from 0 in each span
    spans: Spans
    padding: Tensor | None = None  # [tokens]; by default, where nothing is predicted
    source: "Batch | None" = None  # What an encoder reads.
    cross: Spans | None = None  # These tokens as the queries, and the source's as the keys.
    scored: Tensor | None = None  # Where few tokens have a target: a fixed number of places that includes them all.

    def real(self) -> Tensor:
        return self.targets != IGNORED if self.padding is None else ~self.padding

    def to(self, device: torch.device) -> "Batch":
        tokens, targets, positions = (upload(x, device) for x in (self.tokens, self.targets, self.positions))
        padding, scored = (None if x is None else upload(x, device) for x in (self.padding, self.scored))
        source, cross = self.source and self.source.to(device), self.cross and self.cross.to(device)
        return Batch(tokens, targets, positions, self.spans.to(device), padding, source, cross, scored)


class Losses(NamedTuple):
    """Sums, never means, so that any split of a batch adds up to the same."""

    total: Tensor
    targets: Tensor
    statistics: dict[str, Tensor]  # Each is summed over the targets.
    penalty: Tensor | None = None  # Minimised with `total`, but no part of the loss that is reported.
    expert_counts: Tensor | None = None  # [layers, experts]
