"""The RoPE keys of a `config.json`."""

from typing import Any

from llmtrain.config.model import RopeConfig
from llmtrain.errors import UserError
from llmtrain.hf.errors import as_text, unsupported
from llmtrain.hf.families import Family
from llmtrain.hf.layer_types import FULL, MIXERS, SLIDING

LLAMA3_KEYS = {  # Maps a key of the RoPE parameters to a setting under `model.rope`.
    "factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_max_position_embeddings": "original_context",
}
LFM3_DEFAULT = {
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
    SLIDING: {"rope_theta": 1e4},
}


def write_rope(rope: RopeConfig, family: Family) -> dict[str, Any]:
    """Return the RoPE keys for a `config.json`.

    No RoPE type in `transformers` has both Llama 3's scaling and a `fraction`, so a model with both fits no class.
    """
    parameters: dict[str, Any] = {"rope_type": "default"}
    if rope.factor > 1:
        parameters = {"rope_type": "llama3", **{key: getattr(rope, setting) for key, setting in LLAMA3_KEYS.items()}}
    elif rope.fraction < 1:
        parameters = {"rope_type": "proportional", "partial_rotary_factor": rope.fraction}
    if family.is_lfm3:
        return {"rope_parameters": {each: parameters | {"rope_theta": rope.base} for each in (FULL, SLIDING)}}
    # Both `transformers` 4 and 5 read these keys.
    return {"rope_theta": rope.base} | ({"rope_scaling": parameters} if rope.factor > 1 else {})


def read_rope(unread: dict[str, Any], family: Family, context: int, mixers: list[str] | None) -> dict[str, Any]:
    """Return llmtrain's settings, and remove the keys that were read from `unread`.

    `transformers` 4 has `rope_theta` and `rope_scaling`, and version 5 has `rope_parameters`. Conflicts are resolved
    as in version 5.
    """
    candidates = {key: unread.pop(key, None) for key in ("rope_scaling", "rope_parameters")}
    default = ("rope_parameters", LFM3_DEFAULT if family.is_lfm3 else {})
    key, parameters = next(((key, value) for key, value in candidates.items() if value), default)
    base = unread.pop("rope_theta", 10_000.0)
    if not isinstance(parameters, dict):
        raise unsupported({key: parameters})
    if not family.is_lfm3:
        return _read_parameters(key, parameters, base, context, ("default", "llama3"))

    used_types = [each for each in (FULL, SLIDING) if MIXERS[each] in (mixers or ())] or [FULL]
    settings, *others = (
        _read_parameters(f"{key}.{each}", parameters.get(each), base, context, ("default", "llama3", "proportional"))
        for each in used_types
    )
    if any(other != settings for other in others):
        raise UserError(
            f"{key} in config.json gives {FULL} and {SLIDING} different RoPE settings: {as_text(parameters)}. "
            "llmtrain supports only one RoPE for all layers."
        )
    return settings


def _read_parameters(key: str, parameters: Any, base: Any, context: int, rope_types: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(parameters, dict):
        raise unsupported({key: parameters})
    rope_type = parameters.get("rope_type", parameters.get("type", "default"))
    factor, fraction = parameters.get("factor", 1), parameters.get("partial_rotary_factor")
    if rope_type == "linear" and factor == 1:
        rope_type = "default"
    # With the other types, `partial_rotary_factor` pairs the features differently, or is ignored.
    is_supported = factor == 1 if rope_type == "proportional" else fraction in (None, 1)
    if rope_type not in rope_types or not is_supported:
        raise unsupported({key: parameters})

    settings = {"rope.base": parameters.get("rope_theta", base)}
    if "proportional" in rope_types:
        settings["rope.fraction"] = 1.0 if fraction is None else fraction
    if rope_type == "llama3":
        scaling = {"original_max_position_embeddings": context} | parameters
        settings |= {f"rope.{setting}": scaling.get(hf_key) for hf_key, setting in LLAMA3_KEYS.items()}
    return settings
