"""The generation cache. Each module with an `init_cache` method gets one tensor, with a row per sequence."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def modules_with_cache(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "init_cache")]


class Cache:
    """A batch's documents use the first rows, in order: the running sequences first, and then the new prompts."""

    def __init__(self, max_lengths: Mapping[Any, int], sequences: int, device: torch.device | str) -> None:
        """`max_lengths` gives the most tokens that a sequence can have, for each module that has a cache."""
        with torch.device(device):
            self.tensors: dict[nn.Module, Tensor] = {
                module: module.init_cache(sequences, length) for module, length in max_lengths.items()
            }
        self.past_lengths: Sequence[int] = ()  # The tokens already cached, for each running sequence.
        self.shared: dict[Any, Any] = {}  # What one layer computes for this forward pass and the others reuse.

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def begin_pass(self, past_lengths: Sequence[int], new_prompts: int) -> None:
        """Call this before each forward pass. It clears the rows of the new prompts."""
        self.past_lengths, self.shared = past_lengths, {}
        if new_prompts:
            for tensor in self.tensors.values():
                tensor[len(past_lengths) : len(past_lengths) + new_prompts] = 0

    def move(self, source: int, destination: int) -> None:
        for tensor in self.tensors.values():
            tensor[destination] = tensor[source]
