"""Initial weights: a function of the seed and the parameter's name, whatever the device or the sharding."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash
from torch import Tensor

from llmtrain.config.model import ModelConfig
from llmtrain.model.attention import Attention
from llmtrain.model.linear import Linear
from llmtrain.model.positions import frequencies
from llmtrain.model.transformer import Transformer
from llmtrain.runtime.shards import Shard

BLOCK_ROWS = 256  # Each block of rows has its own seed, so a rank draws little more than it holds.
SMALL = 0.02
COMMON = 0.7  # The size of the part that all embeddings share, beside their own of size 1.
LEAN = 14  # The length of a query or a key of size 64, for an input that is all this part.
REACHES = (140, 8)  # Of the first and the last KV head, in tokens.


def initialise(model: Transformer, shards: Mapping[str, Shard], seed: int) -> None:
    layers, shared = model.linears(), _shares_of_common(model)

    def fill(name: str, shard: Shard) -> None:
        if len(shard.shape) == 1:
            shard.local.fill_(0 if name.endswith("bias") else 1)
            return
        if name in layers:
            deviations = _of_layer(layers[name], model.config)
        else:
            rows = model.vocab_size if name in ("embedding", "head") else shard.shape[0]
            deviations = torch.full((rows, 1), _of_table(name.rpartition(".")[2], model.config))
        _draw(shard, deviations, f"{seed} {name}")
        if name in shared:
            _add_common(shard, shared[name])

    model.fill_buffers()
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(fill, shards.keys(), shards.values()))


def _of_layer(layer: Linear, config: ModelConfig) -> Tensor:
    """The deviation of each row of a block's matrix."""
    rows, inputs = layer.weight.shape
    deviations = torch.empty(rows, 1)
    for name, part in zip(layer.parts.names, layer.parts.grouped(deviations, -2), strict=True):
        last = name in ("out", "down")  # These write to the residual stream.
        by_scheme = {
            "recipe": 0 if last else 0.6 / inputs**0.5,  # Every block begins as the identity.
            "normal": SMALL / (2 * config.layers) ** 0.5 if last and config.norm_place == "pre" else SMALL,
            "xavier": (2 / (inputs + part.numel() / layer.experts)) ** 0.5,
        }
        part.fill_(by_scheme[config.init])
    return deviations


def _of_table(kind: str, config: ModelConfig) -> float:
    """The deviation of an embedding, the head or a router."""
    unit = config.dim**-0.5
    if kind == "router" or config.init == "xavier" or (kind == "embedding" and config.positions == "sinusoidal"):
        return float(unit)
    if config.init == "normal" or config.tie_embeddings:
        return SMALL
    return 0.001 if kind == "head" else 1.0


def _shares_of_common(model: Transformer) -> dict[str, Tensor]:
    """How much of one common direction each row of a matrix begins with.

    In the embeddings it serves every layer as a bias. Queries and keys that read it make attention begin on the last
    few tokens, which a model otherwise has to find out before it can use any context.
    """
    config = model.config
    if config.init != "recipe" or config.positions != "rope" or config.tie_embeddings:
        return {}
    leaning = _looking_back(config) / config.dim
    attentions = [name for name, module in model.named_modules() if isinstance(module, Attention)]
    return {"embedding": torch.full((model.vocab_size,), COMMON)} | {
        f"{name}.qkv.weight": leaning for name in attentions
    }


def _looking_back(config: ModelConfig) -> Tensor:
    """Rows of QKV: queries and keys that agree best, once rotated, where the key is one token before the query."""
    turn = frequencies(config.rope, config.head_dim)
    reaches = torch.logspace(math.log10(REACHES[0]), math.log10(REACHES[1]), config.kv_heads)
    used = turn * reaches[:, None] >= turn[0]  # Fast waves cancel within a few tokens, and slow ones further back.
    sizes = used * LEAN * (config.head_dim / 64 / used.sum(1, keepdim=True)).sqrt()
    query, key = torch.cat([sizes, 0 * sizes], 1), torch.cat([sizes * turn.cos(), sizes * turn.sin()], 1)
    return torch.cat([query.repeat(1, config.heads // config.kv_heads), key, 0 * key], 1).flatten().float()


def _add_common(shard: Shard, shares: Tensor) -> None:
    """The direction is +1 and -1 in turn, which a LayerNorm keeps."""
    (top, left), (height, width) = shard.offset, shard.local.shape
    shares, direction = shares[top : top + height], 1.0 - 2 * (torch.arange(left, left + width) % 2)
    shard.local[: len(shares)].addr_(shares.to(shard.local.device), direction.to(shard.local.device))


def _draw(shard: Shard, deviations: Tensor, key: str) -> None:
    """Fill a shard from a normal distribution. Rows beyond those of `deviations` are padding, and zero."""
    shard.local.zero_()
    (top, left), (height, width) = shard.offset, shard.local.shape
    bottom = min(top + height, len(deviations)) if deviations.any() else 0
    for first in range(top - top % BLOCK_ROWS, bottom, BLOCK_ROWS):
        generator = torch.Generator().manual_seed(xxhash.xxh3_64_intdigest(f"{key} {first}".encode()))
        block = torch.randn(BLOCK_ROWS, shard.shape[1], generator=generator)
        start = max(first, top)
        stop = max(start, min(first + BLOCK_ROWS, bottom))
        drawn = block[start - first : stop - first, left : left + width]
        shard.local[start - top : stop - top] = drawn * deviations[start:stop]
