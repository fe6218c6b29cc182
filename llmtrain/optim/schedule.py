"""Schedules as closed forms of the step, so that a resume has no schedule state to lose. Steps count from 1."""

import math

from llmtrain.config.schema import OptimConfig

FIRST_MOMENTUM = 0.85
MOMENTUM_WARMUP_STEPS = 300


def lr_multiplier(optim: OptimConfig, step: int, steps: int) -> float:
    """The fraction of the peak learning rate at a step. The decay would reach its end one step after the last."""
    if optim.schedule == "cosine":
        progress = max(0, step - 1 - optim.warmup_steps) / max(1, steps - optim.warmup_steps)
        left = (1 + math.cos(math.pi * progress)) / 2
    else:
        left = min(1.0, (steps - step + 1) / max(1.0, optim.decay_fraction * steps))
    warmed = min(1.0, step / max(1, optim.warmup_steps))
    return warmed * (optim.final_lr_fraction + (1 - optim.final_lr_fraction) * left)


def momentum(optim: OptimConfig, step: int) -> float:
    first = min(FIRST_MOMENTUM, optim.momentum)
    return first + (optim.momentum - first) * min(1.0, step / MOMENTUM_WARMUP_STEPS)
