"""The model's input: one micro-batch of packed documents."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from llmtrain.kernels.attention.interface import Spans
from llmtrain.kernels.loss import IGNORED
from llmtrain.model.cache import Cache
from llmtrain.runtime.device import upload


class Extra(NamedTuple):
    """An additional output of a layer, such as a loss term or a router's probabilities."""

    name: str
    value: Tensor  # [tokens, ...]
    mask: Tensor  # [tokens]: False for padding.
    # Gradients are divided by the number of targets, so multiplying a sum over tokens by this factor makes it a mean
    # over tokens.
    targets_per_token: float


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [tokens]: the input ids.
    targets: Tensor  # [tokens]: the ids to predict, or IGNORED.
    positions: Tensor  # [tokens]: each token's index in its document.
    spans: Spans  # Document boundaries. The padding at the end of a packed sequence counts as one more document.
    padding: Tensor | None = None  # [tokens]: True for padding. If None, tokens with no target are padding.
    rotation: Tensor | None = None  # [tokens, 2, head_dim / 2]: RoPE's cosines and sines, which the model fills in.
    cache: Cache | None = None  # Only during generation.
    extras: list[Extra] = field(default_factory=list)  # Each block appends its layers' extra outputs, for the losses.
    targets_per_token: float = 1  # The expected number of targets per input token. It is below 1 in an encoder.

    @property
    def mask(self) -> Tensor:
        """[tokens]: False for padding."""
        return self.targets != IGNORED if self.padding is None else ~self.padding

    @property
    def offsets(self) -> Tensor:
        """[documents + 1], int32: document start offsets, like flash-attn's `cu_seqlens`. Documents may be empty."""
        return self.spans.queries

    def cache_of(self, module: nn.Module) -> Tensor | None:
        """Return the module's cache, with one row per document in this batch, or None if the batch has no cache."""
        return None if self.cache is None else self.cache.tensors[module][: len(self.spans.query_lengths)]

    def to(self, device: torch.device) -> Self:
        def moved(value: Any) -> Any:
            if isinstance(value, Batch | Spans):
                return value.to(device)
            return upload(value, device) if isinstance(value, Tensor) else value

        return replace(self, **{name: moved(value) for name, value in vars(self).items()})
