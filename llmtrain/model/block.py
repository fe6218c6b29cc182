"""A transformer block: a mixer and then a feed-forward layer, each with a norm and a residual connection."""

from torch import Tensor, nn

from llmtrain.model.batch import Batch
from llmtrain.model.layer_config import LayerConfig
from llmtrain.model.moe import Experts
from llmtrain.model.plugins import create

Extras = list[tuple[str, Tensor]]  # What the block's layers returned beside their outputs, by name.


class Block(nn.Module):
    """Extras are returned instead of stored, so a block has no side effects to upset compilation or checkpointing."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.pre_norm, self.dropout = config.norm_place == "pre", nn.Dropout(config.dropout)
        self.add_mixers(config)
        self.feed_forward_norm = create("norm", config.norm, config)
        is_dense = not config.experts.count
        self.feed_forward = create("feed_forward", config.feed_forward, config) if is_dense else Experts(config)

    def add_mixers(self, config: LayerConfig) -> None:
        # Checkpoints use the name `attention` for every kind of mixer.
        self.attention_norm = create("norm", config.norm, config)
        self.attention = create("mixer", config.mixer_at(config.layer), config)

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Extras]:
        extras: Extras = []
        x = self.residual(self.attention_norm, self.attention, extras, x, batch)
        return self.residual(self.feed_forward_norm, self.feed_forward, extras, x, batch), extras

    def residual(self, norm: nn.Module, layer: nn.Module, extras: Extras, x: Tensor, *inputs: object) -> Tensor:
        update = layer(norm(x) if self.pre_norm else x, *inputs)
        if isinstance(update, tuple):
            update, named = update
            extras += named.items()
        x = x + self.dropout(update)
        return x if self.pre_norm else norm(x)
