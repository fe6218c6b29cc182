"""Validation loss and bits per byte."""

import math
from collections.abc import Mapping

import torch

from llmtrain.data.rows import ValidationSet
from llmtrain.parallel.sharding import forward_only
from llmtrain.training.step import Stepper


def evaluate(stepper: Stepper, sets: Mapping[str, ValidationSet]) -> dict[str, float]:
    """`val/loss` and `val/bits_per_byte` over all sources, and for each if there are several."""
    sums = {f"val/{name}": (*_summed_loss(stepper, held), held.text_bytes) for name, held in sets.items()}
    overall = {"val": tuple(sum(column) for column in zip(*sums.values(), strict=True))}
    metrics = {}
    for prefix, (loss, targets, text_bytes) in (overall | sums if len(sums) > 1 else overall).items():
        metrics[f"{prefix}/loss"] = loss / targets
        if text_bytes:
            metrics[f"{prefix}/bits_per_byte"] = loss / math.log(2) / text_bytes
    return metrics


def _summed_loss(stepper: Stepper, held: ValidationSet) -> list[float]:
    world = stepper.world
    passes = math.ceil(len(held.rows) / world.size / stepper.choices.micro_batch_size)
    sums = torch.zeros(2, dtype=torch.float64, device=world.device)
    with forward_only(stepper.model):
        for batch in stepper.batches(held.rows[world.rank :: world.size], passes):
            losses = stepper.model(batch)
            sums += torch.stack([losses.total.double(), losses.targets])
    return world.sum(sums).tolist()
