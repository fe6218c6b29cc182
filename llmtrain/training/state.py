"""Where a run stands, apart from its tensors. It is the same on every rank, and a checkpoint holds it as JSON."""

from typing import Any

import msgspec


class TrainState(msgspec.Struct):
    step: int = 0  # Steps done.
    tokens: int = 0
    position: dict[str, Any] | None = None  # Of the data stream.
    skipped: list[int] = []  # Steps whose batch was read and whose update was left out.
