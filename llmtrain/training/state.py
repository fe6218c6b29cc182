"""Where a run stands, apart from its tensors. It is the same on every rank, and a checkpoint holds it as JSON."""

from pathlib import Path
from typing import Any

import msgspec

from llmtrain.checkpoint.manifest import read_manifest
from llmtrain.model.linear import Parts
from llmtrain.runs.lineage import CheckpointId
from llmtrain.step.settings import AutoSettings
from llmtrain.training.guard.state import GuardState, Position


class TrainState(msgspec.Struct):
    step: int = 0  # Steps done.
    tokens: int = 0
    position: Position | None = None
    skipped: list[int] = []  # Steps whose batch was read and whose update was left out.
    guard: GuardState = msgspec.field(default_factory=GuardState, name="history")
    milestones: list[int] = []  # Steps whose checkpoints are never pruned.
    decay_start: int | None = None  # The one of them after which the learning rate began to fall.
    amendments: int = 0  # How many changes to the data files the run has seen.
    callbacks: dict[str, str] = {}  # Each one's state as JSON text, by the name of its class.


class Saved(msgspec.Struct):
    """All that a checkpoint holds beside its tensors and its tokenizer."""

    train: TrainState
    settings: dict[str, Any]
    parts: dict[str, Parts]  # The order of rows in each fused matrix, which its shape does not show.
    fitted: AutoSettings
    run_id: str
    version: str  # Of llmtrain.
    steps: int | None = None  # The length of the run.
    history: str = ""  # The id of the one that trained this step. Empty in format 1.
    parent: CheckpointId | None = None  # The checkpoint before this one: in a branch's first, its parent run's.


def read_saved(checkpoint: Path) -> Saved:
    stored = read_manifest(checkpoint).state
    saved = msgspec.convert(stored, Saved)
    if "history" not in stored["train"]:  # From before there was a guard to doubt it.
        saved.train.guard.sound = saved.train.step
    return saved
