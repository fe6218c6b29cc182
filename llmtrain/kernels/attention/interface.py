"""What every attention backend takes and returns."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Protocol, Self

import torch
from torch import Tensor

from llmtrain.runtime.device import upload


@dataclass(frozen=True)
class Spans:
    """Where each document begins among the queries and among the keys. A document may be empty."""

    queries: Tensor  # [documents + 1], int32
    keys: Tensor
    max_queries: int  # Bounds on a document's length. Compiled code is specialised to them, so they stay constant.
    max_keys: int
    host_queries: Tensor  # The same offsets on the CPU, for the backends that loop over documents.
    host_keys: Tensor
    query_lengths: tuple[int, ...]  # For Python code. Compiled code must not read these: they change in every batch.
    key_lengths: tuple[int, ...]

    @classmethod
    def of(cls, queries: Sequence[int], keys: Sequence[int], max_queries: int, max_keys: int) -> Self:
        # Four tensors, because compiled flash-attn 2 fails when two of its arguments are one tensor.
        a, b, c, d = (torch.tensor(offsets, dtype=torch.int32) for offsets in (queries, keys, queries, keys))
        lengths = (tuple(end - start for start, end in pairwise(offsets)) for offsets in (queries, keys))
        return cls(a, b, max_queries, max_keys, c, d, *lengths)

    @classmethod
    def of_lengths(cls, queries: Sequence[int], keys: Sequence[int]) -> Self:
        return cls.of([0, *accumulate(queries)], [0, *accumulate(keys)], max(queries, default=0), max(keys, default=0))

    def __post_init__(self) -> None:
        if "torch._dynamo" not in sys.modules:  # Then nothing is compiled, and importing it takes a second.
            return
        for offsets in (self.queries, self.keys, self.host_queries, self.host_keys):
            torch._dynamo.maybe_mark_dynamic(offsets, 0)

    def to(self, device: torch.device) -> Self:
        return replace(self, queries=upload(self.queries, device), keys=upload(self.keys, device))


class Attend(Protocol):
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, spans: Spans, *, causal: bool, window: int | None, dropout: float = 0
    ) -> Tensor:
        """q [queries, heads, head_dim]; k and v [keys, kv_heads, head_dim]; returns the shape of q.

        A query sees keys of its own document only. A document's last query lines up with its last key, and a query
        sees keys less than `window` away from that place. Only a backend that says so takes `dropout`.
        """


def reach(causal: bool, window: int | None) -> tuple[int | None, int | None]:
    """How many keys a query sees to its left and to its right. None is all."""
    left = None if window is None else window - 1
    return left, 0 if causal else left


def visible(queries: int, keys: int, shift: int, causal: bool, window: int | None, device: torch.device) -> Tensor:
    """[queries, keys]: whether a query sees a key, where query i lines up with key i + shift."""
    left, right = reach(causal, window)
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device)
    return mask.tril(keys if right is None else shift + right).triu(-queries if left is None else shift - left)
