"""Gated attention (arXiv 2505.06708): a sigmoid gate, computed from the layer's input, scales each head's output.

llmtrain train data.train=corpus/ run.plugins=examples/gated_attention.py 'model.layer_types=[gated]'
"""

from torch import nn

import llmtrain
from llmtrain.model import Attention


@llmtrain.register("mixer", "gated")
class GatedAttention(Attention):
    """The base class provides the attention backend, the KV cache and context parallelism."""

    tensor_parallel_plan = {"qkv": "colwise", "gate": "colwise", "out": "rowwise"}  # Only for parallel.tensor.

    def __init__(self, config):
        super().__init__(config)
        self.gate = nn.Linear(config.dim, config.heads, bias=False)

    def forward(self, x, batch):
        heads = self.attend(x, batch)  # [tokens, heads, head_dim]
        gates = self.gate(x).sigmoid()  # [tokens, heads]
        return self.out((heads * gates[:, :, None]).flatten(1))
