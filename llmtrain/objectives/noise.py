"""Randomness for the denoising objectives. It depends on the seed and the row, not on the rank or the micro-batch."""

from dataclasses import dataclass

import numpy as np
import xxhash

from llmtrain.config.model import NoiseConfig
from llmtrain.data.rows import Row


@dataclass(frozen=True)
class Noise:
    config: NoiseConfig
    seed: int
    first_id: int  # The first id after the tokenizer's vocabulary: the mask token, or the first sentinel.

    def generator(self, row: Row) -> np.random.Generator:
        return np.random.default_rng([self.seed, xxhash.xxh3_64_intdigest(row.tokens.astype("<i4").tobytes())])

    def masked_count(self, tokens: float) -> int:
        """The number of tokens to mask. It is at least one, so that every step and validation set has a target."""
        return max(1, round(self.config.fraction * tokens))
