"""The types that the data pipeline hands to training."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Row:
    """One sequence of at most `seq_len` tokens: documents, or parts of documents, concatenated."""

    tokens: NDArray[np.int32]  # Each document ends with the EOS token.
    # The length of each document in this row. All are positive, and they sum to len(tokens).
    lengths: NDArray[np.int32]
    before: int | None  # If the row starts in the middle of a document, the token before tokens[0].


@dataclass(frozen=True)
class ValidationSet:
    rows: list[Row]
    text_bytes: int  # The size in UTF-8 of the text in `rows`.
