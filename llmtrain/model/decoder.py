"""The decoder: an embedding, a stack of blocks, a norm and the output layer."""

from typing import Any, ClassVar

from torch import Tensor, nn

from llmtrain.model.base import Model
from llmtrain.model.batch import Batch
from llmtrain.model.block import Block
from llmtrain.model.layer_config import LayerConfig
from llmtrain.model.plugins import create
from llmtrain.model.tables import NgramEmbedding
from llmtrain.registry import register


@register("model", "decoder")
class Decoder(Model):
    """A decoder-only transformer, the default model.

    To make a pipeline stage from it, delete the other stages' blocks. In all stages but the last, also set
    `is_last_stage` to False and `norm` to None. `blocks` is a ModuleDict, so the remaining blocks keep their names in
    checkpoints.
    """

    tensor_parallel_plan: ClassVar[dict[str, str]] = {}  # Empty, because each layer inside the blocks has a plan.

    def __init__(self, config: LayerConfig) -> None:
        super().__init__(config)
        self.blocks = nn.ModuleDict({str(layer): Block(config.for_layer(layer)) for layer in range(config.layers)})
        self.norm: nn.Module | None = create("norm", config.norm, config)
        self.ngrams = NgramEmbedding(config) if config.max_ngram > 1 else None
        self.is_last_stage = True

    def embed(self, batch: Batch) -> Tensor:
        x = super().embed(batch)
        return x if self.ngrams is None else x + self.ngrams(batch)

    def hidden_states(self, batch: Batch) -> Tensor:
        return self.run_blocks(self.embed(batch), batch)

    def run_blocks(self, x: Tensor, batch: Batch) -> Tensor:
        for block in self.blocks.values():
            x = block(x, batch)
        return x if self.norm is None else self.norm(x)

    def forward(self, batch: Batch, logits_at: slice | Tensor | None = None, *, hidden: Tensor | None = None) -> Any:
        """Like `Model.forward`, with support for pipeline stages.

        Every stage but the last returns its hidden states, and the next stage takes them as `hidden`.
        """
        batch = self.prepare(batch)
        hidden = self.hidden_states(batch) if hidden is None else self.run_blocks(hidden, batch)
        return self.output(hidden, batch, logits_at) if self.is_last_stage else hidden
