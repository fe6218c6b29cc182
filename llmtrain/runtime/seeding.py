"""Seed random number generators from a string key, so that results are the same on every rank and after a resume."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import xxhash


def seed_from(key: str) -> int:
    return xxhash.xxh3_64_intdigest(key.encode())


def seed_everything(key: str) -> None:
    """Seed the global generators of torch (on every device), NumPy and Python."""
    torch.manual_seed(seed_from(key))
    _seed_numpy_and_python(seed_from(key))


@contextmanager
def seeded(key: str, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's CPU generator, NumPy, Python and, if it is a GPU, `device`. Restore their states afterwards."""
    seed, gpus = seed_from(key), [device.index or 0] if device and device.type == "cuda" else []
    numpy_state, python_state = np.random.get_state(), random.getstate()
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)):
            generator.manual_seed(seed)
        _seed_numpy_and_python(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def _seed_numpy_and_python(seed: int) -> None:
    np.random.seed(seed % 2**32)
    random.seed(seed)
