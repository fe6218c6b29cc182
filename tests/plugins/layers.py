"""Plug-ins for the tests. Those that are called plain use nothing of llmtrain's but `register`."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import llmtrain
from llmtrain.model import Attention, Block, Decoder, DotProductAttention, rotate


@llmtrain.register("feed_forward", "plain")
class Plain(nn.Module):
    """A linear layer, a causal convolution over tokens, buffers, a scalar, and frozen, unused and tied parameters."""

    def __init__(self, config, kernel=3):
        super().__init__()
        self.up = nn.Linear(config.dim, config.ffn_dim)
        self.conv = nn.Conv1d(config.ffn_dim, config.ffn_dim, kernel, groups=config.ffn_dim)
        self.down = nn.Linear(config.ffn_dim, config.dim, bias=False)
        nn.init.constant_(self.down.weight, 0.01)
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.frozen = nn.Parameter(torch.randn(config.dim), requires_grad=False)
        self.unused = nn.Parameter(torch.ones(3))
        self.conv.bias = self.up.bias
        self.register_buffer("noise", torch.randn(config.ffn_dim))
        self.register_buffer("order", torch.tensor(np.random.permutation(config.dim)))
        self.register_buffer("offset", torch.tensor(0.25))
        self.register_buffer("ramp", torch.linspace(0, 1, config.ffn_dim), persistent=False)
        self.signs = torch.arange(config.dim) % 2 * 2 - 1
        self.padding = torch.tensor(kernel - 1).item()

    def forward(self, x):
        hidden = self.up(x[:, self.order] * self.signs) + self.noise * self.ramp + self.offset
        hidden = self.conv(F.pad(hidden.T, (self.padding, 0))).T
        return self.down(F.gelu(hidden)) * self.scale * self.frozen


@llmtrain.register("mixer", "gru")
class PlainGRU(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gru = nn.GRU(config.dim, config.dim)

    def forward(self, x):
        return self.gru(x)[0]


@llmtrain.register("feed_forward", "geglu")
class GeGLU(nn.Module):
    tensor_parallel_plan = {"gate": "colwise", "up": "colwise", "down": "rowwise"}

    def __init__(self, config):
        super().__init__()
        self.gate, self.up = nn.Linear(config.dim, config.ffn_dim), nn.Linear(config.dim, config.ffn_dim)
        self.down = nn.Linear(config.ffn_dim, config.dim)

    def forward(self, x):
        return self.down(F.gelu(self.gate(x)) * self.up(x))


@llmtrain.register("feed_forward", "routed")
class Routed(nn.Module):
    """An expert that gets no token has no gradient. The router's logits are a loss term."""

    def __init__(self, config):
        super().__init__()
        self.router = nn.Linear(config.dim, 24)
        self.experts = nn.ModuleList(nn.Linear(config.dim, config.dim) for _ in range(24))

    def forward(self, x):
        logits, y = self.router(x), torch.zeros_like(x)
        gates, choices = logits.softmax(-1).max(-1)
        for index in choices.unique().tolist():
            y[choices == index] = self.experts[index](x[choices == index]).to(y.dtype)
        return y * gates[:, None], {"router_z": logits.logsumexp(-1).square()}


@llmtrain.register("feed_forward", "noisy")
class Noisy(nn.Module):
    """It has dropout, and a running mean that differs from rank to rank."""

    def __init__(self, config):
        super().__init__()
        self.linear = nn.Linear(config.dim, config.dim)
        self.register_buffer("mean", torch.zeros(config.dim))

    def forward(self, x):
        y = F.dropout(self.linear(x - self.mean), 0.3, self.training)
        if self.training:
            self.mean = self.mean.lerp(x.detach().mean(0), 0.1)
        return y


@llmtrain.register("feed_forward", "deferred")
class Deferred(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.dim, config.dim))

    def reset_parameters(self):
        nn.init.eye_(self.weight)

    def forward(self, x):
        return x @ self.weight


@llmtrain.register("feed_forward", "adjusted")
class Adjusted(Deferred):
    optimizer_groups = {"weight": "matrix"}

    def __init__(self, config):
        super().__init__(config)
        self.reset_parameters()
        self.weight.data *= 3


@llmtrain.register("feed_forward", "empty")
class Empty(Deferred):
    def reset_parameters(self):
        pass


