"""What the model takes and returns."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from llmtrain.kernels.attention.interface import Spans
from llmtrain.runtime.device import upload


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [tokens]
    targets: Tensor  # [tokens]; IGNORED at padding
    positions: Tensor  # [tokens], from 0 in each span
    spans: Spans

    def to(self, device: torch.device) -> "Batch":
        tokens, targets, positions = (upload(x, device) for x in (self.tokens, self.targets, self.positions))
        return Batch(tokens, targets, positions, self.spans.to(device))


class Losses(NamedTuple):
    """Sums, never means, so that any split of a batch adds up to the same."""

    total: Tensor
    targets: Tensor
    statistics: dict[str, Tensor]  # Each is summed over the targets.
