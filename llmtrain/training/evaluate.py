"""Validation loss and bits per byte."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from llmtrain.config.parallel import layout_of
from llmtrain.config.schema import Config
from llmtrain.data.rows import ValidationSet
from llmtrain.model import Model
from llmtrain.objectives import make_batch
from llmtrain.parallel.sharding import forward_only
from llmtrain.runtime.world import World
from llmtrain.step.stepper import Stepper


class Score(NamedTuple):
    total: float  # The loss, summed over the targets.
    targets: int
    text_bytes: int  # The text's length in UTF-8. It is 0 for objectives that predict only some of the tokens.

    @property
    def loss(self) -> float:
        return self.total / self.targets

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))

    @property
    def bits_per_byte(self) -> float | None:
        return self.total / math.log(2) / self.text_bytes if self.text_bytes else None

    def as_dict(self) -> dict[str, float | None]:
        metrics = {"loss": self.loss, "perplexity": self.perplexity, "bits_per_byte": self.bits_per_byte}
        return metrics | {"tokens": self.targets}


def evaluate(stepper: Stepper, sets: Mapping[str, ValidationSet]) -> dict[str, float]:
    """`val/loss` and `val/bits_per_byte` over all sources, and also per source if there are several."""
    arguments = stepper.config, stepper.runtime.micro_batch_size, stepper.bos_id, stepper.world
    scores = {f"val/{name}": score(stepper.model, validation, *arguments) for name, validation in sets.items()}
    metrics = {}
    for prefix, result in ({"val": overall(scores)} | (scores if len(scores) > 1 else {})).items():
        metrics[f"{prefix}/loss"] = result.loss
        if result.bits_per_byte is not None:
            metrics[f"{prefix}/bits_per_byte"] = result.bits_per_byte
    return metrics


def score(
    model: Model, validation: ValidationSet, config: Config, micro_batch_size: int, bos_id: int, world: World
) -> Score:
    """Evaluate one validation set. Empty rows pad it, so that all ranks run the same number of micro-batches."""
    config = replace(config, run=replace(config.run, seed=0))  # So that every run masks the same tokens.
    layout = layout_of(config.parallel, world.size)
    rows = validation.rows[layout.data_rank(world.rank) :: layout.data_ranks]
    sums = torch.zeros(2, dtype=torch.float64, device=world.device)
    rows_per_rank = math.ceil(len(validation.rows) / layout.data_ranks)
    micro_batch_size = min(micro_batch_size, max(1, rows_per_rank))
    with forward_only(model):
        for start in range(0, rows_per_rank, micro_batch_size):
            losses = model(
                make_batch(rows[start : start + micro_batch_size], micro_batch_size, config, bos_id).to(world.device)
            )
            sums += torch.stack([losses.cross_entropy.double(), losses.target_count])
    total, targets = world.sum(sums).tolist()
    return Score(total, round(targets), validation.text_bytes if config.model.objective == "causal" else 0)


def overall(scores: Mapping[str, Score]) -> Score:
    return Score._make(map(sum, zip(*scores.values(), strict=True)))
