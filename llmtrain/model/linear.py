"""Matrices, and the one description of how a fused matrix is laid out."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Parts:
    """Several logical matrices in one, interleaved in groups of rows so that whole groups are a valid shard."""

    names: tuple[str, ...]
    rows: tuple[int, ...]  # Of each part, in one group.

    def grouped(self, tensor: Tensor, dim: int) -> tuple[Tensor, ...]:
        """Views of the parts, with the negative dimension `dim` opened into [groups, rows]."""
        return tensor.unflatten(dim, (-1, sum(self.rows))).split(list(self.rows), dim)

    def split(self, weight: Tensor) -> list[Tensor]:
        """[..., rows, columns] as its logical matrices."""
        return [part.flatten(-3, -2) for part in self.grouped(weight, -2)]

    def join(self, matrices: Sequence[Tensor]) -> Tensor:
        groups = [matrix.unflatten(-2, (-1, rows)) for matrix, rows in zip(matrices, self.rows, strict=True)]
        return torch.cat(groups, dim=-2).flatten(-3, -2)


class Linear(nn.Module):
    """A matrix without a bias, used in the precision of its input."""

    def __init__(self, inputs: int, groups: int = 1, **rows: int) -> None:
        super().__init__()
        self.parts = Parts(tuple(rows), tuple(rows.values()))
        self.weight = nn.Parameter(torch.empty(groups * sum(rows.values()), inputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype))
