"""Convert between llmtrain's model settings and a `config.json`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from llmtrain.config.changes import as_json
from llmtrain.config.fields import walk
from llmtrain.config.model import ModelConfig
from llmtrain.errors import UserError
from llmtrain.hf.families import FAMILIES, LLMTRAIN_FAMILY, TRANSFORMERS_FAMILIES, Family
from llmtrain.model.inherit import computation, model_config
from llmtrain.model.plugins import plugins_of

LLAMA3_ROPE = {
    "factor": "rope.factor",
    "low_freq_factor": "rope.low_freq_factor",
    "high_freq_factor": "rope.high_freq_factor",
    "original_max_position_embeddings": "rope.original_context",
}
FULL, SLIDING = "full_attention", "sliding_attention"
# `transformers` ignores keys that it does not know, and so does llmtrain. But these keys change a model's outputs, so
# they are refused unless they are null or have one of these values.
SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),  # The weights are laid out for another kind of RoPE.
    "attention_chunk_size": (),
    "num_kv_shared_layers": (0,),
    "kv_sharing_modes": (),
    "per_layer_config": ({},),
    "is_encoder_decoder": (False,),
    "pruned_heads": ({},),
    "quantization_config": ({},),
    "compression_config": ({},),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
    "configuration_files": ([],),
}
CUSTOM_CODE = ("AutoConfig", "AutoModel", "AutoModelForCausalLM", "AutoModelForMaskedLM")  # Keys of `auto_map`.
# In llmtrain's own format, any other unknown key is refused, because it may be a setting of a newer version.
METADATA_KEYS = re.compile(r"_.*|.*_version|.*_token_id|(torch_)?dtype")
MAX_SIZE = 1 << 24
MAX_LAYERS = 1 << 12


@dataclass(frozen=True)
class HFConfig:
    """The contents of a `config.json`."""

    family: Family
    model: ModelConfig
    vocab_size: int  # Without the objective's mask or sentinel tokens.
    context: int


def family_of(model: ModelConfig) -> Family:
    """The first `transformers` class whose config.json describes the same computation after a round trip."""

    def fits(family: Family) -> bool:
        try:
            again = read_config(write_config(HFConfig(family, model, 1, 1))).model
        except UserError:
            return False
        return computation(again) == computation(model) and not (family.heads_divide_width and model.dim % model.heads)

    return next(filter(fits, TRANSFORMERS_FAMILIES), LLMTRAIN_FAMILY)


def exports_as(model: ModelConfig) -> str:
    """The `transformers` class of the export, or why there is none."""
    if architecture := family_of(model).architecture:
        return architecture
    if plugins := plugins_of(model):
        why = f"it needs --plugin for {' and '.join(plugins)}"
    elif architecture := family_of(replace(model, qk_norm=False)).architecture:
        why = f"with model.qk_norm=false it would be {architecture}"
    else:
        why = "no class of transformers fits"
    return f"safetensors that only llmtrain loads: {why}"


def write_config(hf_config: HFConfig) -> dict[str, Any]:
    """Use keys that both `transformers` 4 and 5 read."""
    family, model = hf_config.family, hf_config.model
    settings = {key: value for key, _, value in walk(model)} | {"experts.renormalise": model.experts.renormalised}
    config: dict[str, Any] = {"architectures": [family.architecture]} if family.architecture else {}
    config |= {"model_type": family.model_type, **{key: settings[ours] for key, ours in family.keys.items()}}
    config |= {"vocab_size": hf_config.vocab_size + model.extra_ids, "max_position_embeddings": hf_config.context}
    config |= {"rope_theta": model.rope.base, **_write_window(model, family)}
    if model.rope.factor > 1:
        config["rope_scaling"] = {"rope_type": "llama3", **{key: settings[ours] for key, ours in LLAMA3_ROPE.items()}}
        if hf_config.context <= model.rope.original_context:  # `transformers` would warn about this.
            config["max_position_embeddings"] = model.rope.original_context + 1
    if model.objective == "masked":
        config["mask_token_id"] = hf_config.vocab_size
    return config


def read_config(config: Mapping[str, Any]) -> HFConfig:
    """Each key is removed as it is read, so that the remaining keys can be checked."""
    family = next((each for each in FAMILIES if each.model_type == config.get("model_type")), None)
    if family is None:
        known = ", ".join(each.model_type for each in TRANSFORMERS_FAMILIES)
        raise UserError(
            f"model_type={_as_text(config.get('model_type'))} is not supported. The supported types are {known}."
        )
    unread = family.defaults | dict(config)
    del unread["model_type"]
    sizes = [key for key, ours in family.keys.items() if ours in ("dim", "layers", "heads", "ffn_dim")]
    for key in ("vocab_size", "max_position_embeddings", *sizes):
        if type(unread.get(key)) is not int or unread[key] < 1:
            raise UserError(f"{key} in config.json must be a whole number above 0, not {_as_text(unread.get(key))}.")
        limit = MAX_LAYERS if family.keys.get(key) == "layers" else MAX_SIZE
        if key != "max_position_embeddings" and unread[key] > limit:
            raise UserError(f"{key} in config.json is {unread[key]:,}, and llmtrain supports up to {limit:,}.")
    vocab_size, context = unread.pop("vocab_size"), unread.pop("max_position_embeddings")
    settings = _read_keys(unread, family) | family.implied | _read_rope(unread, context)
    model = model_config(settings | _read_window(unread, family, settings["layers"]))

    refused = {
        key: value
        for key, value in unread.items()
        if value is not None and _changes_outputs(key, value, family, model, context)
    }
    if model.experts.count and model.experts.renormalise != model.experts.renormalised:
        refused["num_experts_per_tok"] = model.experts.top_k  # `transformers` would renormalise the only gate to 1.
    if model.objective == "masked" and config.get("mask_token_id") != vocab_size - 1:
        refused["mask_token_id"] = config.get("mask_token_id")
    if refused:
        raise _unsupported(refused)
    return HFConfig(family, model, vocab_size - model.extra_ids, context)


def _changes_outputs(key: str, value: Any, family: Family, model: ModelConfig, context: int) -> bool:
    """Whether a key that maps to no llmtrain setting affects the model's outputs."""
    if family is LLMTRAIN_FAMILY:
        return bool(value) and not METADATA_KEYS.fullmatch(key)
    match key, value:
        case "architectures", list():  # `model_type` selects the class, so only a different head matters.
            head = "ForCausalLM" if model.causal else "ForMaskedLM"
            return any("For" in str(name) and not str(name).endswith(head) for name in value)
        case "auto_map", dict():
            return any(name in value for name in CUSTOM_CODE)
        case "is_causal", _:
            return bool(value != model.causal)
        case "sliding_window", int():  # Even in a class with no sliding window, the KV cache applies it.
            return 0 < value < context
        case "layer_types", list():
            return value != _layer_types(model) and set(map(str, value)) != {FULL}
    supported_values = SUPPORTED_VALUES | family.supported_values
    return key in supported_values and value not in supported_values[key]


