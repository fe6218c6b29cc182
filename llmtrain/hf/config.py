"""Between our settings and a `config.json`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from llmtrain.config.changes import as_json
from llmtrain.config.fields import walk
from llmtrain.config.model import ModelConfig
from llmtrain.errors import UserError
from llmtrain.hf.families import FAMILIES, OWN, STOCK, Family
from llmtrain.model.inherit import computation, model_config

LLAMA3_ROPE = {
    "factor": "rope.factor",
    "low_freq_factor": "rope.low_freq_factor",
    "high_freq_factor": "rope.high_freq_factor",
    "original_max_position_embeddings": "rope.original_context",
}
FULL, SLIDING = "full_attention", "sliding_attention"
# A stock class ignores any key that it does not know. These change what some class computes, unless they are null or
# have one of these values.
NEUTRAL: dict[str, tuple[Any, ...]] = {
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
CUSTOM_CODE = ("AutoConfig", "AutoModel", "AutoModelForCausalLM", "AutoModelForMaskedLM")  # Of the keys of `auto_map`.
# In a config of our own kind, any other unknown key may be a setting of a newer llmtrain.
BOOKKEEPING = re.compile(r"_.*|.*_version|.*_token_id|(torch_)?dtype")
MAX_SIZE = 1 << 24
MAX_LAYERS = 1 << 12


@dataclass(frozen=True)
class Described:
    """What a `config.json` says."""

    family: Family
    model: ModelConfig
    vocab_size: int  # Without the objective's own ids.
    context: int


def family_of(model: ModelConfig) -> Family:
    """The first stock class whose config, written and read again, describes the same computation."""

    def fits(family: Family) -> bool:
        try:
            again = read_config(write_config(Described(family, model, 1, 1))).model
        except UserError:
            return False
        return computation(again) == computation(model) and not (family.heads_divide_width and model.dim % model.heads)

    return next(filter(fits, STOCK), OWN)


def exports_as(model: ModelConfig) -> str:
    if stock := family_of(model).architecture:
        return stock
    near = family_of(replace(model, qk_norm=False)).architecture
    why = f"with model.qk_norm=false it would be {near}" if near else "no class of transformers fits"
    return f"safetensors that only llmtrain loads: {why}"


def write_config(described: Described) -> dict[str, Any]:
    """In the spellings that `transformers` 4 and 5 both read."""
    family, model = described.family, described.model
    settings = {key: value for key, _, value in walk(model)} | {"experts.renormalise": model.experts.renormalised}
    stock: dict[str, Any] = {"architectures": [family.architecture]} if family.architecture else {}
    stock |= {"model_type": family.model_type, **{key: settings[ours] for key, ours in family.keys.items()}}
    stock |= {"vocab_size": described.vocab_size + model.extra_ids, "max_position_embeddings": described.context}
    stock |= {"rope_theta": model.rope.base, **_write_window(model, family)}
    if model.rope.factor > 1:
        stock["rope_scaling"] = {"rope_type": "llama3", **{key: settings[ours] for key, ours in LLAMA3_ROPE.items()}}
        if described.context <= model.rope.original_context:  # `transformers` warns of that.
            stock["max_position_embeddings"] = model.rope.original_context + 1
    if model.objective == "masked":
        stock["mask_token_id"] = described.vocab_size
    return stock


def read_config(stock: Mapping[str, Any]) -> Described:
    """Each key is taken out as it is read, so that what remains can be refused."""
    family = next((each for each in FAMILIES if each.model_type == stock.get("model_type")), None)
    if family is None:
        known = ", ".join(each.model_type for each in STOCK)
        raise UserError(f"model_type={_shown(stock.get('model_type'))} is not supported. These are: {known}.")
    unread = family.defaults | dict(stock)
    del unread["model_type"]
    sizes = [key for key, ours in family.keys.items() if ours in ("dim", "layers", "heads", "ffn_dim")]
    for key in ("vocab_size", "max_position_embeddings", *sizes):
        if type(unread.get(key)) is not int or unread[key] < 1:
            raise UserError(f"{key} in config.json must be a whole number above 0, not {_shown(unread.get(key))}.")
        if key != "max_position_embeddings" and unread[key] > (most := _largest(family.keys.get(key))):
            raise UserError(f"{key} in config.json is {unread[key]:,}, and llmtrain supports up to {most:,}.")
    vocab_size, context = unread.pop("vocab_size"), unread.pop("max_position_embeddings")
    settings = _read_keys(unread, family) | family.implied | _read_rope(unread, context)
    model = model_config(settings | _read_window(unread, family, settings["layers"]))

    refused = {
        key: value
        for key, value in unread.items()
        if value is not None and _changes_outputs(key, value, family, model, context)
    }
    if model.experts.count and model.experts.renormalise != model.experts.renormalised:
        refused["num_experts_per_tok"] = model.experts.top_k  # With its lone gate scaled to 1.
    if model.objective == "masked" and stock.get("mask_token_id") != vocab_size - 1:
        refused["mask_token_id"] = stock.get("mask_token_id")
    if refused:
        raise _unsupported(refused)
    return Described(family, model, vocab_size - model.extra_ids, context)


def _largest(setting: str | None) -> int:
    return MAX_LAYERS if setting == "layers" else MAX_SIZE


def _changes_outputs(key: str, value: Any, family: Family, model: ModelConfig, context: int) -> bool:
    """For a key that none of our settings took."""
    if family is OWN:
        return bool(value) and not BOOKKEEPING.fullmatch(key)
    match key, value:
        case "architectures", list():  # The class goes by `model_type`, so only another kind of head matters.
            head = "ForCausalLM" if model.causal else "ForMaskedLM"
            return any("For" in str(name) and not str(name).endswith(head) for name in value)
        case "auto_map", dict():
            return any(name in value for name in CUSTOM_CODE)
        case "is_causal", _:
            return bool(value != model.causal)
        case "sliding_window", int():  # In a class with no window, the cache of `generate` still obeys it.
            return 0 < value < context
        case "layer_types", list():
            return value != _layer_types(model) and set(map(str, value)) != {FULL}
    neutral = NEUTRAL | family.neutral
    return key in neutral and value not in neutral[key]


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
    """`transformers` 4 has `rope_theta` and `rope_scaling`, and 5 has `rope_parameters`. Where they differ, as in 5."""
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
    stock: dict[str, Any] = {} if family.window == "none" else {"sliding_window": model.window}
    if "use_sliding_window" in family.defaults:
        stock["use_sliding_window"] = model.window is not None
    if "max_window_layers" in family.defaults:  # For readers that do not know `layer_types`.
        stock["max_window_layers"] = 0
    if family.window == "by_layer":
        stock["layer_types"] = _layer_types(model)
    return stock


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
        raise UserError(f"max_window_layers in config.json must be a whole number, not {_shown(first)}.")
    if given and (not isinstance(given, list) or len(given) != layers):
        raise UserError(f"layer_types in config.json must have an entry for each of num_hidden_layers={layers}.")
    types = given or [SLIDING if window and layer >= first else FULL for layer in range(layers)]
    if types == [FULL] * layers:
        return {}
    every = types.index(FULL) + 1 if FULL in types else None
    if not window or types != [FULL if every and (layer + 1) % every == 0 else SLIDING for layer in range(layers)]:
        if not window or any(each not in (FULL, SLIDING) for each in types):
            raise _unsupported({"layer_types": given})
        return {"window": window, "layer_types": ["attention" if each == FULL else "sliding" for each in types]}
    return {"window": window, "full_every": every}


def _unsupported(settings: Mapping[str, Any]) -> UserError:
    listed = " with ".join(f"{key}={_shown(value)}" for key, value in settings.items())
    return UserError(f"llmtrain does not support {listed} in config.json, and would compute another model.")


def _shown(value: Any) -> str:
    return as_json(value)[:200]
