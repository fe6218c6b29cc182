"""The keys of a `config.json` that say which layers use full attention, a sliding window or a convolution."""

from typing import Any

from llmtrain.config.model import ModelConfig
from llmtrain.errors import UserError
from llmtrain.hf.errors import as_text, unsupported
from llmtrain.hf.families import Family

FULL, SLIDING, CONV = "full_attention", "sliding_attention", "conv"
MIXERS = {FULL: "attention", SLIDING: "sliding", CONV: "conv"}  # llmtrain's name for each layer type.


def layer_types(model: ModelConfig) -> list[str]:
    return [
        CONV if model.mixer_at(layer) == "conv" else SLIDING if model.window_at(layer) else FULL
        for layer in range(model.layers)
    ]


def write_layer_types(model: ModelConfig, family: Family) -> dict[str, Any]:
    config: dict[str, Any] = {} if family.window == "none" else {"sliding_window": model.window}
    if "use_sliding_window" in family.defaults:
        config["use_sliding_window"] = model.window is not None
    if "max_window_layers" in family.defaults:  # For readers that do not know `layer_types`.
        config["max_window_layers"] = 0
    if family.window == "by_layer":
        config["layer_types"] = layer_types(model)
    return config


def read_layer_types(unread: dict[str, Any], family: Family, layers: int) -> dict[str, Any]:
    """Return llmtrain's settings, and remove the keys that were read from `unread`."""
    if family.window == "none":
        return {}
    window = unread.pop("sliding_window", None)
    if "use_sliding_window" in family.defaults and not unread.pop("use_sliding_window"):
        window = None
    if family.window == "everywhere":
        return {"window": window}

    types = unread.pop("layer_types", None)
    if types and (not isinstance(types, list) or len(types) != layers):
        raise UserError(f"layer_types in config.json must have an entry for each of num_hidden_layers={layers}.")
    types = types or (_lfm3_default_types(layers) if family.is_lfm3 else _default_types(unread, window, layers))
    supported = [FULL, *([SLIDING] if window else []), *([CONV] if family.is_lfm3 else [])]
    if any(each not in supported for each in types):
        raise unsupported({"layer_types": types, "sliding_window": window})

    settings = {"window": window} if SLIDING in types else {}
    if not family.is_lfm3:  # Express a regular pattern as `full_every`, so that `model.window` can still change it.
        every = types.index(FULL) + 1 if FULL in types else None
        if types == [FULL if every and (layer + 1) % every == 0 else SLIDING for layer in range(layers)]:
            return settings | {"full_every": every} if settings else {}
    return settings | {"layer_types": [MIXERS[each] for each in types]}


def _default_types(unread: dict[str, Any], window: Any, layers: int) -> list[str]:
    full_layers = unread.pop("max_window_layers", None) or 0
    if type(full_layers) is not int:
        raise UserError(f"max_window_layers in config.json must be a whole number, not {as_text(full_layers)}.")
    return [SLIDING if window and layer >= full_layers else FULL for layer in range(layers)]


def _lfm3_default_types(layers: int) -> list[str]:
    return [CONV, *((SLIDING, CONV, FULL, CONV)[layer % 4] for layer in range(1, layers))]
