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
    """Assigns each matrix in a stack to the rank that will orthogonalise it, its owner.

    The matrices are first divided among the data-parallel replicas. Each replica then spreads its share evenly over its
    ranks, starting at rank `first_owner`.
    """

    def __init__(self, weight: Tensor, num_matrices: int, first_owner: int, mesh: Mesh) -> None:
        self.num_matrices, self.replicas, split = num_matrices, mesh.replicate, split_dimension(weight)
        self.group = (mesh.shard if split is None else mesh.replica).get_group()
        # Tensor parallelism splits a matrix into slices along `dim`, and FSDP shards each slice's rows.
        self.dim = 1 + (split or 0)
        self.num_slices, self.num_shards = self.group.size() // mesh.shard.size(), mesh.shard.size()
        self.rows = len(weight) // (self.num_slices if split == 0 else 1)
        self.shard_rows = math.ceil(self.rows / self.num_shards)  # The last ranks hold fewer rows, or none.

        self.per_replica = math.ceil(num_matrices / mesh.layout.replicate)
        start = self.per_replica * (0 if self.replicas is None else self.replicas.get_local_rank())
        self.in_replica = range(num_matrices)[start : start + self.per_replica]
        num_ranks = self.group.size()
        per_rank, remainder = divmod(len(self.in_replica), num_ranks)
        # The number of matrices that each rank owns.
        self.owned = np.roll(per_rank + (np.arange(num_ranks) < remainder), first_owner).tolist()
        self.shards_per_peer = [self.owned[self.group.rank()]] * num_ranks  # One for each matrix that this rank owns.

    def gather(self, shards: Tensor) -> Tensor:
        """Given this rank's shard of every matrix, return the full matrices that this rank owns (possibly none)."""
        replica_shards = shards[self.in_replica.start : self.in_replica.stop]
        parts = self._all_to_all(
            F.pad(replica_shards, (0, 0, 0, self.shard_rows - replica_shards.size(1))), self.owned, self.shards_per_peer
        )
        parts = parts.unflatten(0, (self.num_shards, self.num_slices, self.shards_per_peer[0]))
        slices: Tensor = parts.transpose(0, 2).flatten(2, 3)[:, :, : self.rows]  # [matrices, slices, rows, columns]
        return slices.movedim(1, self.dim).flatten(self.dim, self.dim + 1)

    def scatter(self, matrices: Tensor, local_rows: int) -> Tensor:
        """The inverse of `gather`. This rank's shard of each matrix has `local_rows` rows."""
        slices = matrices.unflatten(self.dim, (self.num_slices, -1)).movedim(self.dim, 1)
        padded = F.pad(slices, (0, 0, 0, self.num_shards * self.shard_rows - self.rows))
        parts = padded.unflatten(2, (self.num_shards, self.shard_rows)).transpose(0, 2).flatten(0, 2)
        shards = self._all_to_all(parts, self.shards_per_peer, self.owned)
        if self.replicas is not None:
            shards = all_gather(F.pad(shards, (0, 0, 0, 0, 0, self.per_replica - len(shards))), self.replicas)
        return shards[: self.num_matrices, :local_rows]

    def _all_to_all(self, parts: Tensor, send_counts: list[int], receive_counts: list[int]) -> Tensor:
        result = parts.new_empty(sum(receive_counts), *parts.shape[1:])
        dist.all_to_all_single(result, parts.contiguous(), receive_counts, send_counts, self.group)
        return result
