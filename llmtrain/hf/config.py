"""Convert between llmtrain's model settings and a `config.json`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from llmtrain.config.fields import walk
from llmtrain.config.model import ModelConfig
from llmtrain.errors import UserError
from llmtrain.hf.errors import as_text, unsupported
from llmtrain.hf.families import FAMILIES, LLMTRAIN_FAMILY, SPEEDRUN_FAMILY, TRANSFORMERS_FAMILIES, Family
from llmtrain.hf.layer_types import FULL, layer_types, read_layer_types, write_layer_types
from llmtrain.hf.rope import read_rope, write_rope
from llmtrain.model.inherit import computation, model_config
from llmtrain.model.plugins import plugins_of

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
    """Return the first model family whose config.json can express this model, checked by a write-read round trip."""

    def fits(family: Family) -> bool:
        try:
            round_trip = read_config(write_config(HFConfig(family, model, 1, 1))).model
        except UserError:
            return False
        return computation(round_trip) == computation(model) and not (
            family.heads_divide_width and model.dim % model.heads
        )

    return next(filter(fits, (*TRANSFORMERS_FAMILIES, SPEEDRUN_FAMILY)), LLMTRAIN_FAMILY)


def exports_as(model: ModelConfig) -> str:
    """The `transformers` class of the export, or why there is none."""
    family = family_of(model)
    if family.auto_map:
        return f"{family.architecture}, with its own modelling code: transformers needs trust_remote_code=True"
    return family.architecture or f"safetensors that only llmtrain loads: {_why_no_class(model)}"


def _why_no_class(model: ModelConfig) -> str:
    if plugins := plugins_of(model):
        return f"it needs --plugin for {' and '.join(plugins)}"
    alternatives = {
        f"model.qk_norm={as_text(not model.qk_norm)}": replace(model, qk_norm=not model.qk_norm),
        "model.rope.factor=1": replace(model, rope=replace(model.rope, factor=1.0)),
    }
    for override, alternative in alternatives.items():
        if architecture := family_of(alternative).architecture:
            return f"with {override} it would be {architecture}"
    return "no class of transformers fits"


def write_config(hf_config: HFConfig) -> dict[str, Any]:
    family, model = hf_config.family, hf_config.model
    settings = {key: value for key, _, value in walk(model)} | {"experts.renormalise": model.experts.renormalised}
    config: dict[str, Any] = {"architectures": [family.architecture]} if family.architecture else {}
    config |= {"auto_map": family.auto_map} if family.auto_map else {}
    config |= {"model_type": family.model_type, **{key: settings[setting] for key, setting in family.keys.items()}}
    config |= {key: values[0] for key, values in family.supported_values.items() if key in family.defaults}
    config |= {"vocab_size": hf_config.vocab_size + model.extra_ids, "max_position_embeddings": hf_config.context}
    config |= write_rope(model.rope, family) | write_layer_types(model, family)
    if model.rope.factor > 1 and hf_config.context <= model.rope.original_context:  # `transformers` would warn.
        config["max_position_embeddings"] = model.rope.original_context + 1
    if model.objective == "masked":
        config["mask_token_id"] = hf_config.vocab_size
    return config


def read_config(config: Mapping[str, Any]) -> HFConfig:
    """Parse a config.json. Keys are removed as they are read, and any left over that affects the outputs is refused."""
    family = next((each for each in FAMILIES if each.model_type == config.get("model_type")), None)
    if family is None:
        known = ", ".join(each.model_type for each in TRANSFORMERS_FAMILIES)
        raise UserError(
            f"model_type={as_text(config.get('model_type'))} is not supported. The supported types are {known}."
        )
    unread = family.defaults | dict(config)
    del unread["model_type"]
    sizes = [key for key, setting in family.keys.items() if setting in ("dim", "layers", "heads", "ffn_dim")]
    for key in ("vocab_size", "max_position_embeddings", *sizes):
        if type(unread.get(key)) is not int or unread[key] < 1:
            raise UserError(f"{key} in config.json must be a whole number above 0, not {as_text(unread.get(key))}.")
        limit = MAX_LAYERS if family.keys.get(key) == "layers" else MAX_SIZE
        if key != "max_position_embeddings" and unread[key] > limit:
            raise UserError(f"{key} in config.json is {unread[key]:,}, and llmtrain supports up to {limit:,}.")
    vocab_size, context = unread.pop("vocab_size"), unread.pop("max_position_embeddings")
    settings = _read_keys(unread, family) | family.implied
    settings |= read_layer_types(unread, family, settings["layers"])
    model = model_config(settings | read_rope(unread, family, context, settings.get("layer_types")))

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
        raise unsupported(refused)
    return HFConfig(family, model, vocab_size - model.extra_ids, context)


def _changes_outputs(key: str, value: Any, family: Family, model: ModelConfig, context: int) -> bool:
    """Whether a key that maps to no llmtrain setting affects the model's outputs."""
    if family is LLMTRAIN_FAMILY:
        return bool(value) and not METADATA_KEYS.fullmatch(key)
    match key, value:
        case "architectures", list():  # `model_type` selects the class, so only a different head matters.
            head = "ForCausalLM" if model.causal else "ForMaskedLM"
            return any("For" in str(name) and not str(name).endswith(head) for name in value)
        case "auto_map", dict():  # A class in another Hub repository is written as REPOSITORY--MODULE.CLASS.
            classes = {name: str(value[name]).rpartition("--")[2] for name in CUSTOM_CODE if name in value}
            return not classes.items() <= family.auto_map.items()
        case "is_causal", _:
            return bool(value != model.causal)
        case "sliding_window", int():  # Even in a class with no sliding window, the KV cache applies it.
            return 0 < value < context
        case "layer_types", list():
            return value != layer_types(model) and set(map(str, value)) != {FULL}
    supported_values = SUPPORTED_VALUES | family.supported_values
    return key in supported_values and value not in supported_values[key]


def _read_keys(unread: dict[str, Any], family: Family) -> dict[str, Any]:
    values = {key: value for key in family.keys if (value := unread.pop(key, None)) is not None}
    settings: dict[str, Any] = {}
    for key, value in values.items():
        if settings.setdefault(family.keys[key], value) != value:
            raise unsupported({other: values[other] for other in values if family.keys[other] == family.keys[key]})
    return settings
