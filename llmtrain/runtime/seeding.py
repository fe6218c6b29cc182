"""Random numbers that depend only on a name, so that they are the same on every rank and after a resume."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import xxhash


def seed_from(key: str) -> int:
    return xxhash.xxh3_64_intdigest(key.encode())


@contextmanager
def seeded(key: str) -> Iterator[None]:
    """Seed the global CPU generators of torch, NumPy and Python for users' code, and restore them afterwards."""
    seed, states = seed_from(key), (torch.get_rng_state(), np.random.get_state(), random.getstate())
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
