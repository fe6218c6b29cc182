"""Refuse, by name, a plug-in that would train wrongly under these settings."""

import torch

from llmtrain.config.schema import Config
from llmtrain.errors import UserError, suggest
from llmtrain.model import Model
from llmtrain.model.adapters import plugin_modules
from llmtrain.model.losses import Z_LOSS
from llmtrain.model.plugin_checks import Findings, apply_findings
from llmtrain.parallel.tensor import plan_of
from llmtrain.registry import registered


def check_plugins(model: Model, config: Config, device: torch.device) -> None:
    findings = apply_findings(model, device)
    _check_losses(model, findings)
    plugins = {str(module.llmtrain_plugin): module for module in plugin_modules(model).values()}
    layers = " or ".join(name for name, module in plugins.items() if module.llmtrain_plugin.kind != "loss")
    if not config.model.allow_leaks:
        _check_leaks(layers, findings)

    for axis in ("tensor", "context"):
        if getattr(config.parallel, axis) == 1:
            continue
        for name, module in plugins.items():
            kind = module.llmtrain_plugin.kind
            # The checks above show whether a layer can work on a slice of the tokens. A loss has to say so itself.
            if plan_of(module) is None and (axis == "tensor" or kind == "loss"):
                raise UserError(f"parallel.{axis}: {name} has no `tensor_parallel_plan`. Add one, or set it to 1.")
            if axis == "tensor" and kind == "mixer" and not (plan_of(module) and module.llmtrain_takes_batch):
                raise UserError(f"parallel.tensor: {name} must take the batch and have colwise layers in its plan.")
        if findings.feed_forward_mixes_tokens or (axis == "context" and not findings.mixes_only_by_attention):
            raise UserError(
                f"parallel.{axis}: {layers} needs tokens that would be on other ranks. Only DotProductAttention "
                f"can fetch those. Set parallel.{axis}=1."
            )


def _check_leaks(layers: str, findings: Findings) -> None:
    override = "To train it anyway, set model.allow_leaks=true."
    if findings.sees_the_future:
        raise UserError(
            f"With {layers}, a token's output depends on later tokens, so the model could read its targets. "
            f"A convolution, for example, must be padded on the left only. {override}"
        )
    if findings.sees_other_documents:
        raise UserError(
            f"With {layers}, a document's output depends on the other documents in its micro-batch. Start afresh "
            f"where batch.positions is 0, or define forward(self, x) to get one document at a time. {override}"
        )


def _check_losses(model: Model, findings: Findings) -> None:
    known = {Z_LOSS, *registered("loss"), *findings.loss_terms}
    for name in sorted(model.loss_weights.keys() - known):
        raise UserError(
            f"train.losses.{name}: there is no such loss.{suggest(name, known)} There are: {', '.join(sorted(known))}. "
            "If a plug-in registers it, add run.plugins=FILE."
        )
    for name in findings.terms_that_are_not_sums:
        raise UserError(
            f"The loss {name!r} would change with the micro-batch size and the number of ranks. Return one value per "
            "token, or their sum over the tokens in batch.mask. llmtrain takes the mean."
        )
