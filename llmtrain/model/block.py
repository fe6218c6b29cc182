"""A transformer block: a mixer and then a feed-forward layer, each with a norm and a residual connection."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from llmtrain.model.batch import Batch, Extra
from llmtrain.model.layer_config import LayerConfig
from llmtrain.model.moe import Experts
from llmtrain.model.plugins import create
from llmtrain.model.precision import without_autocast

NamedTensors = list[tuple[str, Tensor]]


class Block(nn.Module):
    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.dtype = config.dtype
        self.pre_norm, self.dropout = config.norm_place == "pre", nn.Dropout(config.dropout)
        self.add_mixers(config)
        self.feed_forward_norm = create("norm", config.norm, config)
        is_dense = not config.experts.count
        self.feed_forward = create("feed_forward", config.feed_forward, config) if is_dense else Experts(config)

    def add_mixers(self, config: LayerConfig) -> None:
        # Every kind of mixer is named `attention`, because checkpoints store this name.
        self.attention_norm = create("norm", config.norm, config)
        self.attention = create("mixer", config.mixer_at(config.layer), config)

    def __call__(self, x: Tensor, batch: Batch, *inputs: Any) -> Tensor:
        """Return the new hidden states, and append the layers' extra outputs to `batch.extras`.

        The append is here and not in `forward`, because compiled or recomputed code must have no side effects.
        """
        # FSDP scans a block's arguments for tensors, so hide the extras of earlier blocks from it.
        block_batch = replace(batch, extras=[]) if batch.extras else batch
        with without_autocast(x.device):
            x, extras = super().__call__(x.to(self.dtype), block_batch, *inputs)
        batch.extras.extend(Extra(name, value, batch.mask, batch.targets_per_token) for name, value in extras)
        return x

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, NamedTensors]:
        extras: NamedTensors = []
        x = self.residual(self.attention_norm, self.attention, extras, x, batch)
        return self.residual(self.feed_forward_norm, self.feed_forward, extras, x, batch), extras

    def residual(self, norm: nn.Module, layer: nn.Module, extras: NamedTensors, x: Tensor, *inputs: object) -> Tensor:
        update = layer(norm(x) if self.pre_norm else x, *inputs)
        if isinstance(update, tuple):
            update, layer_extras = update
            extras += layer_extras.items()
        x = x + self.dropout(update)
        return x if self.pre_norm else norm(x)
