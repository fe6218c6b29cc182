"""Refuse, by name, a plug-in that would train wrongly under these settings."""

import logging
from collections.abc import Collection
from typing import Any

import torch

from llmtrain.config.parallel import ParallelConfig
from llmtrain.errors import UserError, suggest
from llmtrain.model import Model
from llmtrain.model.losses import Z_LOSS
from llmtrain.model.plugin_checks import HOW_TO_SKIP, Trial, trial
from llmtrain.model.wrappers import plugin_modules
from llmtrain.parallel.tensor import plan_of
from llmtrain.registry import registered

log = logging.getLogger(__name__)


def check_plugins(model: Model, parallel: ParallelConfig, device: torch.device) -> None:
    plugins = {str(module.llmtrain_plugin): module for module in plugin_modules(model).values()}
    layers = " or ".join(name for name, module in plugins.items() if module.llmtrain_plugin.kind != "loss")
    with trial(model, device) as found:
        terms = found.loss_terms() if found else {}
        if found:
            _check_layers(model, layers, found)
    if model.config.check_plugins:
        _check_loss_names(model, terms)
    for name in (name for name, is_a_sum in terms.items() if not is_a_sum):
        raise UserError(
            f"The loss {name!r} would change with the micro-batch size and the number of ranks. Return one value per "
            "token, or their sum over the tokens in batch.mask. llmtrain takes the mean."
        )
    # If the built-in caches are enough to generate, then only the built-in modules look at other tokens.
    only_attention_mixes = not layers or bool(found and model.can_use_cache and not found.classes_with_own_cache)
    for axis in ("tensor", "context"):
        if getattr(parallel, axis) > 1:
            _check_axis(axis, plugins, only_attention_mixes)


def _check_layers(model: Model, layers: str, found: Trial) -> None:
    if found.sees_later_tokens():
        raise UserError(
            f"With {layers}, a token's output depends on later tokens, so the model could read its targets. "
            f"A convolution, for example, must be padded on the left only. {HOW_TO_SKIP}"
        )
    if found.sees_other_documents():
        raise UserError(
            f"With {layers}, a document's output depends on the other documents in its micro-batch. Reset any state "
            f"where batch.positions is 0, or define forward(self, x) to get one document at a time. {HOW_TO_SKIP}"
        )
    for name in found.unsaved_random_tensors():
        raise UserError(
            f"{name} is random, but would not be saved. Make it a persistent buffer, with `register_buffer`."
        )
    for name, weight in found.model.named_parameters():
        if weight._backward_hooks:
            raise UserError(f"{name} has a gradient hook, which sharding would drop. Change its gradient in `forward`.")
    if found.changed_buffers and not any(hasattr(each, "after_step") for each in plugin_modules(model).values()):
        log.warning(
            "A forward pass updates %s. So the results may depend on the micro-batch size, on activation checkpointing "
            "and on the number of ranks. To avoid that, update it in `after_step`.",
            min(found.changed_buffers),
        )
    if found.classes_with_own_cache and model.config.causal and not model.can_use_cache:
        classes = " and ".join(found.classes_with_own_cache)
        log.warning("The model's output changes with the cache of %s, so generation will use no cache.", classes)


def _check_loss_names(model: Model, terms: Collection[str]) -> None:
    known = {Z_LOSS, *registered("loss"), *terms} - {"balance"}
    for name in sorted(model.loss_weights.keys() - known - {"balance"}):
        raise UserError(
            f"train.losses.{name}: there is no such loss.{suggest(name, known)} There are: {', '.join(sorted(known))}. "
            "If a plug-in registers it, add run.plugins=FILE."
        )


def _check_axis(axis: str, plugins: dict[str, Any], only_attention_mixes: bool) -> None:
    """On either axis, a rank has only a slice of the tokens, except inside a tensor-parallel layer."""
    for name, module in plugins.items():
        kind, plan = module.llmtrain_plugin.kind, plan_of(module)
        if plan is None and (axis == "tensor" or kind == "loss"):
            raise UserError(
                f"parallel.{axis}: {name} has no `tensor_parallel_plan`. Add one, or set parallel.{axis}=1."
            )
        gathers_tokens = axis == "tensor" and bool(plan) and getattr(module, "llmtrain_takes_batch", False)
        if axis == "tensor" and kind == "mixer" and not gathers_tokens:
            raise UserError(f"parallel.tensor: {name} must take the batch, and have colwise layers in its plan.")
        if kind != "loss" and not (only_attention_mixes or gathers_tokens):
            raise UserError(
                f"parallel.{axis}: {name} may need tokens that would be on other ranks, and only "
                f"DotProductAttention and TokenShift can fetch those. Set parallel.{axis}=1."
            )
