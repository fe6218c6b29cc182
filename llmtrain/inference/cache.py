"""Forward passes during generation, with or without the cache."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from llmtrain.inference.drafts import Draft
from llmtrain.kernels.attention import sdpa
from llmtrain.model import Model
from llmtrain.model.cache import Cache, modules_with_cache
from llmtrain.model.encoders.t5 import CrossDotProductAttention
from llmtrain.model.packing import pack
from llmtrain.runtime.device import free_memory_bytes, upload

MEMORY_SHARE = 0.5  # Of the device's free memory. If the cache would need more, fewer sequences run at once.


def make_cache(model: Model, drafts: Sequence[Draft], batch_size: int) -> tuple[Cache, int]:
    """A cache that is long enough for any of the drafts, and how many of them it holds at once."""
    longest = max(min(draft.context, len(draft.prompt) + draft.max_tokens) for draft in drafts)
    longest_source = max(len(draft.source) for draft in drafts)
    max_lengths = {
        module: longest_source if isinstance(module, CrossDotProductAttention) else longest
        for module in modules_with_cache(model)
    }
    device, bytes_per_sequence = model.embedding.device, Cache(max_lengths, 1, "meta").nbytes
    fitting = int(MEMORY_SHARE * free_memory_bytes(device) / max(1, bytes_per_sequence))
    sequences = max(1, min(batch_size, len(drafts), fitting))
    return Cache(max_lengths, sequences, device), sequences


@torch.no_grad()
def next_logits(model: Model, running: Sequence[Draft], new: Sequence[Draft], cache: Cache | None) -> Tensor:
    """The logits of each draft's next token. With a cache, only the last token of a running draft is computed."""
    texts = [draft.written[-1:] if cache else draft.recent() for draft in running] + [draft.recent() for draft in new]
    sources = [draft.source for draft in (*running, *new) if draft.source]
    if cache:
        cache.begin_pass([len(draft.in_view) - 1 for draft in running], len(new))
    device, last = model.embedding.device, torch.tensor([*accumulate(map(len, texts))]) - 1
    with sdpa_kernel([*sdpa.KERNELS, SDPBackend.MATH]):
        logits: Tensor = model(pack(texts, sources, cache).to(device), upload(last, device))
    return logits
