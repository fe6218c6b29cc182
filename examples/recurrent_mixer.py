"""minGRU (arXiv 2410.01201), a recurrent layer that trains in parallel and generates with a state of constant size.

llmtrain train data.train=corpus/ run.plugins=examples/recurrent_mixer.py 'model.layer_types=[min_gru,attention]'
"""

import torch
import torch.nn.functional as F
from torch import nn

import llmtrain


@llmtrain.register("mixer", "min_gru")
class MinGRU(nn.Module):
    """state = (1 - gate) * previous state + gate * value, where the gate and the value depend only on the input."""

    def __init__(self, config):
        super().__init__()
        self.dim, self.seq_len = config.dim, config.seq_len
        self.gate = nn.Linear(config.dim, config.dim)
        self.value = nn.Linear(config.dim, config.dim, bias=False)
        self.out = nn.Linear(config.dim, config.dim, bias=False)
        nn.init.zeros_(self.out.weight)  # As in the built-in layers, the block starts as the identity.

    def init_cache(self, sequences, max_length):
        return torch.zeros(sequences, self.dim)

    def forward(self, x, batch):
        gate = self.gate(x).float().sigmoid()
        decay, update = 1 - gate, gate * self.value(x)
        # x holds many concatenated documents, so reset the state at the start of each.
        decay = decay * (batch.positions > 0)[:, None]

        cache = batch.cache_of(self)  # During generation: [documents, dim], the last state of each document.
        if cache is not None:
            first = batch.offsets[:-1]
            update[first] += decay[first] * cache
            decay[first] = 0

        states = scan(decay, update, min(self.seq_len, len(x)))
        if cache is not None:
            cache.copy_(states[batch.offsets[1:] - 1])
        return self.out(states)


def scan(decay, update, length):
    """Compute state[t] = decay[t] * state[t - 1] + update[t] for all t, in log2(length) parallel steps."""
    for shift in (2**step for step in range((length - 1).bit_length())):
        update = update + decay * F.pad(update[:-shift], (0, 0, shift, 0))
        decay = decay * F.pad(decay[:-shift], (0, 0, shift, 0))
    return update
