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
    """Replace the model's three methods that touch the vocabulary. Its embedding and head must already be sharded."""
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
    top = all_reduce(logits.amax(-1, keepdim=True), "max", axis)
    exps, local_logit = (logits - top).exp(), logits.gather(-1, targets) - top
    both = torch.cat([exps.sum(-1, keepdim=True), torch.where(is_local, local_logit, 0)], dim=-1)
    total, target_logit = all_reduce(both, "sum", axis).chunk(2, dim=-1)
    sums = loss.chunk_sums(total, target_logit, top, mask, z_weight) / axis.size()
    if not train:
        return (sums,)
    exps, local_exp = loss.with_z_loss(exps, local_logit.exp(), total, top, z_weight)
    return sums, *loss.gradients(hidden, weight, exps, targets, local_exp - total * is_local, mask / total)


def _local_rows(rows: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """The row indices, with 0 in place of those that are on another rank, and a mask of those that are on this one."""
    is_local = (rows >= 0) & (rows < len(table))
    return rows * is_local, is_local
