"""Token shift: each token's access to the previous few tokens, for convolutions and similar layers."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llmtrain.model.batch import Batch


class TokenShift(nn.Module):
    """Shift a tensor by 1 to `steps` tokens, within each document.

    A layer that reads earlier tokens only through this module supports the generation cache and context parallelism.
    """

    def __init__(self, steps: int, features: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.steps, self.features, self.dtype = steps, features, dtype
        # If a batch's tokens are split between ranks, this returns the `steps` rows before this rank's slice.
        self.fetch_preceding: Callable[[Tensor, int], Tensor] | None = None

    def forward(self, x: Tensor, batch: Batch) -> list[Tensor]:
        """x is [tokens, features]. Result i is x shifted by i + 1 tokens, with zeros at the start of each document."""
        steps = self.steps
        padded = torch.cat([self.fetch_preceding(x, steps), x]) if self.fetch_preceding else F.pad(x, (0, 0, steps, 0))
        shifted = [
            padded[steps - step : -step].where(batch.positions[:, None] >= step, 0) for step in range(1, steps + 1)
        ]
        if batch.cache is not None:
            cache, num_running = batch.cache.tensors[self], len(batch.cache.past_lengths)
            for index, rows in enumerate(shifted):  # Each running sequence has one token in the batch.
                rows[:num_running] = cache[:num_running, index]
            last_tokens = batch.offsets[1:] - 1
            cache[: len(last_tokens)] = torch.stack([rows[last_tokens] for rows in (x, *shifted[:-1])], dim=1)
        return shifted

    def init_cache(self, sequences: int, max_length: int) -> Tensor:
        """The last `steps` inputs of each sequence, most recent first."""
        return torch.zeros(sequences, self.steps, self.features, dtype=self.dtype)
