"""What the data path hands to training."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Row:
    """Up to one context of tokens: whole documents, or parts of them, laid end to end."""

    tokens: NDArray[np.int32]  # A document's last token is the end token.
    lengths: NDArray[np.int32]  # Of each document's part, all above 0; they sum to len(tokens).
    before: int | None  # The token before tokens[0] in its document; None if tokens[0] starts one.


@dataclass(frozen=True)
class ValidationSet:
    rows: list[Row]
    text_bytes: int  # The UTF-8 bytes of the text in `rows`.