@llmtrain.register("feed_forward", "narrow")
class Narrow(Deferred):
    def forward(self, x):
        return x[:, :1]


@llmtrain.register("feed_forward", "mean_term")
class MeanTerm(Deferred):
    def forward(self, x):
        return x @ self.weight, {"size": x.square().mean()}


@llmtrain.register("mixer", "peeking")
class Peeking(nn.Module):
    """Its convolution is centred, and hidden behind a gate that starts at zero."""

    def __init__(self, config):
        super().__init__()
        self.conv, self.gate = nn.Conv1d(config.dim, config.dim, 3, padding=1), nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.gate * self.conv(x.T).T


@llmtrain.register("mixer", "leaky")
class Leaky(Attention):
    def forward(self, x, batch):
        return super().forward(x + F.pad(x[:-1], (0, 0, 1, 0)), batch)


@llmtrain.register("mixer", "shifted")
class Shifted(Attention):
    """It inherits a KV cache, which does not cover the token shift."""

    def __init__(self, config):
        super().__init__(config)
        nn.init.constant_(self.out.weight, 0.125)

    def forward(self, x, batch):
        return super().forward(x + F.pad(x[:-1], (0, 0, 1, 0)) * (batch.positions > 0)[:, None], batch)


@llmtrain.register("mixer", "bad_cache")
class BadCache(Shifted):
    def init_cache(self, sequences, max_length):
        return torch.zeros(sequences, 1)


@llmtrain.register("mixer", "from_scratch")
class FromScratch(nn.Module):
    """Attention with value embeddings, which read the token ids."""

    tensor_parallel_plan = {"q": "colwise", "k": "colwise", "v": "colwise", "out": "rowwise"}

    def __init__(self, config):
        super().__init__()
        self.head_dim = config.head_dim
        self.q = nn.Linear(config.dim, config.heads * config.head_dim)
        self.k, self.v = (nn.Linear(config.dim, config.kv_heads * config.head_dim) for _ in "kv")
        self.values = nn.Embedding(config.vocab_size, config.head_dim)
        self.out = nn.Linear(config.heads * config.head_dim, config.dim)
        self.attention = DotProductAttention(config)

    def forward(self, x, batch):
        q, k, v = (layer(x).unflatten(1, (-1, self.head_dim)) for layer in (self.q, self.k, self.v))
        q, k, v = rotate(q, batch.rotation), rotate(k, batch.rotation), v + self.values(batch.tokens)[:, None]
        return self.out(self.attention(q, k, v, batch).flatten(1))


@llmtrain.register("norm", "tanh")
class DynamicTanh(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.alpha, self.weight = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.ones(config.dim))

    def forward(self, x):
        return (self.alpha * x).tanh() * self.weight


@llmtrain.register("positions", "none")
class NoPositions(nn.Module):
    def __init__(self, config):
        super().__init__()

    def forward(self, x, positions):
        return x


@llmtrain.register("model", "bigram")
class Bigram(Decoder):
    """It adds an embedding of the previous token, which the cache does not hold."""

    def __init__(self, config):
        super().__init__(config)
        self.previous = nn.Embedding(config.vocab_size, config.dim)

    def embed(self, batch):
        return super().embed(batch) + self.previous(batch.tokens.roll(1)) * (batch.positions > 0)[:, None]


@llmtrain.register("model", "not_a_model")
class NotAModel(nn.Module):
    pass


@llmtrain.register("loss", "z_by_logits")
def z_by_logits(outputs):
    return outputs.logits().logsumexp(-1).square()


@llmtrain.register("loss", "mean")
def mean(outputs):
    return outputs.hidden.square().mean()


@llmtrain.register("loss", "extra_block")
class ExtraBlock(nn.Module):
    """A built-in block and dropout inside a loss."""

    def __init__(self, config):
        super().__init__()
        self.block = Block(config)

    def forward(self, outputs):
        hidden = F.dropout(self.block(outputs.hidden, outputs.batch), 0.1, self.training)
        return outputs.cross_entropy(hidden, outputs.batch.targets)


@llmtrain.register("loss", "sliced_z")
def sliced_z(outputs):
    return z_by_logits(outputs)


sliced_z.tensor_parallel_plan = {}


