"""Attention with a KV cache. In one batch, running sequences decode one token each and new prompts are prefilled.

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
    """Cache read and write positions for one forward pass. Layers with the same cache length share them."""

    new_keys: Tensor  # The indices of the batch's keys to store.
    rows: Tensor  # The cache row (the sequence) for each of those keys.
    slots: Tensor  # The position within that row.
    bias: Tensor  # [running sequences, 1, 1, slots]: 0 where a slot holds a key, and minus infinity elsewhere.
    prompts: Spans  # Boundaries of the new prompts, which follow the running sequences in the batch.
    first_prompt_key: int


def find_indices(cache: Tensor, spans: Spans, past_lengths: Sequence[int]) -> Indices:
    """Compute the `Indices` of a batch. `past_lengths` is the number of cached keys in each running sequence."""
    num_running, length = len(past_lengths), cache.size(3)
    new_positions = [
        range(past, past + count) for count, past in zip_longest(spans.key_lengths, past_lengths, fillvalue=0)
    ]
    keys = [(row, position, positions.stop) for row, positions in enumerate(new_positions) for position in positions]
    stored = [
        (key, row, position % length) for key, (row, position, end) in enumerate(keys) if position >= end - length
    ]
    new_keys, rows, slots = upload(torch.tensor(stored, dtype=torch.long).view(-1, 3), cache.device).unbind(1)

    total_lengths = [positions.stop for positions in new_positions[:num_running]]
    filled = torch.arange(min(length, max(total_lengths, default=0))) < torch.tensor(total_lengths)[:, None, None, None]
    bias = upload(torch.where(filled, 0.0, -torch.inf).to(cache.dtype), cache.device)
    prompts = Spans.of_lengths(spans.query_lengths[num_running:], spans.key_lengths[num_running:])
    return Indices(new_keys, rows, slots, bias, prompts, sum(spans.key_lengths[:num_running]))


def attend_with_cache(cache: Tensor, indices: Indices, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Write k and v to the cache, and attend.

    Each running sequence has one query, which attends to its cached keys. A new prompt attends only to its own tokens.
    """
    keys, values = cache.unbind(1)
    keys[indices.rows, :, indices.slots] = k[indices.new_keys]
    values[indices.rows, :, indices.slots] = v[indices.new_keys]
    num_running, slots = len(indices.bias), indices.bias.size(3)
    outputs = []
    if num_running:
        # Query heads that share a KV head go in the sequence dimension, so that no keys are copied.
        grouped = q[:num_running].unflatten(1, (keys.size(1), -1))
        keys, values = cache[:num_running, :, :, :slots].unbind(1)
        outputs.append(F.scaled_dot_product_attention(grouped, keys, values, attn_mask=indices.bias).flatten(1, 2))
    if len(q) > num_running:
        first = indices.first_prompt_key
        outputs.append(sdpa.attend(q[num_running:], k[first:], v[first:], indices.prompts, **options))
    return torch.cat(outputs)
