"""Split a batch's tokens among the ranks of a tensor- and context-parallel group, which all get the same batch."""

from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from llmtrain.kernels.attention.interface import Spans
from llmtrain.kernels.loss import IGNORED
from llmtrain.model import Batch, Model, TokenShift
from llmtrain.parallel.collectives import all_gather
from llmtrain.parallel.mesh import Mesh


def split_tokens(model: Model, mesh: Mesh) -> None:
    """Make the model run on this rank's slice of each batch. Losses cover that slice, and logits cover all tokens."""
    forward, logits = model.forward, model.logits
    ranks = mesh.layout.group
    rank = mesh.shard.get_rank() % ranks
    model.token_slice = rank, ranks

    in_blocks = {module for block in model.all_blocks() for module in block.modules()}
    for module in model.modules():
        if isinstance(module, TokenShift):
            # Inside a block, a colwise layer has already gathered the tokens of the tensor-parallel ranks.
            axes = [axis for axis in (None if module in in_blocks else mesh.tensor, mesh.context) if axis is not None]
            module.fetch_preceding = partial(_preceding_rows, axes) if axes else None

    def forward_on_slice(batch: Batch, logits_at: slice | Tensor | None = None) -> Any:
        if logits_at is not None:  # Resolve negative indices before padding changes the length.
            logits_at = torch.arange(len(batch.tokens), device=batch.tokens.device)[logits_at]
        return forward(_slice(batch, rank, ranks), logits_at)

    def logits_of_all_tokens(hidden: Tensor, at: slice | Tensor) -> Tensor:
        return logits(all_gather(all_gather(hidden, mesh.tensor), mesh.context), at)

    model.forward, model.logits = forward_on_slice, logits_of_all_tokens  # type: ignore[method-assign]


def _preceding_rows(axes: list[DeviceMesh], x: Tensor, count: int) -> Tensor:
    """The last `count` rows of the slices before this rank's. `axes` split the tokens, innermost first."""
    tails, slices_before, slices = x[-count:], 0, 1
    rows_per_slice = len(tails)
    for axis in axes:
        tails = all_gather(tails, axis)
        slices_before, slices = slices_before + slices * axis.get_local_rank(), slices * axis.size()
    return F.pad(tails, (0, 0, count, 0))[slices_before * rows_per_slice :][:count]


def _slice(batch: Batch, rank: int, ranks: int) -> Batch:
    """Return this rank's slice of the batch, padded with one more document if the tokens do not divide evenly.

    The spans still cover all tokens, because attention sees them all.
    """
    num_padding = -len(batch.tokens) % ranks
    tokens, targets, positions, padding = (
        F.pad(x, (0, num_padding), value=filler).chunk(ranks)[rank].clone()
        for x, filler in ((batch.tokens, 0), (batch.targets, IGNORED), (batch.positions, 0), (~batch.mask, True))
    )
    spans = batch.spans
    if num_padding:
        offsets, longest = [0, *accumulate((*spans.query_lengths, num_padding))], max(spans.max_queries, num_padding)
        spans = Spans.of(offsets, offsets, longest, longest).to(tokens.device)
    return Batch(tokens, targets, positions, spans, padding)
