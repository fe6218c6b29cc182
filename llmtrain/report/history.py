"""A run's metrics, thinned to what a screen can show."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

POINTS = 2000
ROWS_AT_ONCE = 10_000

Values = NDArray[np.float64]


@dataclass(frozen=True)
class Table:
    """The rows that have one set of keys. A value that was not finite is NaN."""

    keys: tuple[str, ...]
    rows: Values

    def __getitem__(self, key: str) -> Values:
        return self.rows[:, self.keys.index(key)]


class History:
    def __init__(self, rows: Iterable[dict[str, Any]]) -> None:
        """Rows become arrays a few at a time: a million dictionaries would take gigabytes."""
        parts: dict[tuple[str, ...], list[Values]] = defaultdict(list)
        remaining = iter(rows)
        while some := list(itertools.islice(remaining, ROWS_AT_ONCE)):
            for keys, alike in itertools.groupby(some, tuple):
                parts[keys].append(np.array([list(row.values()) for row in alike], np.float64))
        self.tables = [Table(keys, np.concatenate(arrays)) for keys, arrays in parts.items()]
        self.keys = list(dict.fromkeys(key for table in self.tables for key in table.keys))

    def columns(self, *keys: str) -> Values:
        """[2 + keys, rows]: step, tokens and these keys, of the rows that have them all, in order of step."""
        return _joined([(table, keys) for table in self.tables], len(keys))

    def spans(self, key: str) -> Values:
        """[4, rows]: step, tokens, and the mean and maximum since the row before, else the row's own value twice."""
        summary = f"{key}_mean", f"{key}_max"
        columns = _joined([(table, summary if summary[0] in table.keys else (key, key)) for table in self.tables], 2)
        return columns[:, np.isfinite(columns[2])]

    def curve(self, key: str) -> dict[str, list[float]]:
        """Neighbours are merged into their mean and their range, so that no spike is lost."""
        steps, tokens, means, highs = self.spans(key)
        bounds = np.unique(np.linspace(0, len(means), POINTS + 1).astype(int))
        starts, counts = bounds[:-1], np.diff(bounds)
        curve = {
            "step": steps[bounds[1:] - 1].astype(int).tolist(),
            "tokens": tokens[bounds[1:] - 1].astype(int).tolist(),
            "mean": rounded(np.add.reduceat(means, starts) / counts),
        }
        if len(means) > POINTS or (highs > means).any():
            curve["low"] = rounded(np.minimum.reduceat(means, starts))
            curve["high"] = rounded(np.maximum.reduceat(highs, starts))
        return curve


def _joined(choices: list[tuple[Table, tuple[str, ...]]], count: int) -> Values:
    """Step, tokens and `count` keys from each table that has the keys chosen for it, in order of step."""
    wanted = [(table, ("step", "tokens", *keys)) for table, keys in choices]
    found = [np.stack([table[key] for key in keys]) for table, keys in wanted if set(keys) <= set(table.keys)]
    columns = np.concatenate([np.empty((2 + count, 0)), *found], axis=1)
    return columns[:, np.argsort(columns[0], kind="stable")]


def rounded(values: Values) -> list[float]:
    return [float(f"{value:.5g}") for value in values]
