"""The same model in `transformers`."""

from transformers import LlamaConfig, Qwen3Config


def stock_config(model, vocab_size):
    rope = {"rope_type": "default", "rope_theta": model.rope.base}
    if model.rope.factor > 1:
        rope |= {
            "rope_type": "llama3",
            "factor": model.rope.factor,
            "low_freq_factor": model.rope.low_freq_factor,
            "high_freq_factor": model.rope.high_freq_factor,
            "original_max_position_embeddings": model.rope.original_context,
        }
    window = {"use_sliding_window": True, "sliding_window": model.window, "max_window_layers": 0}
    return (Qwen3Config if model.qk_norm else LlamaConfig)(
        vocab_size=vocab_size,
        hidden_size=model.dim,
        num_hidden_layers=model.layers,
        num_attention_heads=model.heads,
        num_key_value_heads=model.kv_heads,
        head_dim=model.head_dim,
        intermediate_size=model.ffn_dim,
        rms_norm_eps=model.norm_eps,
        tie_word_embeddings=model.tie_embeddings,
        rope_parameters=rope,
        **(window if model.window else {}),
    )


def stock_tensors(model, value):
    """`value(parameter)` for each of our parameters, under the names and in the layout of `transformers`."""
    found = {"model.embed_tokens": value(model.embedding)[: model.vocab_size], "model.norm": value(model.norm.weight)}
    if model.head is not None:
        found["lm_head"] = value(model.head)[: model.vocab_size]
    for index, block in enumerate(model.blocks):
        attention, feed_forward, layer = block.attention, block.feed_forward, f"model.layers.{index}"
        found[f"{layer}.input_layernorm"] = value(block.attention_norm.weight)
        found[f"{layer}.post_attention_layernorm"] = value(block.feed_forward_norm.weight)
        for name, parameter in attention.named_parameters():
            if name.endswith("_norm.weight"):
                found[f"{layer}.self_attn.{name.removesuffix('.weight')}"] = value(parameter)
        for owner, linears in {"self_attn": (attention.qkv, attention.out), "mlp": feed_forward.children()}.items():
            for linear in linears:
                for name, matrix in zip(linear.parts.names, linear.parts.split(value(linear.weight)), strict=True):
                    found[f"{layer}.{owner}.{name.removesuffix('ut')}_proj"] = matrix
    return {f"{name}.weight": tensor for name, tensor in found.items()}
