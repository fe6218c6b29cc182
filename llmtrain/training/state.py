"""Where a run stands, apart from its tensors. It is the same on every rank, and a checkpoint holds it as JSON."""

from typing import Any

import msgspec

from llmtrain.model.linear import Parts
from llmtrain.training.choices import Fitted


class TrainState(msgspec.Struct):
    step: int = 0  # Steps done.
    tokens: int = 0
    position: dict[str, Any] | None = None  # Of the data stream.
    skipped: list[int] = []  # Steps whose batch was read and whose update was left out.


class Saved(msgspec.Struct):
    """All that a checkpoint holds beside its tensors and its tokenizer."""

    train: TrainState
    settings: dict[str, Any]
    parts: dict[str, Parts]  # The order of rows in each fused matrix, which its shape does not show.
    fitted: Fitted
    run_id: str
    version: str  # Of llmtrain.
