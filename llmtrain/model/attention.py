"""Multi-head self-attention, the default mixer."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from llmtrain.kernels.attention import sdpa
from llmtrain.kernels.attention.interface import Attend, Spans
from llmtrain.model.batch import Batch
from llmtrain.model.flops import AttentionCost
from llmtrain.model.init import Initializer, Normal, has_shared_direction, set_default_values
from llmtrain.model.kv_cache import attend_with_cache, find_indices
from llmtrain.model.layer_config import LayerConfig
from llmtrain.model.linear import Linear
from llmtrain.model.norms import RMSNorm
from llmtrain.model.positions import frequencies, rotate
from llmtrain.model.precision import without_autocast
from llmtrain.model.tables import Table
from llmtrain.registry import register

# Attention is initialised to favour recent tokens: see `has_shared_direction`.
INITIAL_QK_NORM = 14  # The L2 norm of a query or key at head_dim 64, when the input is the shared direction.
INITIAL_RANGES = (140, 8)  # The initial attention range in tokens, for the first and the last KV head.


class DotProductAttention(nn.Module):
    """softmax(QK^T / sqrt(head_dim)) V within each document, with the layer's causal mask and sliding window.

    Any mixer that uses this module gets the attention backend, the KV cache and context parallelism.
    """

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.causal, self.window, self.dropout = config.causal, config.window, config.attention_dropout
        self.heads, self.kv_heads, self.head_dim = config.heads, config.kv_heads, config.head_dim
        self.dtype = config.dtype
        # Training replaces this with a faster backend, and context parallelism wraps it.
        self.backend: Attend = sdpa.attend

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        """q is [tokens, heads, head_dim], and so is the result. k and v are [tokens, kv_heads, head_dim]."""
        q, k, v, spans = q.to(self.dtype), k.to(self.dtype), v.to(self.dtype), self.spans(batch)
        with without_autocast(q.device):
            if batch.cache is None:
                dropout = self.dropout if self.training else 0.0
                return self.backend(q, k, v, spans, causal=self.causal, window=self.window, dropout=dropout)
            cache, indices = batch.cache.tensors[self], batch.cache.indices
            if (key := (type(self), cache.size(3))) not in indices:
                indices[key] = find_indices(cache, spans, self.cached_keys(batch, batch.cache.past_lengths))
            return attend_with_cache(cache, indices[key], q, k, v, causal=self.causal, window=self.window)

    def spans(self, batch: Batch) -> Spans:
        return batch.spans

    def cached_keys(self, batch: Batch, past_lengths: Sequence[int]) -> Sequence[int]:
        """The number of cached keys for each running sequence. Self-attention has one per past token."""
        return past_lengths

    def init_cache(self, sequences: int, max_length: int) -> Tensor:
        length = min(max_length, self.window or max_length)
        return torch.zeros(sequences, 2, self.kv_heads, length, self.head_dim, dtype=self.dtype)

    def attention_cost(self) -> AttentionCost:
        return AttentionCost(12 * self.heads * self.head_dim, self.causal, self.window)


@register("mixer", "attention")
@register("mixer", "sliding")  # The same class. `config.window` is set only for a sliding-window layer.
class Attention(nn.Module):
    """Grouped-query self-attention, with optional RoPE, QK-norm, output gates and value embeddings."""

    tensor_parallel_plan: ClassVar = {
        "qkv": "colwise",
        "head_gate": "colwise",
        "value_embedding": "colwise",
        "out": "rowwise",
    }

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.config, self.head_dim = config, config.head_dim
        self.out = Linear(config, config.heads * config.head_dim, {"out": config.dim}, is_output=True)
        self.q_norm, self.k_norm = qk_norm(config), qk_norm(config)
        query_rows = config.heads // config.kv_heads * config.head_dim
        parts = {"q": query_rows, "k": config.head_dim, "v": config.head_dim}
        self.qkv = Linear(config, config.dim, parts, groups=config.kv_heads)
        self.core = DotProductAttention(config)
        self.head_gate: Linear | None = None
        self.value_embedding: Table | None = None
        if config.attention_gate:
            self.head_gate = Linear(replace(config, bias=False), config.dim, {"g": 1}, groups=config.heads)
        if config.value_embeddings:
            self.value_embedding = Table(
                config.vocab_size, config.kv_heads * config.head_dim, config.dtype, "value_embedding"
            )
        set_default_values(self)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.out(self.attend(x, batch).flatten(1))

    def attend(self, x: Tensor, batch: Batch) -> Tensor:
        """Each head's output, [tokens, heads, head_dim], before the output projection."""
        q, k, v = self.project(x)
        assert batch.rotation is not None or self.config.positions != "rope", "Call `model.prepare` on the batch first."
        if batch.rotation is not None:
            q, k = rotate(q, batch.rotation), rotate(k, batch.rotation)
        if self.value_embedding is not None:
            v = v + self.value_embedding(batch.tokens).view_as(v)
        heads = self.core(q, k, v, batch)
        return heads if self.head_gate is None else heads * self.head_gate(x).sigmoid()[:, :, None]

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values, split into heads, after QK-norm and before RoPE."""
        q, k, v = self.qkv.parts.grouped(self.qkv(x), -1)
        return self.q_norm(q.reshape(len(q), -1, self.head_dim)), self.k_norm(k), v

    def initializers(self) -> dict[str, Initializer]:
        if not (has_shared_direction(self.config) and isinstance(self.qkv, Linear)):  # A subclass may replace `qkv`.
            return {}
        return {"qkv.weight": Normal(self.qkv.init_std(), _previous_token_qkv(self.config) / self.config.dim)}


def qk_norm(config: LayerConfig) -> nn.Module:
    return RMSNorm(config, config.head_dim) if config.qk_norm else nn.Identity()


def _previous_token_qkv(config: LayerConfig) -> Tensor:
    """Return the coefficient of the shared direction for each row of `qkv`.

    The coefficients give queries and keys whose score after RoPE peaks at the previous token.
    """
    angle = frequencies(config.rope, config.head_dim)
    ranges = torch.logspace(math.log10(INITIAL_RANGES[0]), math.log10(INITIAL_RANGES[1]), config.kv_heads)
    uses_frequency = angle * ranges[:, None] >= angle[0]  # A head that uses lower frequencies attends further back.
    amplitudes = uses_frequency * INITIAL_QK_NORM * (config.head_dim / 64 / uses_frequency.sum(1, keepdim=True)).sqrt()
    query, key = (
        torch.cat([amplitudes, 0 * amplitudes], 1),
        torch.cat([amplitudes * angle.cos(), amplitudes * angle.sin()], 1),
    )
    return torch.cat([query.repeat(1, config.heads // config.kv_heads), key, 0 * key], 1).flatten().float()
