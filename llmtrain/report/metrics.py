"""Hold a run's metrics as arrays, and downsample them for plotting."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_POINTS = 2000
ROWS_PER_CHUNK = 10_000

Keys = tuple[str, ...]
Values = NDArray[np.float64]


class Metrics:
    def __init__(self, rows: Iterable[dict[str, Any]]) -> None:
        chunks: dict[Keys, list[Values]] = defaultdict(list)
        remaining = iter(rows)
        while chunk := list(itertools.islice(remaining, ROWS_PER_CHUNK)):  # A million dicts would take gigabytes.
            for keys, similar_rows in itertools.groupby(chunk, tuple):
                chunks[keys].append(np.array([list(row.values()) for row in similar_rows], np.float64))
        # One [rows, keys] table for each set of keys that were logged together. A non-finite value is NaN.
        self.tables = {keys: np.concatenate(arrays) for keys, arrays in chunks.items()}
        self.keys = list(dict.fromkeys(itertools.chain(*self.tables)))

    def columns(self, *keys: str) -> Values:
        """Return the step, the token count and each metric as [2 + keys, rows]. Rows that lack a key are left out."""
        return self._select(lambda _: keys)

    def mean_and_max(self, key: str) -> Values:
        """Return the step, the token count, and the metric's mean and maximum as [4, rows].

        If a row has no mean and maximum, the metric's value is used for both.
        """
        columns = self._select(lambda logged: (f"{key}_mean", f"{key}_max") if f"{key}_mean" in logged else (key, key))
        return columns[:, np.isfinite(columns[2])]

    def curve(self, key: str) -> dict[str, list[float]]:
        """Downsample a metric into bins. Each bin keeps its mean, minimum and maximum, so that no spike is lost."""
        steps, tokens, means, highs = self.mean_and_max(key)
        bounds = np.unique(np.linspace(0, len(means), MAX_POINTS + 1).astype(int))
        starts, counts = bounds[:-1], np.diff(bounds)
        curve = {
            "step": steps[bounds[1:] - 1].astype(int).tolist(),
            "tokens": tokens[bounds[1:] - 1].astype(int).tolist(),
            "mean": rounded(np.add.reduceat(means, starts) / counts),
        }
        if len(means) > MAX_POINTS or (highs > means).any():
            curve["low"] = rounded(np.minimum.reduceat(means, starts))
            curve["high"] = rounded(np.maximum.reduceat(highs, starts))
        return curve

    def _select(self, choose_keys: Callable[[Keys], Keys]) -> Values:
        """Join the step, the tokens and the chosen keys of each table that has them, sorted by step."""
        parts = [np.empty((2 + len(choose_keys(())), 0))]
        for logged, table in self.tables.items():
            if set(keys := ("step", "tokens", *choose_keys(logged))) <= set(logged):
                parts.append(table[:, [logged.index(key) for key in keys]].T)
        columns = np.concatenate(parts, axis=1)
        return columns[:, np.argsort(columns[0], kind="stable")]


def rounded(values: Values) -> list[float]:
    return [float(f"{value:.5g}") for value in values]
