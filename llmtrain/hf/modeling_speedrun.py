"""LFM3 with value embeddings and hashed n-gram embeddings, for `transformers`.

llmtrain copies this file into the export of such a model, and never imports it. Load the export with
`AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicCache, Lfm3Config, Lfm3ForCausalLM, Lfm3Model
from transformers.cache_utils import LinearAttentionLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.lfm3.modeling_lfm3 import Lfm3Attention, apply_rotary_pos_emb, eager_attention_forward
from transformers.utils.generic import merge_with_config_defaults

HASH_MULTIPLIER, HASH_MODULUS = 1_000_003, 2**31 - 1


class SpeedrunConfig(Lfm3Config):
    model_type = "llmtrain_speedrun"

    use_value_embeddings: bool = False
    max_ngram: int = 1  # The longest n-gram that has an embedding. 1 disables n-gram embeddings.
    ngram_table_size: int = 8  # The rows of the n-gram table, as a multiple of the vocabulary size.


class ValueEmbeddingAttention(Lfm3Attention):
    """Attention that adds an embedding of each token to the token's values."""

    def __init__(self, config: SpeedrunConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.value_embedding = nn.Embedding(config.vocab_size, self.v_proj.out_features)

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None,
        token_ids: Tensor,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        values = self.v_proj(hidden_states) + self.value_embedding(token_ids)
        q, k, v = (
            each.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)  # [batch, heads, tokens, head_dim]
            for each in (self.q_proj(hidden_states), self.k_proj(hidden_states), values)
        )
        q, k = apply_rotary_pos_emb(self.q_norm(q), self.k_norm(k), *position_embeddings)
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx, kwargs=kwargs)

        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        dropout = self.attention_dropout if self.training else 0.0
        kwargs |= {"dropout": dropout, "scaling": self.scaling, "sliding_window": self.sliding_window}
        heads, weights = attend(self, q, k, v, attention_mask, **kwargs)
        if self.g_proj is not None:
            heads = heads * self.g_proj(hidden_states).sigmoid()[..., None]
        return self.o_proj(heads.flatten(2)), weights


class SpeedrunModel(Lfm3Model):
    config_class = SpeedrunConfig

    def __init__(self, config: SpeedrunConfig) -> None:
        super().__init__(config)
        for index, layer in enumerate(self.layers):
            if config.use_value_embeddings and layer.is_attention_layer:
                layer.self_attn = ValueEmbeddingAttention(config, index)
        if config.max_ngram > 1:
            self.ngram_embedding = nn.Embedding(config.ngram_table_size * config.vocab_size, config.hidden_size)
        self.post_init()

    @merge_with_config_defaults
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        if input_ids is None or inputs_embeds is not None:
            raise ValueError("This model has several tables of token embeddings. Pass input_ids, not inputs_embeds.")
        cache = kwargs.pop("past_key_values", cache)  # The argument's former name.
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        embeddings = self.embed_tokens(input_ids)
        if self.config.max_ngram > 1:
            rows = self.ngram_rows(input_ids, attention_mask, position_ids, cache)
            embeddings = embeddings + self.ngram_embedding(rows).sum(2).to(embeddings.device)
        if self.config.use_value_embeddings:
            kwargs["token_ids"] = input_ids
        return super().forward(
            inputs_embeds=embeddings,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            use_cache=use_cache,
            **kwargs,
        )

    def ngram_rows(self, input_ids: Tensor, mask: Any, position_ids: Tensor | None, cache: Cache | None) -> Tensor:
        """[batch, tokens, max_ngram - 1]: the table's row for each n-gram that ends at a token."""
        length, steps = input_ids.size(1), self.config.max_ngram - 1
        ids = input_ids.long() + 1  # 0 stands for padding, or a position before the start of the text.
        if isinstance(mask, Tensor) and mask.ndim == 2:
            ids = ids.where(mask[:, -length:].bool(), 0)
        history = F.pad(ids if cache is None else self.update_cached_ids(ids, cache), (steps, 0))
        hashes = [ids]
        for step in range(1, steps + 1):
            earlier_ids = history[:, -length - step : -step]
            if position_ids is not None:
                earlier_ids = earlier_ids.where(position_ids >= step, 0)
            hashes.append((hashes[-1] * HASH_MULTIPLIER + earlier_ids) % HASH_MODULUS)
        num_rows: int = self.config.ngram_table_size * self.config.vocab_size
        return torch.stack(hashes[1:], dim=2) % num_rows

    def update_cached_ids(self, ids: Tensor, cache: Cache) -> Tensor:
        """Append `ids` to the ids in the cache, and return both.

        The ids are the convolution state of one extra cache layer, so beam search and cropping apply to them too.
        """
        index = self.config.num_hidden_layers
        while len(cache.layers) < index:  # A cache that was built without a config starts with no layers.
            cache.layers.append(cache.layer_class_to_replicate())
        if len(cache.layers) == index:
            cache.layers.append(LinearAttentionLayer())
            if not cache.is_compileable:  # Assisted decoding crops a dynamic cache, and then needs earlier ids again.
                cache.layers[index].activate_past_recording()
        history: Tensor = cache.update_conv_state(ids[:, None], index, conv_kernel_size=self.config.max_ngram)
        return history[:, 0]


class SpeedrunForCausalLM(Lfm3ForCausalLM):
    config_class = SpeedrunConfig

    def __init__(self, config: SpeedrunConfig) -> None:
        super().__init__(config)
        self.model = SpeedrunModel(config)
        self.post_init()

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> Any:
        size = self.config.vocab_size
        if new_num_tokens not in (None, size) or size % (pad_to_multiple_of or 1):
            raise ValueError("The vocabulary cannot be resized, because the value and n-gram tables depend on it.")
        return self.get_input_embeddings()
