"""The settings of a model whose weights already exist."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmtrain.config.changes import as_json
from llmtrain.config.fields import FIXED, walk
from llmtrain.config.model import ExpertsConfig, ModelConfig, RopeConfig
from llmtrain.config.validate import refuse, to_config
from llmtrain.recipe import derive_shape

# These say how a model is made or trained, and not what it computes.
OF_TRAINING = ("init", "default_vocab_size", "max_context", "noise.fraction", "noise.span")
# With these changed the weights still fit, and training can adapt them.
ADAPTABLE = ("rope.", "window", "full_every")


def inherit(asked: ModelConfig, stored: ModelConfig) -> ModelConfig:
    """A setting left at its default takes the stored model's value. Another is refused if the weights rule it out."""
    settings, problems = {}, []
    for (key, declared, given), (*_, own) in zip(walk(asked), walk(stored), strict=True):
        insisted = key in (asked.not_inherited or ()) and not declared.metadata["derived"]
        settings[key] = own if given == declared.default and not insisted else given
        if settings[key] == own:
            continue
        if key.startswith("rope.") and stored.positions != "rope":
            problems.append(f"model.{key}: the model's positions are {stored.positions}, not RoPE. Leave the key out.")
        elif key in computation(stored) and not key.startswith(ADAPTABLE):
            shown, wanted = as_json(own), as_json(given)
            problems.append(f"model.{key}: the model has {shown}, not {wanted}. Leave out the key, or its preset.")
    refuse(problems)
    return model_config(settings)


def computation(model: ModelConfig) -> dict[str, Any]:
    """The settings that decide a model's outputs, by their dotted keys under `model.`. Idle ones are at rest."""
    rope = model.rope if model.rope.factor > 1 else RopeConfig(model.rope.base)
    experts = replace(model.experts, renormalise=model.experts.renormalised) if model.experts.count else ExpertsConfig()
    declarations = walk(replace(model, rope=rope, experts=experts))
    fixed = {key: value for key, declared, value in declarations if declared.metadata["kind"] is FIXED}
    windows = [model.window_at(layer) for layer in range(model.depth)]
    fixed |= {"window": windows, "full_every": None, "noise.sentinels": model.extra_ids}
    return {key: value for key, value in fixed.items() if key not in OF_TRAINING}


def model_config(settings: Mapping[str, Any]) -> ModelConfig:
    """From values by their dotted keys under `model.`. The others take their defaults."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    return derive_shape(to_config({"model": tree}), 0).model
