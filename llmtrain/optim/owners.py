"""Muon's communication: gather each sharded matrix on the rank that owns it, and scatter the update back."""

import math

import numpy as np
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from llmtrain.parallel.collectives import all_gather
from llmtrain.parallel.mesh import Mesh
from llmtrain.parallel.tensor import split_dimension


class Owners:
    """The replicas split a stack of matrices. Each spreads its share evenly over its ranks, starting at `first`."""

    def __init__(self, weight: Tensor, matrices: int, first: int, mesh: Mesh) -> None:
        self.matrices, self.replicas, split = matrices, mesh.replicate, split_dimension(weight)
        self.group = (mesh.shard if split is None else mesh.replica).get_group()
        # Tensor parallelism splits a matrix into slices along `dim`, and FSDP shards each slice's rows.
        self.dim, self.slices, self.shards = 1 + (split or 0), self.group.size() // mesh.shard.size(), mesh.shard.size()
        self.rows = len(weight) // (self.slices if split == 0 else 1)
        self.shard_rows = math.ceil(self.rows / self.shards)  # The last ranks hold fewer rows, or none.

        self.per_replica = math.ceil(matrices / mesh.layout.replicate)
        start = self.per_replica * (0 if self.replicas is None else self.replicas.get_local_rank())
        self.in_replica = range(matrices)[start : start + self.per_replica]
        ranks = self.group.size()
        each, extra = divmod(len(self.in_replica), ranks)
        self.owned = np.roll(each + (np.arange(ranks) < extra), first).tolist()  # How many matrices each rank owns.
        self.from_each = [self.owned[self.group.rank()]] * ranks  # How many shards this rank gets from each rank.

    def gather(self, shards: Tensor) -> Tensor:
        """Take this rank's shard of every matrix. Return the unsharded matrices that it owns, which may be none."""
        ours = shards[self.in_replica.start : self.in_replica.stop]
        parts = self._all_to_all(F.pad(ours, (0, 0, 0, self.shard_rows - ours.size(1))), self.owned, self.from_each)
        parts = parts.unflatten(0, (self.shards, self.slices, self.from_each[0]))
        slices: Tensor = parts.transpose(0, 2).flatten(2, 3)[:, :, : self.rows]  # [matrices, slices, rows, columns]
        return slices.movedim(1, self.dim).flatten(self.dim, self.dim + 1)

    def scatter(self, matrices: Tensor, local_rows: int) -> Tensor:
        """The inverse of `gather`. This rank's shard of each matrix has `local_rows` rows."""
        slices = matrices.unflatten(self.dim, (self.slices, -1)).movedim(self.dim, 1)
        padded = F.pad(slices, (0, 0, 0, self.shards * self.shard_rows - self.rows))
        parts = padded.unflatten(2, (self.shards, self.shard_rows)).transpose(0, 2).flatten(0, 2)
        shards = self._all_to_all(parts, self.from_each, self.owned)
        if self.replicas is not None:
            shards = all_gather(F.pad(shards, (0, 0, 0, 0, 0, self.per_replica - len(shards))), self.replicas)
        return shards[: self.matrices, :local_rows]

    def _all_to_all(self, parts: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = parts.new_empty(sum(received), *parts.shape[1:])
        dist.all_to_all_single(result, parts.contiguous(), received, sent, self.group)
        return result
