"""The ranks of a tensor- and context-parallel group all get the same batch, and each takes a slice of its tokens."""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llmtrain.kernels.attention.interface import Spans
from llmtrain.kernels.loss import IGNORED
from llmtrain.model import Batch, Model
from llmtrain.parallel.collectives import all_gather
from llmtrain.parallel.mesh import Mesh


def split_tokens(model: Model, mesh: Mesh) -> None:
    """The model then returns the losses of this rank's tokens, as under data parallelism, but all tokens' logits."""
    forward, logits = model.forward, model.logits
    ranks = mesh.layout.group
    rank = mesh.shard.get_rank() % ranks
    model.token_slice = rank, ranks

    def forward_on_slice(batch: Batch, logits_at: slice | Tensor | None = None) -> Any:
        if logits_at is not None:  # It may count from the end, and padding would move the end.
            logits_at = torch.arange(len(batch.tokens), device=batch.tokens.device)[logits_at]
        return forward(_slice(batch, rank, ranks), logits_at)

    def logits_of_all_tokens(hidden: Tensor, at: slice | Tensor) -> Tensor:
        return logits(all_gather(all_gather(hidden, mesh.tensor), mesh.context), at)

    model.forward, model.logits = forward_on_slice, logits_of_all_tokens  # type: ignore[method-assign]


def _slice(batch: Batch, rank: int, ranks: int) -> Batch:
    """The spans still cover all tokens, because attention sees them all. Padding is added as one more document."""
    extra = -len(batch.tokens) % ranks
    tokens, targets, positions, padding = (
        F.pad(x, (0, extra), value=filler).chunk(ranks)[rank].clone()
        for x, filler in ((batch.tokens, 0), (batch.targets, IGNORED), (batch.positions, 0), (~batch.mask, True))
    )
    spans = batch.spans
    if extra:
        offsets, longest = [0, *accumulate((*spans.query_lengths, extra))], max(spans.max_queries, extra)
        spans = Spans.of(offsets, offsets, longest, longest).to(tokens.device)
    return Batch(tokens, targets, positions, spans, padding)
