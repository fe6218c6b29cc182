"""The embedding, the output layer and the loss, with the vocabulary sharded over the tensor-parallel ranks."""

import math
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from llmtrain.kernels import loss
from llmtrain.model import Model
from llmtrain.model.linear import embedding_lookup
from llmtrain.model.precision import without_autocast
from llmtrain.parallel.collectives import all_gather, all_reduce, reduce_scatter


def split_vocabulary(model: Model, axis: DeviceMesh) -> None:
    """Replace `embed_tokens`, `logits` and `cross_entropy`. The embedding and the head must already be sharded."""
    rows_per_rank = math.ceil(len(model.embedding) / axis.size())  # The last rank may hold fewer.
    first_id = axis.get_local_rank() * rows_per_rank

    def head() -> Tensor:
        return cast(DTensor, model.output_matrix()).to_local()

    def embed_tokens(tokens: Tensor) -> Tensor:
        table = cast(DTensor, model.embedding).to_local()
        rows, is_local = _local_rows(all_gather(tokens, axis) - first_id, table)
        return reduce_scatter(embedding_lookup(table, rows).to(model.dtype) * is_local[:, None], axis)

    def logits(hidden: Tensor, at: slice | Tensor) -> Tensor:
        local = head().to(hidden.dtype) @ hidden[at].T  # `split_tokens` has already gathered `hidden`.
        return all_gather(F.pad(local, (0, 0, 0, rows_per_rank - len(local))), axis)[: model.vocab_size].T.float()

    def cross_entropy(hidden: Tensor, targets: Tensor, z_weight: float = 0.0) -> loss.CrossEntropy:
        hidden, targets = all_gather(hidden, axis), all_gather(targets, axis)
        compiled = torch.is_grad_enabled() and model.loss_kernel is not chunk_cross_entropy
        chunk = loss.chunk_tokens(len(hidden), rows_per_rank, hidden.device, compiled)
        kernel = partial(model.loss_kernel, first_id=first_id, axis=axis)
        with without_autocast(hidden.device):
            return loss.linear_cross_entropy(hidden, head(), targets, model.vocab_size, kernel, chunk, z_weight)

    model.embed_tokens, model.logits, model.cross_entropy = embed_tokens, logits, cross_entropy  # type: ignore[method-assign]
    model.loss_kernel = chunk_cross_entropy


def chunk_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    vocab_size: int,
    train: bool,
    z_weight: float,
    first_id: int,
    axis: DeviceMesh,
) -> tuple[Tensor, ...]:
    """`loss.chunk_cross_entropy` for this rank's rows of the vocabulary. The ranks exchange three numbers per token.

    The sums and the gradient of `hidden` are partial: they add up to the true values over the ranks.
    """
    mask = (targets != loss.IGNORED)[:, None]
    targets, is_local = _local_rows(targets[:, None] - first_id, weight)
    logits = loss.without_padding((hidden @ weight.T).float(), vocab_size - first_id)
    max_logit = all_reduce(logits.amax(-1, keepdim=True), "max", axis)
    exps, local_logit = (logits - max_logit).exp(), logits.gather(-1, targets) - max_logit
    local_terms = torch.cat([exps.sum(-1, keepdim=True), torch.where(is_local, local_logit, 0)], dim=-1)
    sum_exp, target_logit = all_reduce(local_terms, "sum", axis).chunk(2, dim=-1)
    sums = loss.chunk_sums(sum_exp, target_logit, max_logit, mask, z_weight) / axis.size()
    if not train:
        return (sums,)
    exps, local_exp = loss.with_z_loss(exps, local_logit.exp(), sum_exp, max_logit, z_weight)
    return sums, *loss.gradients(hidden, weight, exps, targets, local_exp - sum_exp * is_local, mask / sum_exp)


def _local_rows(rows: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row indices, with 0 for rows on other ranks, and a mask that is True for this rank's rows."""
    is_local = (rows >= 0) & (rows < len(table))
    return rows * is_local, is_local
