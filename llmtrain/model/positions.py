"""Positional encodings. Most are added to the embeddings in `forward`. RoPE gives attention a `rotation` instead."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from llmtrain.config.model import RopeConfig
from llmtrain.model.init import Initializer, Normal, embedding_std, set_default_values
from llmtrain.model.layer_config import LayerConfig
from llmtrain.model.linear import embedding_lookup
from llmtrain.registry import register


def frequencies(rope: RopeConfig, size: int) -> Tensor:
    """RoPE's frequencies in radians per position. Llama 3 scaling divides only the low ones by `factor`."""
    unscaled = rope.base ** -(torch.arange(0, size, 2, dtype=torch.float64) / size)
    cycles = unscaled * rope.original_context / (2 * torch.pi)
    blend = ((cycles - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
    is_rotated = torch.arange(size // 2) < int((rope.fraction or 1) * size // 2)
    return torch.lerp(unscaled / rope.factor, unscaled, blend) * is_rotated


def cos_sin(rope: RopeConfig, size: int, positions: int) -> Tensor:
    """RoPE's cosines and sines, [positions, 2, size / 2].

    They are float64, because in fp32 the angle at position 100,000 would be off by 0.01 radians.
    """
    angles = torch.arange(positions, dtype=torch.float64).outer(frequencies(rope, size))
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Apply RoPE to x [tokens, heads, head_dim]. Features i and i + head_dim / 2 are a pair, as in transformers."""
    cos, sin = rotation[:, None, 0], rotation[:, None, 1]
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


@register("positions", "rope")
class Rotary(nn.Module):
    table: Tensor  # A buffer stays in fp32, whereas FSDP would cast a parameter to bf16.

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.rope, self.head_dim = config.rope, config.head_dim
        self.register_buffer("table", torch.empty(config.seq_len, 2, config.head_dim // 2), persistent=False)

    def init_buffers(self) -> None:
        self.table.copy_(cos_sin(self.rope, self.head_dim, len(self.table)))

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        return x

    def rotation(self, positions: Tensor) -> Tensor:
        return self.table[positions]


@register("positions", "sinusoidal")
class Sinusoidal(nn.Module):
    """As in "Attention Is All You Need": sines and cosines alternate, and the embeddings are scaled by sqrt(dim)."""

    table: Tensor

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.register_buffer("table", torch.empty(config.seq_len, config.dim), persistent=False)

    def init_buffers(self) -> None:
        positions, dim = self.table.shape
        self.table.copy_(cos_sin(RopeConfig(), dim, positions).flip(1).mT.flatten(1)[:, :dim])

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        return (x * x.size(1) ** 0.5 + self.table[positions]).to(x.dtype)


@register("positions", "learned")
class Learned(nn.Module):
    optimizer_groups: ClassVar = {"embedding": "embedding"}

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.init_std = embedding_std(config)
        self.embedding = nn.Parameter(torch.empty(config.learned_positions or config.seq_len, config.dim))
        set_default_values(self)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        return x + embedding_lookup(self.embedding, positions).to(x.dtype)

    def initializers(self) -> dict[str, Initializer]:
        return {"embedding": Normal(torch.full((len(self.embedding), 1), self.init_std))}
