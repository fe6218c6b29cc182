"""Lookup tables beside the token embedding. They add many parameters and almost no FLOPs."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from llmtrain.model.batch import Batch
from llmtrain.model.init import Constant, Initializer, set_default_values
from llmtrain.model.layer_config import LayerConfig
from llmtrain.model.linear import embedding_lookup
from llmtrain.model.token_shift import TokenShift

HASH_MULTIPLIER, HASH_MODULUS = 1_000_003, 2**31 - 1  # Both are prime. Their product fits in an int64.


class Table(nn.Module):
    """An embedding that starts at zero, so that adding it does not change the initial model."""

    output_dim: ClassVar = 1  # The dimension of `weight` that tensor parallelism splits.

    def __init__(self, rows: int, features: int, dtype: torch.dtype, optimizer_group: str) -> None:
        super().__init__()
        self.weight, self.dtype = nn.Parameter(torch.empty(rows, features)), dtype
        self.optimizer_groups = {"weight": optimizer_group}
        set_default_values(self)

    def forward(self, ids: Tensor) -> Tensor:
        return embedding_lookup(self.local_weight(), ids).to(self.dtype)

    def local_weight(self) -> Tensor:
        """Under tensor parallelism, this returns the rank's own features."""
        return self.weight

    def initializers(self) -> dict[str, Initializer]:
        return {"weight": Constant(0)}

    def inactive_parameters(self) -> int:
        """A token reads only one row, so the whole table counts as inactive.

        The default run length follows the number of active parameters, so a table does not increase it.
        """
        return self.weight.numel()


class NgramEmbedding(nn.Module):
    """The sum of one embedding for each n-gram that ends at a token. The n-grams are hashed into one table."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.rows = config.ngram_table_size * config.vocab_size
        self.table = Table(self.rows, config.dim, config.dtype, "ngram")
        self.shift = TokenShift(config.max_ngram - 1, 1, torch.long)

    def forward(self, batch: Batch) -> Tensor:
        ids = batch.tokens[:, None] + 1  # 0 stands for a place before the start of the document.
        hashes = [ids]
        for earlier_ids in self.shift(ids, batch):
            hashes.append((hashes[-1] * HASH_MULTIPLIER + earlier_ids) % HASH_MODULUS)
        return self.table(torch.cat(hashes[1:], dim=1) % self.rows).sum(1)
