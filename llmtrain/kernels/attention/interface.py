"""The interface that all attention backends implement."""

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
    """Document boundaries in the packed queries and keys, like flash-attn's `cu_seqlens`. Documents may be empty."""

    queries: Tensor  # [documents + 1], int32
    keys: Tensor
    max_queries: int  # An upper bound on a document's length. It is constant, because a change would recompile.
    max_keys: int
    host_queries: Tensor  # The same offsets on the CPU, for the backends that loop over documents.
    host_keys: Tensor
    # The documents' lengths, for eager code only. They change in every batch, so compiled code that read them would be
    # recompiled.
    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]

    @classmethod
    def of(cls, queries: Sequence[int], keys: Sequence[int], max_queries: int, max_keys: int) -> Self:
        # Separate tensors, because compiled flash-attn 2 fails if the same tensor is passed twice.
        a, b, c, d = (torch.tensor(offsets, dtype=torch.int32) for offsets in (queries, keys, queries, keys))
        lengths = (tuple(end - start for start, end in pairwise(offsets)) for offsets in (queries, keys))
        return cls(a, b, max_queries, max_keys, c, d, *lengths)

    @classmethod
    def of_lengths(cls, queries: Sequence[int], keys: Sequence[int]) -> Self:
        return cls.of([0, *accumulate(queries)], [0, *accumulate(keys)], max(queries, default=0), max(keys, default=0))

    def __post_init__(self) -> None:
        if "torch._dynamo" not in sys.modules:  # Nothing is compiled, so skip this slow import.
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

        A query attends only to keys in its own document. Queries and keys are aligned at the document's end, and
        `window` is measured from the key that a query is aligned with. `dropout` must be 0 unless `Backend.dropout` is
        set.
        """


def window_extent(causal: bool, window: int | None) -> tuple[int | None, int | None]:
    """The number of keys that a query attends to on its left and on its right. None means no limit."""
    left = None if window is None else window - 1
    return left, 0 if causal else left


def visible(queries: int, keys: int, shift: int, causal: bool, window: int | None, device: torch.device) -> Tensor:
    """[queries, keys]: True where a query attends to a key. Query i is aligned with key i + shift."""
    left, right = window_extent(causal, window)
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device)
    return mask.tril(keys if right is None else shift + right).triu(-queries if left is None else shift - left)
