"""The built-in linear layer, which can hold several matrices fused into one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llmtrain.config.model import ModelConfig
from llmtrain.kernels.grouped import grouped_product
from llmtrain.model.init import GPT2_STD, Constant, Initializer, Normal, set_default_values
from llmtrain.runtime.device import is_cpu


@dataclass(frozen=True)
class Parts:
    """The layout of a weight that fuses several matrices, such as q, k and v.

    The matrices' rows are interleaved in groups, so any set of groups is a valid tensor-parallel shard.
    """

    names: tuple[str, ...]
    rows: tuple[int, ...]  # Rows per group, for each matrix.

    def grouped(self, tensor: Tensor, dim: int) -> tuple[Tensor, ...]:
        """Return one view per matrix, with dimension `dim` (a negative index) split into [groups, rows]."""
        return tensor.unflatten(dim, (-1, sum(self.rows))).split(list(self.rows), dim)

    def split(self, weight: Tensor) -> list[Tensor]:
        """Separate a fused [..., rows, columns] weight into its matrices."""
        return [part.flatten(-3, -2) for part in self.grouped(weight, -2)]

    def join(self, matrices: Sequence[Tensor]) -> Tensor:
        groups = [matrix.unflatten(-2, (-1, rows)) for matrix, rows in zip(matrices, self.rows, strict=True)]
        return torch.cat(groups, dim=-2).flatten(-3, -2)


class Linear(nn.Module):
    """A linear layer that computes in its input's dtype. Experts' weights are stacked along the rows."""

    def __init__(
        self,
        config: ModelConfig,
        in_features: int,
        parts: dict[str, int],
        *,
        groups: int = 1,
        experts: int = 1,
        is_output: bool = False,
    ) -> None:
        """`parts` maps each matrix's name to its rows per group.

        `is_output` marks a projection that writes to the residual stream, which is initialised differently.
        """
        super().__init__()
        self.config, self.is_output = config, is_output
        self.parts, self.experts = Parts(tuple(parts), tuple(parts.values())), experts
        self.weight = nn.Parameter(torch.empty(experts * groups * sum(parts.values()), in_features))
        self.bias = nn.Parameter(torch.empty(len(self.weight))) if config.bias and experts == 1 else None
        self.matmul: Callable[[Tensor, Tensor, Tensor | None], Tensor] = F.linear  # FP8 replaces it.
        set_default_values(self)

    def forward(self, x: Tensor, expert_ends: Tensor | None = None) -> Tensor:
        """With experts, `x` must be sorted by expert, and `expert_ends` holds each expert's end offset."""
        weight = self.weight.to(x.dtype)
        if expert_ends is not None:
            return grouped_product(x, weight.unflatten(0, (self.experts, -1)).mT, expert_ends)
        return self.matmul(x, weight, None if self.bias is None else self.bias.to(x.dtype))

    def initializers(self) -> dict[str, Initializer]:
        return {"weight": Normal(self.init_std()), "bias": Constant(0)}

    def init_std(self) -> Tensor:
        """The init std of each row, [rows, 1]."""
        config, (rows, fan_in) = self.config, self.weight.shape
        scale_by_depth = self.is_output and config.norm_place == "pre"
        std = torch.empty(rows, 1)
        for part in self.parts.grouped(std, -2):
            by_scheme = {
                "recipe": 0 if self.is_output else 0.6 / fan_in**0.5,  # Every block starts as the identity.
                "normal": GPT2_STD / (2 * config.layers) ** 0.5 if scale_by_depth else GPT2_STD,
                "xavier": (2 / (fan_in + part.numel() / self.experts)) ** 0.5,
            }
            part.fill_(by_scheme[config.init])
        return std


def embedding_lookup(table: Tensor, ids: Tensor) -> Tensor:
    # FSDP provides the table in bf16. A CPU would then accumulate its gradient in bf16, and lose small terms.
    return F.embedding(ids, table.float() if torch.is_grad_enabled() and is_cpu(table.device) else table)
