"""Give each of a stack of row-sharded matrices whole to one rank, and send the results back."""

import math
from collections.abc import Callable

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


def on_whole_matrices(
    function: Callable[[Tensor], Tensor], shards: Tensor, rows: int, group: dist.ProcessGroup | None
) -> Tensor:
    """Apply `function` to [matrices, rows, columns], of which this rank holds `shards`, by two all-to-alls."""
    if group is None:
        return function(shards)
    ranks, (matrices, held, columns) = group.size(), shards.shape
    height = math.ceil(rows / ranks)  # FSDP's chunks: the last ranks hold fewer rows, or none.
    owned = [len(range(rank, matrices, ranks)) for rank in range(ranks)]
    mine = owned[group.rank()]

    padded = F.pad(shards, (0, 0, 0, height - held))
    received = padded.new_empty(ranks * mine, height, columns)
    dist.all_to_all_single(received, padded, [mine] * ranks, owned, group)
    if mine:
        whole = received.unflatten(0, (ranks, mine)).transpose(0, 1).flatten(1, 2)[:, :rows]
        result = F.pad(function(whole), (0, 0, 0, ranks * height - rows))
        received = result.unflatten(1, (ranks, height)).transpose(0, 1).flatten(0, 1).contiguous()
    dist.all_to_all_single(padded, received, owned, [mine] * ranks, group)
    return padded[:, :held]