def _layer_types(model: ModelConfig) -> list[str]:
    return [SLIDING if model.window_at(layer) else FULL for layer in range(model.layers)]


def _read_keys(unread: dict[str, Any], family: Family) -> dict[str, Any]:
    given = {key: value for key in family.keys if (value := unread.pop(key, None)) is not None}
    settings: dict[str, Any] = {}
    for key, value in given.items():
        if settings.setdefault(family.keys[key], value) != value:
            raise _unsupported({other: given[other] for other in given if family.keys[other] == family.keys[key]})
    return settings


def _read_rope(unread: dict[str, Any], context: int) -> dict[str, Any]:
    """`transformers` 4 has `rope_theta` and `rope_scaling`, and 5 has `rope_parameters`. Conflicts follow 5."""
    spellings = {key: unread.pop(key, None) for key in ("rope_scaling", "rope_parameters")}
    key, given = next(((key, value) for key, value in spellings.items() if value), ("", {}))
    if not isinstance(given, dict):
        raise _unsupported({key: given})
    rope = {"rope_theta": unread.pop("rope_theta", 10_000.0)} | given
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    settings = {"rope.base": rope.pop("rope_theta")}
    if kind == "llama3":
        rope.setdefault("original_max_position_embeddings", context)
        settings |= {ours: rope.pop(theirs, None) for theirs, ours in LLAMA3_ROPE.items()}
    unscaled = kind == "linear" and rope.get("factor") == 1
    if not (kind in ("default", "llama3") or unscaled) or rope.get("partial_rotary_factor") not in (None, 1):
        raise _unsupported({key: given})
    return settings


def _write_window(model: ModelConfig, family: Family) -> dict[str, Any]:
    config: dict[str, Any] = {} if family.window == "none" else {"sliding_window": model.window}
    if "use_sliding_window" in family.defaults:
        config["use_sliding_window"] = model.window is not None
    if "max_window_layers" in family.defaults:  # For readers that do not know `layer_types`.
        config["max_window_layers"] = 0
    if family.window == "by_layer":
        config["layer_types"] = _layer_types(model)
    return config


def _read_window(unread: dict[str, Any], family: Family, layers: int) -> dict[str, Any]:
    if family.window == "none":
        return {}
    window = unread.pop("sliding_window", None)
    if "use_sliding_window" in family.defaults and not unread.pop("use_sliding_window"):
        window = None
    if family.window == "everywhere":
        return {"window": window}
    first, given = unread.pop("max_window_layers", None) or 0, unread.pop("layer_types", None)
    if type(first) is not int:
        raise UserError(f"max_window_layers in config.json must be a whole number, not {_as_text(first)}.")
    if given and (not isinstance(given, list) or len(given) != layers):
        raise UserError(f"layer_types in config.json must have an entry for each of num_hidden_layers={layers}.")
    types = given or [SLIDING if window and layer >= first else FULL for layer in range(layers)]
    if types == [FULL] * layers:
        return {}
    if not window or any(each not in (FULL, SLIDING) for each in types):
        raise _unsupported({"layer_types": given})
    every = types.index(FULL) + 1 if FULL in types else None
    if types == [FULL if every and (layer + 1) % every == 0 else SLIDING for layer in range(layers)]:
        return {"window": window, "full_every": every}
    return {"window": window, "layer_types": ["attention" if each == FULL else "sliding" for each in types]}


def _unsupported(settings: Mapping[str, Any]) -> UserError:
    listed = " with ".join(f"{key}={_as_text(value)}" for key, value in settings.items())
    return UserError(f"llmtrain does not support {listed} in config.json. Ignoring it would change the outputs.")


def _as_text(value: Any) -> str:
    return as_json(value)[:200]
