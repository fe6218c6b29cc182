"""Products of a few tokens on a CPU. MKL leaves those to one thread, but does share out the parts of a batch."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from llmtrain.model import Model

FEW_TOKENS = 64


def use_all_threads(model: Model) -> None:
    for layer in model.linears().values():
        layer.matmul = product
    model.logits = partial(_logits, model.output_matrix(), model.vocab_size)  # type: ignore[method-assign]


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    parts = math.gcd(weight.size(0), torch.get_num_threads())
    if parts == 1 or x.size(0) > FEW_TOKENS:
        return F.linear(x, weight, bias)
    y = torch.bmm(x.expand(parts, -1, -1), weight.view(parts, -1, x.size(1)).mT).transpose(0, 1).flatten(1)
    return y if bias is None else y + bias


def _logits(head: Tensor, vocab_size: int, x: Tensor, at: slice | Tensor) -> Tensor:
    return product(x[at], head)[:, :vocab_size]
