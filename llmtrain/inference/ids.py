"""Token ids from the user."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llmtrain.errors import UserError

Ids = Tensor | NDArray[Any] | Sequence[int] | Sequence[Sequence[int]]


def as_ids(ids: Ids, vocab_size: int) -> Tensor:
    """A checked int64 tensor on the CPU. An error's message lacks its subject, which the caller adds."""
    if isinstance(ids, str):
        raise UserError("must be token ids, not text. Get them from `model.encode(text)`.")
    try:
        array = np.asarray(ids.cpu() if isinstance(ids, Tensor) else ids)
    except (ValueError, TypeError, RuntimeError):
        raise UserError("must be integer token ids, in rows of equal length.") from None
    if array.size and array.dtype.kind not in "iu":
        raise UserError(f"must be integer token ids, not {array.dtype.name}.")
    if (unknown := array[(array < 0) | (array >= vocab_size)]).size:
        raise UserError(f"has the token id {unknown[0]}, and the model's ids are 0 to {vocab_size - 1}.")
    return torch.from_numpy(array.astype(np.int64))
