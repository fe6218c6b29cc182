"""Helpers to train one small model on the same global batches under any parallel layout."""

import math
from functools import cache

import torch

from llmtrain.config.parallel import ParallelConfig, layout_of
from llmtrain.parallel.mesh import make_mesh
from llmtrain.step.settings import RuntimeSettings
from llmtrain.step.stepper import Stepper
from tests.helpers import random_rows, settings

# Grouped heads, tied embeddings and an odd vocabulary. No matrix starts at zero, so the first step tests them all.
MODEL = ("model.heads=8", "model.kv_heads=2", "model.ffn_dim=64", "model.tie_embeddings=true", "model.init=xavier")
VOCAB = 131  # Padded to 256, so that the last of three or four tensor ranks holds nothing but padding.
ROWS, ACCUMULATION_STEPS = 7, 2


def parallel(**axes):
    return tuple(f"parallel.{key}={value}" for key, value in axes.items())


@cache
def shared_mesh(layout, world):
    """Cached, because every process group has threads that poll until the process ends."""
    return make_mesh(layout.applied_to(ParallelConfig()), world)


def stepper_for(world, *overrides):
    config = settings(*MODEL, "optim.clip=0.05", *overrides, vocab_size=VOCAB)
    layout = layout_of(config.parallel, world.size, config.model)
    size = math.ceil(ROWS / layout.data_ranks / ACCUMULATION_STEPS)
    checkpointing = config.parallel.activation_checkpointing.replace("auto", "none")
    dtype = torch.bfloat16 if config.train.precision == "bf16" else torch.float32
    stage = 3 if config.parallel.zero_stage == "auto" else config.parallel.zero_stage
    runtime = RuntimeSettings(
        "", "blocked", checkpointing, size, dtype, config.train.compile, ACCUMULATION_STEPS, False, zero_stage=stage
    )
    return Stepper(config, shared_mesh(layout, world), runtime, 1, world)


def my_rows(stepper, seed):
    layout = layout_of(stepper.config.parallel, stepper.world.size)
    rows = random_rows(ROWS, stepper.config.data.seq_len, seed, VOCAB)
    return rows[layout.data_rank(stepper.world.rank) :: layout.data_ranks]


def reports(stepper, steps=(1, 2, 3)):
    taken = [stepper.step(my_rows(stepper, step), step, 10) for step in steps]
    return [{name: value.item() for name, value in report.items()} for report in taken]
