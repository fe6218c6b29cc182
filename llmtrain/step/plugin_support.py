"""Raise an error that names any plug-in that would train incorrectly with the run's settings."""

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
    layer_names = " or ".join(name for name, module in plugins.items() if module.llmtrain_plugin.kind != "loss")
    with trial(model, device) as checks:
        terms = checks.loss_terms() if checks else {}
        if checks:
            _check_layers(model, layer_names, checks)
    if model.config.check_plugins:
        _check_loss_names(model, terms)
    for name in (name for name, is_sum in terms.items() if not is_sum):
        raise UserError(
            f"The loss {name!r} would change with the micro-batch size and the number of ranks. Return one value per "
            "token, or their sum over the tokens in batch.mask. llmtrain takes the mean."
        )
    # A plug-in that read other tokens by itself would need its own cache to generate correctly. So if the built-in
    # caches are enough, only built-in modules read other tokens.
    only_attention_mixes = not layer_names or bool(checks and model.can_use_cache and not checks.classes_with_own_cache)
    for axis in ("tensor", "context"):
        if getattr(parallel, axis) > 1:
            _check_axis(axis, plugins, only_attention_mixes)


def _check_layers(model: Model, layer_names: str, checks: Trial) -> None:
    if checks.sees_later_tokens():
        raise UserError(
            f"With {layer_names}, a token's output depends on later tokens, so the model could read its targets. "
            f"A convolution, for example, must be padded on the left only. {HOW_TO_SKIP}"
        )
    if checks.sees_other_documents():
        raise UserError(
            f"With {layer_names}, a document's output depends on the other documents in its micro-batch. Reset any "
            f"state where batch.positions is 0, or define forward(self, x) to get one document at a time. "
            f"{HOW_TO_SKIP}"
        )
    for name in checks.unsaved_random_tensors():
        raise UserError(
            f"{name} is random, but would not be saved. Make it a persistent buffer, with `register_buffer`."
        )
    for name, weight in checks.model.named_parameters():
        if weight._backward_hooks:
            raise UserError(f"{name} has a gradient hook, which sharding would drop. Change its gradient in `forward`.")
    if checks.changed_buffers and not any(hasattr(each, "after_step") for each in plugin_modules(model).values()):
        log.warning(
            "A forward pass updates %s. So the results may depend on the micro-batch size, on activation checkpointing "
            "and on the number of ranks. To avoid that, update it in `after_step`.",
            min(checks.changed_buffers),
        )
    if checks.classes_with_own_cache and model.config.causal and not model.can_use_cache:
        classes = " and ".join(checks.classes_with_own_cache)
        log.warning("The model's output changes with the cache of %s, so generation will use no cache.", classes)


def _check_loss_names(model: Model, terms: Collection[str]) -> None:
    known = {Z_LOSS, *registered("loss"), *terms} - {"balance"}
    for name in sorted(model.loss_weights.keys() - known - {"balance"}):
        raise UserError(
            f"train.losses.{name}: there is no such loss.{suggest(name, known)} There are: {', '.join(sorted(known))}. "
            "If a plug-in registers it, add run.plugins=FILE."
        )


def _check_axis(axis: str, plugins: dict[str, Any], only_attention_mixes: bool) -> None:
    """Check that the plug-ins support tensor or context parallelism.

    With either, a rank has only a slice of the tokens, except inside a tensor-parallel layer.
    """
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
