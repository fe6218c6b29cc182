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
    text_bytes: int  # That the targets spell. 0 unless they are the whole text.

    @property
    def loss(self) -> float:
        return self.total / self.targets

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))

    @property
    def bits_per_byte(self) -> float | None:
        return self.total / math.log(2) / self.text_bytes if self.text_bytes else None

    def figures(self) -> dict[str, float | None]:
        rates = {"loss": self.loss, "perplexity": self.perplexity, "bits_per_byte": self.bits_per_byte}
        return rates | {"tokens": self.targets}


def evaluate(stepper: Stepper, sets: Mapping[str, ValidationSet]) -> dict[str, float]:
    """`val/loss` and `val/bits_per_byte` over all sources, and for each if there are several."""
    how = stepper.config, stepper.runtime.micro_batch_size, stepper.bos_id, stepper.world
    scores = {f"val/{name}": score(stepper.model, held, *how) for name, held in sets.items()}
    metrics = {}
    for prefix, each in ({"val": overall(scores)} | (scores if len(scores) > 1 else {})).items():
        metrics[f"{prefix}/loss"] = each.loss
        if each.bits_per_byte is not None:
            metrics[f"{prefix}/bits_per_byte"] = each.bits_per_byte
    return metrics


def score(model: Model, held: ValidationSet, config: Config, size: int, bos_id: int, world: World) -> Score:
    """In passes of at most `size` rows, of which every rank makes the same number."""
    config = replace(config, run=replace(config.run, seed=0))  # So that `masked` and `span` hide the same in every run.
    layout = layout_of(config.parallel, world.size)
    rows = held.rows[layout.data_rank(world.rank) :: layout.data_ranks]
    sums = torch.zeros(2, dtype=torch.float64, device=world.device)
    most = math.ceil(len(held.rows) / layout.data_ranks)
    size = min(size, max(1, most))
    with forward_only(model):
        for first in range(0, most, size):
            losses = model(make_batch(rows[first : first + size], size, config, bos_id).to(world.device))
            sums += torch.stack([losses.total.double(), losses.targets])
    total, targets = world.sum(sums).tolist()
    return Score(total, round(targets), held.text_bytes if config.model.objective == "causal" else 0)


def overall(scores: Mapping[str, Score]) -> Score:
    return Score._make(map(sum, zip(*scores.values(), strict=True)))
