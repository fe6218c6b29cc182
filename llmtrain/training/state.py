"""The training state other than tensors. It is the same on every rank, and checkpoints store it as JSON."""

from pathlib import Path
from typing import Any

import msgspec

from llmtrain.checkpoint.manifest import read_manifest
from llmtrain.model.linear import Parts
from llmtrain.runs import format1
from llmtrain.runs.lineage import CheckpointId
from llmtrain.step.settings import AutoSettings
from llmtrain.training.guard.state import DataPosition, GuardState


class TrainState(msgspec.Struct):
    step: int = 0  # The number of completed steps.
    tokens: int = 0
    position: DataPosition | None = None
    skipped: list[int] = []  # Steps whose batch was read but whose update was skipped.
    guard: GuardState = msgspec.field(default_factory=GuardState, name="history")
    milestones: list[int] = []  # Steps whose checkpoints are never pruned.
    decay_start: int | None = None  # The milestone after which the learning rate began to decay.
    amendments: int = 0  # The number of changes to the data files so far.
    callbacks: dict[str, str] = {}  # Each callback's state as JSON text, by class name.


class Saved(msgspec.Struct):
    """Everything in a checkpoint except its tensors and its tokenizer."""

    train: TrainState
    settings: dict[str, Any]
    parts: dict[str, Parts]  # How each fused matrix, such as QKV, is split into parts by rows.
    fitted: AutoSettings  # The runtime settings that were chosen automatically.
    run_id: str
    version: str  # The llmtrain version.
    steps: int | None = None  # The length of the run.
    history: str = ""  # The id of the history (see `runs.lineage`) that trained this step.
    parent: CheckpointId | None = None  # The previous checkpoint, which for a branch may be in the parent run.


def read_saved(checkpoint: Path) -> Saved:
    return msgspec.convert(format1.migrate_state(read_manifest(checkpoint).state), Saved)
