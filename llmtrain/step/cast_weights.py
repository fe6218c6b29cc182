"""In a single process, cast the linear layers' weights to bf16 once per step instead of once per micro-batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from llmtrain.model import Model


class CastWeights:
    """Temporary bf16 copies of the linear weights. Gradients still accumulate in fp32, so results are bit-identical."""

    def __init__(self, model: Model) -> None:
        self.dtype = model.dtype
        self.masters = {layer: layer.weight for layer in model.linears().values() if layer.weight.requires_grad}
        self.copies: list[nn.Parameter] = []

    @contextmanager
    def in_use(self, *, keep_memory: bool) -> Iterator[None]:
        """Swap in the bf16 copies for one step. CUDA graphs need `keep_memory`, because they record addresses."""
        self.copies = self.copies or [self._empty_copy(master) for master in self.masters.values()]
        for (layer, master), copy in zip(self.masters.items(), self.copies, strict=True):
            copy.detach().copy_(master.detach())
            layer.weight = copy
        try:
            yield
        finally:
            for layer, master in self.masters.items():
                layer.weight = master
            if not keep_memory:
                self.copies = []

    def _empty_copy(self, master: Tensor) -> nn.Parameter:
        copy = nn.Parameter(torch.empty_like(master, dtype=self.dtype))
        copy.register_post_accumulate_grad_hook(partial(_move_gradient, master))
        return copy


def _move_gradient(master: Tensor, copy: Tensor) -> None:
    assert copy.grad is not None
    if master.grad is None:
        master.grad = copy.grad.to(master.dtype)
    else:
        master.grad.add_(copy.grad)
    copy.grad = None
