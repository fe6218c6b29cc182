"""Choose which sampled documents to hold out, so that no source loses more than 5% of its text.

A held-out document is excluded from training wherever it occurs. So its cost to a source is the total size of its
copies in that source's scan (the chunks read at start-up; see `reading/sample.py`). The scan is an unbiased sample, so
this estimate holds even for a source with many duplicates.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmtrain.data.formats import chunks
from llmtrain.data.formats.chunks import size_of
from llmtrain.data.reading.sample import Scan

MAX_FRACTION = 0.05
MAX_FRACTION_OF_PARTIAL_SCAN = 0.04  # Leaves a margin for sampling error.
MAX_HELD_OUT_CHUNKS = 2  # The maximum size of one source's held-out set, in chunks.
MAX_DOCUMENTS = 20_000
CHARACTERS_PER_TOKEN = 4
MIN_TAIL_FRACTION = 1e-9  # Rounds up to one token.


class Choice(NamedTuple):
    indices: list[int]  # The chosen documents' indices in the sample.
    tail_fraction: float = 1.0  # The held-out fraction of the first document, taken from its end.


class _Cost(NamedTuple):
    size: int
    copies: int


@dataclass
class _Budgets:
    remaining: dict[str, float]  # The amount of text that each source can still lose.
    costs: dict[int, dict[str, _Cost]]  # Indexed by document hash, then by source name.
    # The fraction of each document that is already held out, by hash.
    held_fractions: dict[int, float] = field(default_factory=dict)

    def affordable_fraction(self, hash_: int) -> float:
        """The largest fraction of this document that fits in the budget of every source that contains it."""
        if hash_ in self.held_fractions:
            return self.held_fractions[hash_]
        return min(1.0, *(max(0.0, self.remaining[name]) / cost.size for name, cost in self.costs[hash_].items()))

    def spend(self, hash_: int, fraction: float) -> None:
        if hash_ not in self.held_fractions:
            self.held_fractions[hash_] = fraction
            for name, cost in self.costs[hash_].items():
                self.remaining[name] -= fraction * cost.size


def choose_documents(scans: dict[str, Scan], min_tokens: dict[str, int]) -> dict[str, Choice]:
    """Choose documents in hash order until each source's budget is used.

    If a source has only a few large documents, hold out the end of one of them.
    """
    candidates, size_budgets, count_budgets = {}, {}, {}
    for name, scan in scans.items():
        documents = scan.sample.documents
        long_enough = np.array([len(document) >= min_tokens[name] * CHARACTERS_PER_TOKEN for document in documents])
        eligible = np.flatnonzero(long_enough | ~long_enough.any())
        document_sizes = np.fromiter(map(size_of, documents), np.int64, len(documents))
        fraction = MAX_FRACTION if scan.complete else MAX_FRACTION_OF_PARTIAL_SCAN
        fraction *= float(scan.seen_sizes.sum() / document_sizes.sum())
        size_budgets[name] = fraction * int(document_sizes[eligible].sum())
        count_budgets[name] = max(1, int(fraction * len(eligible)))
        candidates[name] = eligible[np.unique(scan.hashes[eligible], return_index=True)[1]][:MAX_DOCUMENTS]
    hashes = np.unique(np.concatenate([scans[name].hashes[indices] for name, indices in candidates.items()]))
    budgets = _Budgets(dict(size_budgets), _costs(scans, hashes))
    # Smallest first, so that a large source cannot use up the budget of a small source that is a subset of it.
    order = sorted(scans, key=lambda name: (size_budgets[name], name))
    return {
        name: _choose_for_source(name, scans[name], candidates[name], size_budgets[name], count_budgets[name], budgets)
        for name in order
    }


def _costs(scans: dict[str, Scan], hashes: NDArray[np.uint64]) -> dict[int, dict[str, _Cost]]:
    costs: dict[int, dict[str, _Cost]] = defaultdict(dict)
    for name, scan in scans.items():
        indices = np.searchsorted(hashes, scan.seen_hashes).clip(max=len(hashes) - 1)
        matches = hashes[indices] == scan.seen_hashes
        matched_hashes, inverse, copies = np.unique(scan.seen_hashes[matches], return_inverse=True, return_counts=True)
        sizes = np.bincount(inverse, scan.seen_sizes[matches])
        for hash_, size, count in zip(matched_hashes.tolist(), sizes.tolist(), copies.tolist(), strict=True):
            costs[hash_][name] = _Cost(size, count)
    return costs


def _choose_for_source(
    name: str, scan: Scan, candidates: NDArray[np.intp], size_budget: float, count_budget: int, budgets: _Budgets
) -> Choice:
    """Take candidates in order, until they and their duplicates reach `size_budget` or `count_budget`."""
    max_size = MAX_HELD_OUT_CHUNKS * chunks.CHUNK_BYTES
    chosen: list[int] = []
    too_large: list[int] = []
    spent = copies = held_out_size = 0

    def affordable_fraction(index: int) -> float:
        fraction_that_fits = (max_size - held_out_size) / size_of(scan.sample.documents[index])
        return min(fraction_that_fits, budgets.affordable_fraction(int(scan.hashes[index])))

    def has_enough() -> bool:
        return spent >= size_budget / 2 or held_out_size >= max_size / 2

    for index in candidates.tolist():
        costs = budgets.costs[hash_ := int(scan.hashes[index])]
        if affordable_fraction(index) < 1:
            too_large.append(index)
            # Skip boilerplate, and text that another source cannot spare, as long as there are other candidates.
            if has_enough() or (costs[name].copies == len(costs) == 1 and affordable_fraction(index) > 0):
                break
        elif chosen and copies + costs[name].copies > count_budget:
            if costs[name].copies == 1 or has_enough():
                return Choice(chosen)
        else:
            budgets.spend(hash_, 1.0)
            chosen.append(index)
            spent, copies = spent + costs[name].size, copies + costs[name].copies
            held_out_size += size_of(scan.sample.documents[index])
    if has_enough() or not too_large:
        return Choice(chosen)
    # The complete documents are not enough, so add the tail of one that was too large.
    index = max(too_large, key=lambda index: affordable_fraction(index) * size_of(scan.sample.documents[index]))
    if chosen and not affordable_fraction(index):
        return Choice(chosen)
    fraction = max(affordable_fraction(index), MIN_TAIL_FRACTION)
    budgets.spend(int(scan.hashes[index]), fraction)
    return Choice([index, *chosen], fraction)
