"""The ranks of a tensor and context group are given the same batch, and each takes one stretch of its tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llmtrain.kernels.attention.interface import Spans
from llmtrain.kernels.loss import IGNORED
from llmtrain.model.batch import Batch
from llmtrain.model.transformer import Transformer
from llmtrain.parallel.collectives import gather
from llmtrain.parallel.mesh import Mesh


def divide_tokens(model: Transformer, mesh: Mesh) -> None:
    """The model then returns the losses of this rank's tokens, as it does under any other axis, or whole logits."""
    forward, logits = model.forward, model.logits
    ranks = mesh.layout.group
    rank = mesh.shard.get_rank() % ranks

    def on_my_tokens(batch: Batch, logits_at: slice | Tensor | None = None) -> Any:
        if logits_at is not None:  # It may count from the end, which padding moves.
            logits_at = torch.arange(len(batch.tokens), device=batch.tokens.device)[logits_at]
        return forward(_stretch(batch, rank, ranks), logits_at)

    def of_all_tokens(x: Tensor, at: slice | Tensor) -> Tensor:
        return logits(gather(gather(x, mesh.tensor), mesh.context), at)

    model.forward, model.logits = on_my_tokens, of_all_tokens  # type: ignore[method-assign]


def _stretch(batch: Batch, rank: int, ranks: int) -> Batch:
    """The spans stay whole, because attention sees all tokens. Any padding is one more document."""
    padding = -len(batch.tokens) % ranks
    tokens, targets, positions = (
        F.pad(x, (0, padding), value=filler).chunk(ranks)[rank].clone()
        for x, filler in ((batch.tokens, 0), (batch.targets, IGNORED), (batch.positions, 0))
    )
    spans = _with_document(batch.spans, padding, len(tokens) * ranks) if padding else batch.spans
    return Batch(tokens, targets, positions, spans)  # All are scored, since any of them may have a target.


def _with_document(spans: Spans, length: int, end: int) -> Spans:
    a, b, c, d = (F.pad(x, (0, 1), value=end) for x in (spans.queries, spans.keys, spans.host_queries, spans.host_keys))
    return Spans(a, b, max(spans.max_queries, length), max(spans.max_keys, length), c, d)
