"""Attention during generation: store the new keys and values, and attend to the stored ones.

A layer's cache is [sequences, 2, kv_heads, length, head_dim]. With a sliding window it is a ring buffer of the
window's length. Keys are stored after RoPE, so their order in the ring does not matter.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from llmtrain.kernels.attention import sdpa
from llmtrain.kernels.attention.interface import Spans
from llmtrain.runtime.device import upload


class Indices(NamedTuple):
    """For one forward pass. All layers whose caches have the same length share them."""

    new_keys: Tensor  # Which of the batch's keys are stored,
    rows: Tensor  # in which sequence's row of the cache,
    slots: Tensor  # and at which place in that row.
    bias: Tensor  # [running sequences, 1, 1, slots]: 0 where a slot holds a key, and minus infinity elsewhere.
    prompts: Spans  # The new prompts, which follow the running sequences in the batch.
    first_prompt_key: int


def find_indices(cache: Tensor, spans: Spans, past_lengths: Sequence[int]) -> Indices:
    """`past_lengths` counts the keys that are already cached, for each running sequence."""
    running, length = len(past_lengths), cache.size(3)
    new = [range(past, past + count) for count, past in zip_longest(spans.key_lengths, past_lengths, fillvalue=0)]
    keys = [(row, position, positions.stop) for row, positions in enumerate(new) for position in positions]
    stored = [
        (key, row, position % length) for key, (row, position, end) in enumerate(keys) if position >= end - length
    ]
    new_keys, rows, slots = upload(torch.tensor(stored, dtype=torch.long).view(-1, 3), cache.device).unbind(1)

    totals = [positions.stop for positions in new[:running]]
    filled = torch.arange(min(length, max(totals, default=0))) < torch.tensor(totals)[:, None, None, None]
    bias = upload(torch.where(filled, 0.0, -torch.inf).to(cache.dtype), cache.device)
    prompts = Spans.of_lengths(spans.query_lengths[running:], spans.key_lengths[running:])
    return Indices(new_keys, rows, slots, bias, prompts, sum(spans.key_lengths[:running]))


def attend_with_cache(cache: Tensor, indices: Indices, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Each running sequence has one query, which reads the cache. A new prompt attends only to itself."""
    keys, values = cache.unbind(1)
    keys[indices.rows, :, indices.slots] = k[indices.new_keys]
    values[indices.rows, :, indices.slots] = v[indices.new_keys]
    running, slots = len(indices.bias), indices.bias.size(3)
    outputs = []
    if running:
        # The query heads that share a KV head are passed as that many queries, so that no key is copied.
        grouped = q[:running].unflatten(1, (keys.size(1), -1))
        keys, values = cache[:running, :, :, :slots].unbind(1)
        outputs.append(F.scaled_dot_product_attention(grouped, keys, values, attn_mask=indices.bias).flatten(1, 2))
    if len(q) > running:
        first = indices.first_prompt_key
        outputs.append(sdpa.attend(q[running:], k[first:], v[first:], indices.prompts, **options))
    return torch.cat(outputs)
