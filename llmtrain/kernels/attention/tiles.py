"""Split attention over packed documents into dense tiles, for kernels that do not support variable lengths."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from llmtrain.kernels.attention.interface import visible, window_extent

MASKED_TILE = 256
SHORT_DOCUMENT = 512


class DocumentGroup(NamedTuple):
    """Consecutive documents of the same length, which go through a kernel as one batch."""

    documents: int
    queries: int
    keys: int


class Tile(NamedTuple):
    """A slice of a document's queries, and the slice of keys that they attend to."""

    queries: slice
    keys: slice
    is_causal: bool
    bias: Callable[[], Tensor | None] = lambda: None  # Built on demand, so only one mask is in memory at a time.


def document_groups(q_offsets: Tensor, k_offsets: Tensor) -> list[DocumentGroup]:
    lengths = zip(q_offsets.diff().tolist(), k_offsets.diff().tolist(), strict=True)
    return [DocumentGroup(len(list(same)), *pair) for pair, same in groupby(pair for pair in lengths if any(pair))]


def split_by_group(tensor: Tensor, groups: list[DocumentGroup], *, keys: bool = False) -> list[Tensor]:
    """Views of [tokens, heads, ...] as [documents, heads, length, ...], one per group."""
    shapes = [(group.documents, group.keys if keys else group.queries) for group in groups]
    parts = tensor.split([documents * length for documents, length in shapes])
    return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]


def tiles(group: DocumentGroup, causal: bool, window: int | None, size: int | None, like: Tensor) -> Iterator[Tile]:
    """Yield tiles of `size` queries. If `size` is None, a document is split only if it needs an explicit mask."""
    if window is not None and window >= group.keys:
        window = None
    if window is None and group.queries and size is None and (not causal or group.queries == group.keys):
        yield Tile(slice(None), slice(None), causal)
        return
    size, shift = size or MASKED_TILE, group.keys - group.queries
    left, right = window_extent(causal, window)
    for start in range(0, group.queries, size):
        stop = min(start + size, group.queries)
        first = 0 if left is None else max(0, start + shift - left)
        last = group.keys if right is None else min(group.keys, stop + shift + right)
        shape = stop - start, last - first, start + shift - first
        tile = Tile(slice(start, stop), slice(first, last), False)
        bias = partial(_cached_bias if window or group.keys <= SHORT_DOCUMENT else _bias, *shape, causal, window)
        yield tile._replace(bias=partial(bias, like.dtype, like.device)) if causal or window else tile


def _bias(
    queries: int, keys: int, shift: int, causal: bool, window: int | None, dtype: torch.dtype, device: torch.device
) -> Tensor:
    return torch.where(visible(queries, keys, shift, causal, window, device), 0.0, -torch.inf).to(dtype)


_cached_bias = lru_cache(maxsize=32)(_bias)
