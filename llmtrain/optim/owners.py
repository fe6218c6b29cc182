"""Gather each of a stack of sharded matrices on one rank, and send the results back."""

import math

import numpy as np
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from llmtrain.parallel.collectives import all_gather
from llmtrain.parallel.mesh import Mesh
from llmtrain.parallel.tensor import split_dimension


class Owners:
    """Replicas divide the stack among them. Within each, matrices are dealt to the ranks from rank `first` on."""

    def __init__(self, weight: Tensor, matrices: int, first: int, mesh: Mesh) -> None:
        self.matrices, self.replicas, split = matrices, mesh.replicate, split_dimension(weight)
        self.group = (mesh.shard if split is None else mesh.replica).get_group()
        # The tensor axis cuts a matrix into slabs along `dim`, and FSDP cuts each slab's rows.
        self.dim, self.slabs, self.shards = 1 + (split or 0), self.group.size() // mesh.shard.size(), mesh.shard.size()
        self.rows = len(weight) // (self.slabs if split == 0 else 1)
        self.height = math.ceil(self.rows / self.shards)  # The last ranks hold fewer rows, or none.

        self.a_replica = math.ceil(matrices / mesh.layout.replicate)
        start = self.a_replica * (0 if self.replicas is None else self.replicas.get_local_rank())
        self.ours = range(matrices)[start : start + self.a_replica]
        ranks = self.group.size()
        each, extra = divmod(len(self.ours), ranks)
        self.owned = np.roll(each + (np.arange(ranks) < extra), first).tolist()
        self.mine = [self.owned[self.group.rank()]] * ranks

    def collect(self, shards: Tensor) -> Tensor:
        """From this rank's shard of every matrix to the full matrices that it owns, which may be none."""
        padded = F.pad(shards[self.ours.start : self.ours.stop], (0, 0, 0, self.height - shards.size(1)))
        pieces = self._exchange(padded, self.owned, self.mine).unflatten(0, (self.shards, self.slabs, self.mine[0]))
        slabs: Tensor = pieces.transpose(0, 2).flatten(2, 3)[:, :, : self.rows]  # [matrices, slabs, rows, columns]
        return slabs.movedim(1, self.dim).flatten(self.dim, self.dim + 1)

    def hand_back(self, matrices: Tensor, held: int) -> Tensor:
        """The way back, to a shard of `held` rows."""
        slabs = matrices.unflatten(self.dim, (self.slabs, -1)).movedim(self.dim, 1)
        padded = F.pad(slabs, (0, 0, 0, self.shards * self.height - self.rows))
        pieces = padded.unflatten(2, (self.shards, self.height)).transpose(0, 2).flatten(0, 2)
        shards = self._exchange(pieces, self.mine, self.owned)
        if self.replicas is not None:
            shards = all_gather(F.pad(shards, (0, 0, 0, 0, 0, self.a_replica - len(shards))), self.replicas)
        return shards[: self.matrices, :held]

    def _exchange(self, pieces: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = pieces.new_empty(sum(received), *pieces.shape[1:])
        dist.all_to_all_single(result, pieces.contiguous(), received, sent, self.group)
        return result
