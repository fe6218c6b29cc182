"""Learning rate and momentum schedules. They are functions of the step (counted from 1), with no state to save."""

import math

from llmtrain.config.schema import OptimConfig

INITIAL_MOMENTUM = 0.85
MOMENTUM_WARMUP_STEPS = 300


def lr_multiplier(optim: OptimConfig, step: int, steps: int) -> float:
    """The fraction of the peak learning rate at `step`. The decay reaches its final value at step `steps + 1`."""
    if optim.schedule == "cosine":
        progress = max(0, step - 1 - optim.warmup_steps) / max(1, steps - optim.warmup_steps)
        decay = (1 + math.cos(math.pi * progress)) / 2
    else:
        decay = min(1.0, (steps - step + 1) / max(1.0, optim.decay_fraction * steps))
    warmup = min(1.0, step / max(1, optim.warmup_steps))
    return warmup * (optim.final_lr_fraction + (1 - optim.final_lr_fraction) * decay)


def momentum(optim: OptimConfig, step: int) -> float:
    initial = min(INITIAL_MOMENTUM, optim.momentum)
    return initial + (optim.momentum - initial) * min(1.0, step / MOMENTUM_WARMUP_STEPS)
