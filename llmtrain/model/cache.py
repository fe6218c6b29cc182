"""The generation cache: attention's keys and values, and the state of any other layer that needs earlier tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def modules_with_cache(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "init_cache")]


class Cache:
    """The generation state of a whole model: one tensor for each module that defines `init_cache`.

    Each tensor has one row per sequence, and document i of a batch uses row i. A batch starts with the running
    sequences, which have cached tokens and add one more. New prompts follow them.
    """

    def __init__(self, max_lengths: Mapping[Any, int], sequences: int, device: torch.device | str) -> None:
        """Allocate the tensors. `max_lengths` maps each module that has a cache to its maximum sequence length."""
        with torch.device(device):
            self.tensors: dict[nn.Module, Tensor] = {
                module: module.init_cache(sequences, length) for module, length in max_lengths.items()
            }
        self.past_lengths: Sequence[int] = ()  # The number of cached tokens in each running sequence.
        self.indices: dict[Any, Any] = {}  # KV-cache indices, shared between attention layers within one forward pass.

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def begin_forward(self, past_lengths: Sequence[int], num_new_prompts: int) -> None:
        """Prepare for the next forward pass: record the cached lengths, and zero the rows of the new prompts."""
        self.past_lengths, self.indices = past_lengths, {}
        if num_new_prompts:
            for tensor in self.tensors.values():
                tensor[len(past_lengths) : len(past_lengths) + num_new_prompts] = 0

    def move(self, source: int, destination: int) -> None:
        """Copy one sequence's state from row `source` to row `destination`."""
        for tensor in self.tensors.values():
            tensor[destination] = tensor[source]
