"""The model: by default LLaMA's decoder; by its settings also an encoder, or both."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llmtrain.config.model import ModelConfig
from llmtrain.kernels import loss
from llmtrain.kernels.attention.interface import Attend
from llmtrain.model.balance import Balance, Routed
from llmtrain.model.batch import Batch, Losses
from llmtrain.model.block import Block
from llmtrain.model.linear import Linear, Parts, look_up
from llmtrain.model.norms import norm
from llmtrain.model.positions import POSITIONS, Rotary, Sinusoidal

VOCAB_MULTIPLE = 128  # Matrix products are much slower on odd sizes.


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig, vocab_size: int, seq_len: int, attend: Attend, dtype: torch.dtype) -> None:
        """Parameters are fp32, and empty until `initialise`. `dtype` is the precision of the computation.

        `vocab_size` is the tokenizer's. The attribute of that name also counts the objective's own ids.
        """
        super().__init__()
        self.config, self.vocab_size, self.dtype = config, vocab_size + config.extra_ids, dtype
        padded = VOCAB_MULTIPLE * math.ceil(self.vocab_size / VOCAB_MULTIPLE)
        self.embedding = nn.Parameter(torch.empty(padded, config.dim))
        self.positions = POSITIONS[config.positions](config, seq_len)
        self.dropout = nn.Dropout(config.dropout)
        self.encoder = nn.ModuleList(Block(config, attend, i, False) for i in range(config.encoder_layers or 0))
        self.encoder_norm = norm(config) if self.encoder else nn.Identity()
        self.blocks = nn.ModuleList(Block(config, attend, i, config.causal) for i in range(config.layers))
        self.norm = norm(config)
        # A tied model has no second name for its embedding, so nothing can untie it.
        self.head = None if config.tie_embeddings else nn.Parameter(torch.empty(padded, config.dim))
        self.balance = Balance(config, config.experts.count) if config.experts.count else None
        self.score: loss.Score = loss.score

    def forward(self, batch: Batch, logits_at: slice | Tensor | None = None) -> Any:
        """Return the batch's `Losses`, or the logits at some positions. Both need the head, which FSDP gathers here."""
        routed: list[Routed] = []
        memory = self.encoder_norm(self._through(self.encoder, batch.source, None, routed)) if batch.source else None
        x = self.norm(self._through(self.blocks, batch, memory, routed))

        if logits_at is not None:
            return self.logits(x, logits_at)
        x, targets = (x, batch.targets) if batch.scored is None else (x[batch.scored], batch.targets[batch.scored])
        total, log_z = self.cross_entropy(x, targets)
        balancing = self.balance(routed) if self.balance else ()
        return Losses(total, (targets != loss.IGNORED).sum(), {"log_z": log_z}, *balancing)

    def _through(self, blocks: nn.ModuleList, batch: Batch, memory: Tensor | None, routed: list[Routed]) -> Tensor:
        x, rotation = self.positions(self.look_up(batch.tokens), batch.positions)
        x = self.dropout(x)
        for block in blocks:
            x, routing = block(x, rotation, batch.spans, memory, batch.cross)
            if routing is not None:
                routed.append((routing, batch.real()))
        return x

    # All that touches the vocabulary is in these three, so that it can be split or quantised from outside.

    def look_up(self, tokens: Tensor) -> Tensor:
        return look_up(self.embedding, tokens).to(self.dtype)

    def logits(self, x: Tensor, at: slice | Tensor) -> Tensor:
        return F.linear(x[at], self.output_matrix().to(self.dtype))[:, : self.vocab_size].float()

    def cross_entropy(self, x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return loss.linear_cross_entropy(x, self.output_matrix(), targets, self.vocab_size, self.score)

    def output_matrix(self) -> Tensor:
        return self.embedding if self.head is None else self.head

    def all_blocks(self) -> list[Block]:
        """In the order in which they run."""
        return [module for module in self.modules() if isinstance(module, Block)]

    def linears(self) -> dict[str, Linear]:
        """The blocks' matrices, by the names of their weights."""
        return {f"{name}.weight": layer for name, layer in self.named_modules() if isinstance(layer, Linear)}

    def fused_parts(self) -> dict[str, Parts]:
        return {name: layer.parts for name, layer in self.linears().items() if len(layer.parts.names) > 1}

    def fill_buffers(self) -> None:
        """Give their first values to the tensors that are not parameters."""
        for module in self.modules():
            if isinstance(module, Rotary | Sinusoidal | Balance):
                module.fill()
