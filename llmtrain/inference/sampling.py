"""Sample tokens from logits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import msgspec
import torch
import xxhash
from torch import Tensor

from llmtrain.errors import UserError

MIN_TEMPERATURE = 1e-6  # Below this, decoding is greedy.


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.8  # 0 is greedy.
    top_k: int = 40  # 0 disables top-k filtering.
    top_p: float = 1.0
    seed: int = 0

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Build from keyword options. An option that is None gets its default."""
        known = [field.name for field in fields(cls)]
        if unknown := sorted(options.keys() - known):
            raise UserError(f"There is no option {unknown[0]}. The options are max_tokens, {', '.join(known)}.")
        try:
            return msgspec.convert({key: value for key, value in options.items() if value is not None}, cls)
        except msgspec.ValidationError as error:
            raise UserError(f"{error}.") from None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"The temperature must be 0 (greedy) or a positive number, not {self.temperature}.")
        if self.top_k < 0:
            raise UserError(f"top-k must be 0 (all tokens) or more, not {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top-p must be above 0 and at most 1, not {self.top_p}.")

    def sample(self, logits: Tensor, rng_keys: Sequence[str]) -> list[int]:
        """Sample one token per row of [rows, vocab] logits. A row's randomness depends only on the seed and its key."""
        if self.temperature < MIN_TEMPERATURE:
            return logits.argmax(-1).tolist()
        ids = torch.arange(logits.size(1), device=logits.device).expand_as(logits)
        if self.top_k or self.top_p < 1:
            logits, ids = logits.topk(min(self.top_k or logits.size(1), logits.size(1)))
        probs = ((logits - logits.amax(-1, keepdim=True)) / self.temperature).softmax(-1)
        if self.top_p < 1:
            probs = probs.masked_fill(probs.cumsum(-1) - probs >= self.top_p, 0)
        # The Gumbel-max trick, as argmax(p / Exp(1)). It is far less sensitive to rounding than inverse-CDF sampling.
        hashes = torch.tensor([xxhash.xxh32_intdigest(f"{self.seed} {key}".encode()) for key in rng_keys])
        uniform = (_hash32(_hash32(ids) ^ hashes.to(ids.device)[:, None]) + 0.5) / (2**32 + 512)
        winners = (probs / -torch.log1p(-uniform)).argmax(-1, keepdim=True)
        return ids.gather(-1, winners).flatten().tolist()


def _hash32(x: Tensor) -> Tensor:
    """A 32-bit hash that is the same on every device. The multipliers are odd, and too small to overflow an int64."""
    for factor in (0x5851F42D, 0x4C957F2D, 0x2545F491):
        x = (x ^ x >> 16) * factor & 0xFFFFFFFF
    return x ^ x >> 16
