"""Merge the user's model settings with those of a pretrained model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmtrain.config.changes import as_json
from llmtrain.config.fields import FIXED, walk
from llmtrain.config.model import ExpertsConfig, ModelConfig, RopeConfig
from llmtrain.config.validate import raise_problems, to_config
from llmtrain.recipe import derive_shape

# These affect a model's defaults, initialisation or training, but not what it computes.
TRAINING_ONLY = ("style", "init", "default_vocab_size", "max_context", "noise.fraction", "noise.span")
# These may differ from the pretrained model's: the weights keep their shapes, and training can adapt them.
ADAPTABLE = ("rope.", "window", "full_every")


def inherit(requested: ModelConfig, stored: ModelConfig) -> ModelConfig:
    """Fill the settings left at their defaults from the stored model. Refuse any that conflict with its weights."""
    settings, problems = {}, []
    for (key, declared, requested_value), (*_, stored_value) in zip(walk(requested), walk(stored), strict=True):
        is_explicit = key in (requested.not_inherited or ()) and not declared.metadata["derived"]
        settings[key] = stored_value if requested_value == declared.default and not is_explicit else requested_value
        if settings[key] == stored_value:
            continue
        if key.startswith("rope.") and stored.positions != "rope":
            problems.append(f"model.{key}: the model's positions are {stored.positions}, not RoPE. Leave the key out.")
        elif key == "layer_types" and _mixers(replace(stored, layer_types=requested_value)) == _mixers(stored):
            continue  # Only the windows differ.
        elif key == "style" or (key in computation(stored) and not key.startswith(ADAPTABLE)):
            stored_text, requested_text = as_json(stored_value), as_json(requested_value)
            problems.append(
                f"model.{key}: the model has {stored_text}, not {requested_text}. Leave out the key, or its preset."
            )
    raise_problems(problems)
    return model_config(settings)


def computation(model: ModelConfig) -> dict[str, Any]:
    """Return the settings that determine a model's outputs, normalised so that equivalent models compare equal."""
    rope = model.rope if model.rope.factor > 1 else RopeConfig(base=model.rope.base, fraction=model.rope.fraction)
    experts = replace(model.experts, renormalise=model.experts.renormalised) if model.experts.count else ExpertsConfig()
    declarations = walk(replace(model, rope=rope, experts=experts))
    fixed = {key: value for key, declared, value in declarations if declared.metadata["kind"] is FIXED}
    windows = [model.window_at(layer) if model.mixer_at(layer) != "conv" else None for layer in range(model.depth)]
    fixed |= {"window": windows, "full_every": None, "layer_types": _mixers(model), "noise.sentinels": model.extra_ids}
    if "conv" not in _mixers(model):
        fixed["conv_kernel"] = None
    if model.max_ngram == 1:
        fixed["ngram_table_size"] = None
    fixed["name"] = model.name or model.default_name
    return {key: value for key, value in fixed.items() if key not in TRAINING_ONLY}


def _mixers(model: ModelConfig) -> list[str]:
    """Each layer's mixer name, with sliding-window attention counted as `attention`."""
    return ["attention" if name == "sliding" else name for name in map(model.mixer_at, range(model.depth))]


def model_config(settings: Mapping[str, Any]) -> ModelConfig:
    """Build a config from dotted keys under `model.`. Missing keys take their defaults."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    return derive_shape(to_config({"model": tree}), 0).model
