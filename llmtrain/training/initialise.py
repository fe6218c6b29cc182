"""Initial weights: a function of the seed and the parameter's name, whatever the device or the sharding."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash

from llmtrain.model.transformer import Transformer
from llmtrain.runtime.shards import Shard

BLOCK_ROWS = 256  # Each block of rows has its own seed, so a rank draws little more than it holds.
TIED_DEVIATION = 0.02


def initialise(model: Transformer, shards: Mapping[str, Shard], seed: int) -> None:
    def fill(name: str, shard: Shard) -> None:
        rows, columns = shard.shape[0], shard.shape[-1]
        if len(shard.shape) == 1:
            shard.local.fill_(1)
        elif name.endswith(("out.weight", "down.weight")):
            shard.local.zero_()  # Every block begins as the identity.
        elif name == "head":
            _draw(shard, 0.001, model.vocab_size, f"{seed} {name}")
        elif name == "embedding":
            _draw(shard, TIED_DEVIATION if model.head is None else 1.0, model.vocab_size, f"{seed} {name}")
        else:
            _draw(shard, 0.6 / columns**0.5, rows, f"{seed} {name}")

    model.rotary.fill()
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(fill, shards.keys(), shards.values()))


def _draw(shard: Shard, deviation: float, real_rows: int, key: str) -> None:
    """Fill a shard from a normal distribution. Rows beyond `real_rows` are padding, and zero."""
    shard.local.zero_()
    (top, left), (height, width) = shard.offset, shard.local.shape
    bottom = min(top + height, real_rows)
    for first in range(top - top % BLOCK_ROWS, bottom, BLOCK_ROWS):
        generator = torch.Generator().manual_seed(xxhash.xxh3_64_intdigest(f"{key} {first}".encode()))
        block = torch.randn(BLOCK_ROWS, shard.shape[1], generator=generator).mul_(deviation)
        start = max(first, top)
        stop = max(start, min(first + BLOCK_ROWS, bottom))
        shard.local[start - top : stop - top] = block[start - first : stop - first, left : left + width]
