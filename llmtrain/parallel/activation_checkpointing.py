"""Activation checkpointing. It replaces `forward` instead of wrapping the module, so no parameter is renamed."""

from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from llmtrain.config.parallel import ActivationCheckpointing
from llmtrain.model import Model


def checkpoint_activations(model: Model, mode: ActivationCheckpointing) -> None:
    """`selective` recomputes only the feed-forward layer, which holds about half of a block's activations."""
    if mode != "none":
        for block in model.all_blocks():
            _checkpoint(block if mode == "full" else getattr(block, "feed_forward", block))


def _checkpoint(module: nn.Module) -> None:
    forward = module.forward

    def checkpointed(*inputs: Any, **options: Any) -> Any:
        return checkpoint(forward, *inputs, use_reentrant=False, **options)

    module.forward = checkpointed
