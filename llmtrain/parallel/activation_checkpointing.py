"""Activation checkpointing. It replaces `forward` rather than wrap the module, so that no parameter is renamed."""

from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from llmtrain.config.parallel import ActivationCheckpointing
from llmtrain.model.transformer import Transformer


def checkpoint_activations(model: Transformer, mode: ActivationCheckpointing) -> None:
    """The feed-forward layer holds about half of a block's activations, and one matrix product rebuilds them."""
    if mode != "none":
        for block in model.all_blocks():
            _checkpoint(block if mode == "full" else block.get_submodule("feed_forward"))


def _checkpoint(module: nn.Module) -> None:
    forward = module.forward

    def checkpointed(*inputs: Any) -> Any:
        return checkpoint(forward, *inputs, use_reentrant=False)

    module.forward = checkpointed
