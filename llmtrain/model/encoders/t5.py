"""The encoder-decoder, for `model.objective=span`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from torch import Tensor, nn

from llmtrain.kernels.attention.interface import Spans
from llmtrain.model.attention import DotProductAttention, qk_norm
from llmtrain.model.base import Model
from llmtrain.model.batch import Batch
from llmtrain.model.block import Block, NamedTensors
from llmtrain.model.flops import AttentionCost, attention_costs, flops_per_token
from llmtrain.model.layer_config import LayerConfig
from llmtrain.model.linear import Linear
from llmtrain.model.plugins import create
from llmtrain.registry import register


@dataclass(frozen=True, kw_only=True)
class Seq2SeqBatch(Batch):
    """An encoder-decoder's batch. The inherited fields are the decoder's input, and `source` is the encoder's."""

    source: Batch | None  # None during generation, once every source is in the cache.
    cross: Spans  # Cross-attention boundaries: queries from the decoder's documents, keys from the source's.
    cached_source_lengths: Sequence[int] = ()  # During generation, one for each running sequence.


class CrossDotProductAttention(DotProductAttention):
    def __init__(self, config: LayerConfig) -> None:
        super().__init__(config)
        self.causal, self.window = False, None

    def spans(self, batch: Batch) -> Spans:
        return cast(Seq2SeqBatch, batch).cross

    def cached_keys(self, batch: Batch, past_lengths: Sequence[int]) -> Sequence[int]:
        return cast(Seq2SeqBatch, batch).cached_source_lengths


class CrossAttention(nn.Module):
    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.head_dim, width = config.head_dim, config.heads * config.head_dim
        self.out = Linear(config, width, {"out": config.dim}, is_output=True)
        self.q_norm, self.k_norm = qk_norm(config), qk_norm(config)
        self.q = Linear(config, config.dim, {"q": width})
        self.kv = Linear(config, config.dim, {"k": config.head_dim, "v": config.head_dim}, groups=config.kv_heads)
        self.core = CrossDotProductAttention(config)

    def forward(self, x: Tensor, batch: Batch, encoded: Tensor | None) -> Tensor:
        """`encoded` is the encoder's output. It is None if the cache already holds all keys and values."""
        k, v = self.kv.parts.grouped(self.kv(x[:0] if encoded is None else encoded), -1)
        q, k = self.q_norm(self.q(x).reshape(len(x), -1, self.head_dim)), self.k_norm(k)
        return self.out(self.core(q, k, v, batch).flatten(1))


class DecoderBlock(Block):
    """A block with cross-attention between its self-attention and its feed-forward layer."""

    def add_mixers(self, config: LayerConfig) -> None:
        super().add_mixers(config)
        self.cross_attention_norm = create("norm", config.norm, config)
        self.cross_attention = CrossAttention(config)

    def forward(self, x: Tensor, batch: Batch, encoded: Tensor | None = None) -> tuple[Tensor, NamedTensors]:
        extras: NamedTensors = []
        x = self.residual(self.attention_norm, self.attention, extras, x, batch)
        x = self.residual(self.cross_attention_norm, self.cross_attention, extras, x, batch, encoded)
        return self.residual(self.feed_forward_norm, self.feed_forward, extras, x, batch), extras


@register("model", "encoder_decoder")
class EncoderDecoder(Model):
    def __init__(self, config: LayerConfig) -> None:
        super().__init__(config)
        bidirectional = replace(config, objective="masked")
        encoder_layers = range(config.encoder_layers or 0)
        self.encoder = nn.ModuleDict({str(i): Block(bidirectional.for_layer(i)) for i in encoder_layers})
        self.encoder_norm = create("norm", config.norm, config)
        self.blocks = nn.ModuleDict({str(i): DecoderBlock(config.for_layer(i)) for i in range(config.layers)})
        self.norm = create("norm", config.norm, config)

    def hidden_states(self, batch: Batch) -> Tensor:
        encoded = None
        if source := cast(Seq2SeqBatch, batch).source:
            encoded = self.encoder_norm(
                self._run_stack(self.encoder, replace(self.prepare(source), extras=batch.extras))
            )
        return self.norm(self._run_stack(self.blocks, batch, encoded))

    def _run_stack(self, blocks: nn.ModuleDict, batch: Batch, *inputs: Any) -> Tensor:
        x = self.embed(batch)
        for block in blocks.values():
            x = block(x, batch, *inputs)
        return x

    def targets_per_token(self, batch: Batch) -> float:
        noise = self.config.noise
        return 1 if isinstance(batch, Seq2SeqBatch) else noise.target_share / noise.source_share

    def all_blocks(self) -> list[nn.Module]:
        return [*self.encoder.values(), *self.blocks.values()]

    def flops_per_token(self) -> float:
        """FLOPs per token of the original text, which is split between the encoder and the decoder."""
        cross_kv = (block.get_submodule("cross_attention.kv") for block in self.blocks.values())
        source_flops = flops_per_token(self.encoder) + sum(map(flops_per_token, cross_kv))
        noise = self.config.noise
        return noise.source_share * source_flops + noise.target_share * (super().flops_per_token() - source_flops)

    def attention_costs(self) -> list[AttentionCost]:
        source, target = self.config.noise.source_share, self.config.noise.target_share
        costs = [cost._replace(queries_per_token=source) for cost in attention_costs(self.encoder)]
        for block in self.blocks.values():
            self_costs, cross_costs = (
                attention_costs(block.get_submodule(name)) for name in ("attention", "cross_attention")
            )
            costs += [cost._replace(queries_per_token=target) for cost in self_costs]
            costs += [cost._replace(queries_per_token=target, keys_per_token=source) for cost in cross_costs]
        return costs
