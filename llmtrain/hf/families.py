"""The supported `transformers` classes, and their names for our settings and tensors. Used by import and export."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from llmtrain.config.fields import OPERATIONAL, walk
from llmtrain.config.model import ModelConfig

# Maps a key in config.json to a setting under `model.`. Keys that map to the same setting must be equal.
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
LFM3_NAMES = NAMES | {
    r"^norm\.": "model.embedding_norm.",
    r"\.attention_norm\.": ".operator_norm.",
    r"\.feed_forward_norm\.": ".ffn_norm.",
    r"\.mlp\.": ".feed_forward.",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    r"\.g\.": ".gate_proj.",  # The name in published models. `transformers` renames it to `g_proj` as it loads them.
}
# Applied first, to a convolution layer's tensors. Matrices that get the same name are concatenated.
LFM3_CONV_NAMES = {
    r"\.attention\.[bcv]\.": ".conv.in_proj.",
    r"\.attention\.out\.": ".conv.out_proj.",
    r"\.attention\.": ".conv.",
}

# The `transformers` defaults for keys that are missing from config.json.
MISTRAL = {"rms_norm_eps": 1e-6, "max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
QWEN = {"rms_norm_eps": 1e-6, "max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}
LFM3 = {
    "vocab_size": 128_000,
    "max_position_embeddings": 128_000,
    "hidden_size": 2048,
    "intermediate_size": 7680,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "sliding_window": 256,
    "conv_L_cache": 7,
    "use_attention_gate": True,
    "use_sandwich_norm": True,
}


@dataclass(frozen=True)
class Family:
    """A model class, with the mapping between its config keys and tensor names and llmtrain's."""

    model_type: str
    architecture: str | None
    # llmtrain settings that the class hard-codes. Other settings with no config key keep their defaults.
    implied: dict[str, Any]
    defaults: dict[str, Any]  # The class's defaults for keys that are missing from config.json.
    keys: dict[str, str] = field(default_factory=lambda: KEYS)
    names: dict[str, str] = field(default_factory=lambda: NAMES)
    conv_names: dict[str, str] = field(default_factory=dict)
    # Keys that only this class reads, with the values that llmtrain supports. Those in `defaults` are also exported.
    supported_values: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    window: Literal["none", "everywhere", "by_layer"] = "none"
    heads_divide_width: bool = False  # Whether the class needs `dim % heads == 0`, even if `head_dim` is set.
    is_lfm3: bool = False  # `layer_types` may have convolutions, and each type of attention has its own RoPE.
    auto_map: dict[str, str] = field(default_factory=dict)  # The classes in the export's own modelling code, if any.


LFM3_FAMILY = Family(
    "lfm3",
    "Lfm3ForCausalLM",
    implied={"qk_norm": True},
    defaults=LFM3,
    keys=KEYS | {"norm_eps": "norm_eps", "conv_L_cache": "conv_kernel", "use_attention_gate": "attention_gate"},
    names=LFM3_NAMES,
    conv_names=LFM3_CONV_NAMES,
    supported_values={"use_sandwich_norm": (False,), "attention_bias": (False,), "conv_bias": (False,)},
    window="by_layer",
    is_lfm3=True,
)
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
        keys={key: setting for key, setting in EXPERT_KEYS.items() if key != "intermediate_size"}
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
    LFM3_FAMILY,
)
# LFM3 with value embeddings or n-gram embeddings. Its export includes modeling_speedrun.py.
SPEEDRUN_FAMILY = replace(
    LFM3_FAMILY,
    model_type="llmtrain_speedrun",
    architecture="SpeedrunForCausalLM",
    implied=LFM3_FAMILY.implied | {"style": "speedrun"},
    defaults=LFM3 | {"use_value_embeddings": False, "max_ngram": 1, "ngram_table_size": 8},
    keys=LFM3_FAMILY.keys
    | {"use_value_embeddings": "value_embeddings", "max_ngram": "max_ngram", "ngram_table_size": "ngram_table_size"},
    names=LFM3_NAMES | {r"\.g\.": ".g_proj.", r"^ngrams\.table\.": "model.ngram_embedding."},
    auto_map={
        "AutoConfig": "modeling_speedrun.SpeedrunConfig",
        "AutoModel": "modeling_speedrun.SpeedrunModel",
        "AutoModelForCausalLM": "modeling_speedrun.SpeedrunForCausalLM",
    },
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
    }
    | {"rope.fraction": "rope.fraction"},  # The other RoPE settings are stored as in a Llama's config.json.
    names={},
)
FAMILIES = (*TRANSFORMERS_FAMILIES, SPEEDRUN_FAMILY, LLMTRAIN_FAMILY)