@llmtrain.register("model", "own_loop")
class OwnLoop(Decoder):
    optimizer_groups = {"norm.weight": "gain"}

    def run_blocks(self, x, batch):
        for block in self.blocks.values():
            x = block(x, batch)
        return self.norm(x)


@llmtrain.register("model", "looped")
class Looped(Decoder):
    def __init__(self, config):
        super().__init__(config)
        self.blocks["1"] = self.blocks["0"]


@llmtrain.register("model", "shared_layer")
class SharedLayer(Decoder):
    def __init__(self, config):
        super().__init__(config)
        self.blocks["1"].feed_forward = self.blocks["0"].feed_forward


@llmtrain.register("model", "sliced_bigram")
class SlicedBigram(Bigram):
    tensor_parallel_plan = {}


@llmtrain.register("model", "capped")
class Capped(Decoder):
    def logits(self, hidden, at):
        return super().logits(hidden, at).tanh()


class RoutedBlock(Routed):
    def forward(self, x):
        return x + super().forward(x)[0]


@llmtrain.register("model", "own_blocks")
class OwnBlocks(llmtrain.model.Model):
    def __init__(self, config):
        super().__init__(config)
        self.blocks = nn.ModuleDict({str(layer): RoutedBlock(config) for layer in range(config.layers)})

    def hidden_states(self, batch):
        return nn.Sequential(*self.blocks.values())(self.embed(batch))


@llmtrain.register("mixer", "rescaled")
class Rescaled(Attention):
    def __init__(self, config):
        super().__init__(config)
        self.qkv.weight.data *= 0.1
        self.q_norm.weight.data[:4] = 5


@llmtrain.register("feed_forward", "stateful")
class Stateful(nn.Module):
    """It needs fp32 frequencies, has a complex and a late-filled buffer, and counts tokens over all ranks."""

    def __init__(self, config):
        super().__init__()
        self.linear = nn.utils.parametrizations.weight_norm(nn.Linear(config.dim, config.dim))
        self.frequencies = nn.Parameter(torch.linspace(0.1, 1, config.dim), requires_grad=False)
        self.register_buffer("phases", torch.polar(torch.ones(config.dim), torch.arange(config.dim).float()))
        self.register_buffer("ramp", torch.empty(config.dim), persistent=False)
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("total", torch.zeros(()))

    def reset_parameters(self):
        self.ramp.copy_(torch.linspace(0, 1, len(self.ramp)))

    def forward(self, x, mask=None, batch=None):
        assert mask is None
        if self.training:
            self.seen += batch.mask.sum()
        return self.linear(x) * (1000 * self.frequencies).cos() * (self.phases.imag + self.ramp)

    def after_step(self, sum_over_ranks, applied):
        self.total += sum_over_ranks(self.seen)
        self.seen.zero_()
        return {"seen": self.total.clone()}


def variant(name, forward=None, setup=None, kind="feed_forward"):
    """Register a layer that is one linear layer, with a `forward(layer, x)` and a constructor `setup(layer)`."""

    @llmtrain.register(kind, name)
    class Variant(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.linear, self.layer = nn.Linear(config.dim, config.dim), config.layer
            if setup:
                setup(self)

        def forward(self, x):
            return forward(self, x) if forward else self.linear(x)


variant("deep_peek", lambda self, x: self.linear(x.roll(-1, 0) if self.layer == 3 else x))
variant(
    "root_peek",
    lambda self, x: x.roll(-1, 0) * self.size.sqrt(),
    lambda self: setattr(self, "size", nn.Parameter(torch.full((32,), 0.01))),
)
variant("batch_norm", lambda self, x: F.dropout(F.batch_norm(x, None, None, training=self.training), 0.1))
variant("column_term", lambda self, x: (self.linear(x), {"size": x.square().mean(1, keepdim=True)}))
variant("python_random", lambda self, x: self.linear(x) * (random.random() + np.random.rand()))
variant("in_place", lambda self, x: self.linear(x.mul_(2)), kind="mixer")
variant("unsaved", setup=lambda self: self.register_buffer("mask", torch.rand(3), persistent=False))
variant("hooked", setup=lambda self: self.linear.weight.register_hook(torch.zeros_like))
variant("misspelt_group", setup=lambda self: setattr(self, "optimizer_groups", {"linear.wieght": "head"}))


@llmtrain.register("feed_forward", "extra_state")
class ExtraState(Deferred):
    def get_extra_state(self):
        return 1
