"""The supported `transformers` classes, and their names for our settings and tensors. Used by import and export."""

from dataclasses import dataclass, field
from typing import Any, Literal

from llmtrain.config.fields import OPERATIONAL, walk
from llmtrain.config.model import ModelConfig

# From a key in config.json to a setting under `model.`. Keys that map to the same setting must have the same value.
KEYS = {
    "hidden_size": "dim",
    "num_hidden_layers": "layers",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_dim",
    "intermediate_size": "ffn_dim",
    "rms_norm_eps": "norm_eps",
    "tie_word_embeddings": "tie_embeddings",
    "attention_dropout": "attention_dropout",
}
EXPERT_KEYS = KEYS | {"num_local_experts": "experts.count", "num_experts_per_tok": "experts.top_k"}
# Regex substitutions, applied in order, from the name of an unfused llmtrain tensor to its name in `transformers`.
NAMES = {
    r"^embedding$": "model.embed_tokens.weight",
    r"^head$": "lm_head.weight",
    r"^norm\.": "model.norm.",
    r"^blocks\.": "model.layers.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.feed_forward_norm\.": ".post_attention_layernorm.",
    r"\.attention\.": ".self_attn.",
    r"\.feed_forward\.": ".mlp.",
    r"\.out\.": ".o.",
    r"\.(q|k|v|o|gate|up|down)\.": r".\1_proj.",
    r"\.router$": ".gate.weight",
}
MIXTRAL_NAMES = NAMES | {r"\.mlp\.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}

MISTRAL = {"rms_norm_eps": 1e-6, "max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
QWEN = {"rms_norm_eps": 1e-6, "max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str | None
    implied: dict[str, Any]  # The llmtrain settings that the class fixes. The other unmapped ones keep their defaults.
    defaults: dict[str, Any]  # The class's defaults for keys that are missing from config.json.
    keys: dict[str, str] = field(default_factory=lambda: KEYS)
    names: dict[str, str] = field(default_factory=lambda: NAMES)
    # Keys that only this class reads, with the values that llmtrain supports.
    supported_values: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    window: Literal["none", "everywhere", "by_layer"] = "none"
    heads_divide_width: bool = False  # The class requires this, even if `head_dim` is set.


TRANSFORMERS_FAMILIES = (
    Family(
        "llama",
        "LlamaForCausalLM",
        implied={"qk_norm": False},
        defaults={"rms_norm_eps": 1e-6, "max_position_embeddings": 2048, "attention_bias": False, "mlp_bias": False},
        keys=KEYS | {"attention_bias": "bias", "mlp_bias": "bias"},
        heads_divide_width=True,
    ),
    Family("mistral", "MistralForCausalLM", implied={"qk_norm": False}, defaults=MISTRAL, window="everywhere"),
    Family("ministral", "MinistralForCausalLM", implied={"qk_norm": False}, defaults=MISTRAL, window="by_layer"),
    Family(
        "qwen3",
        "Qwen3ForCausalLM",
        implied={"qk_norm": True},
        defaults=QWEN | {"num_key_value_heads": 32, "head_dim": 128, "max_window_layers": 28},
        supported_values={"attention_bias": (False,)},
        window="by_layer",
    ),
    Family(
        "mixtral",
        "MixtralForCausalLM",
        implied={"qk_norm": False, "experts.renormalise": True},
        defaults=MISTRAL | {"rms_norm_eps": 1e-5, "sliding_window": None, "rope_theta": 1e6, "num_local_experts": 8},
        keys=EXPERT_KEYS,
        names=MIXTRAL_NAMES,
        window="everywhere",
    ),
    Family(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        implied={"qk_norm": True},
        defaults=QWEN | {"num_key_value_heads": 4, "num_experts_per_tok": 8, "norm_topk_prob": False},
        keys={key: ours for key, ours in EXPERT_KEYS.items() if key != "intermediate_size"}
        | {"moe_intermediate_size": "ffn_dim", "num_experts": "experts.count", "norm_topk_prob": "experts.renormalise"},
        supported_values={"attention_bias": (False,), "decoder_sparse_step": (1,), "mlp_only_layers": ([],)},
        window="everywhere",
    ),
    Family(
        "eurobert",
        "EuroBertForMaskedLM",
        implied={"qk_norm": False, "objective": "masked"},
        defaults={"max_position_embeddings": 8192},
        supported_values={"attention_bias": (False,), "mlp_bias": (False,)},
        heads_divide_width=True,
    ),
)
# Any other model is stored under llmtrain's names, which `transformers` cannot load.
LLMTRAIN_FAMILY = Family(
    "llmtrain",
    architecture=None,
    implied={},
    defaults={},
    keys={
        key: key
        for key, declared, _ in walk(ModelConfig())
        if declared.metadata["kind"] is not OPERATIONAL and not key.startswith("rope.")
    },
    names={},
)
FAMILIES = (*TRANSFORMERS_FAMILIES, LLMTRAIN_FAMILY)
