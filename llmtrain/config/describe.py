"""Format counts and model shapes for messages."""

from llmtrain.config.model import ModelConfig


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def describe_shape(model: ModelConfig) -> str:
    layers = (
        f"{model.encoder_layers} + {model.layers} layers" if model.encoder_layers else counted(model.layers, "layer")
    )
    heads = counted(model.heads, "head") + (f" ({model.kv_heads} KV)" if model.kv_heads != model.heads else "")
    experts = f"{model.experts.top_k} of {model.experts.count} experts of" if model.experts.count else "feed-forward"
    experts += "" if model.feed_forward == "swiglu" or model.experts.count else f" {model.feed_forward}"
    words = [f"width {model.dim}", layers, heads, f"{experts} {model.ffn_dim}"]
    words += [f"{model.style} style"] if model.style != "llama" else []
    words += [f"mixers {'/'.join(model.layer_types)}"] if model.layer_types else []
    words += [f"model {model.name}"] if model.name else []
    words += [f"window {model.window:,}"] if model.window else []
    words += [f"{model.objective} objective"] if model.objective != "causal" else []
    return ", ".join(words)
