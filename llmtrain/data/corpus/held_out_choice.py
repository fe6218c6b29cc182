"""Choose which sampled documents to hold out, so that no source loses more than 5% of its text.

A held-out document is excluded from training wherever it occurs. So its cost to a source is the size of all its
duplicates in that source's scan. The scan is an unbiased sample, so this works however repetitive the source is.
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
MAX_HELD_OUT_CHUNKS = 2  # The maximum size of one source's held-out set.
MAX_DOCUMENTS = 20_000
CHARACTERS_PER_TOKEN = 4
MIN_TAIL_FRACTION = 1e-9  # Rounds up to one token.


class Choice(NamedTuple):
    indices: list[int]  # The chosen documents' indices in the sample.
    tail_fraction: float = 1.0  # How much of the first of them is held out, from its end.


class _Cost(NamedTuple):
    size: int
    copies: int


@dataclass
class _Budgets:
    remaining: dict[str, float]  # By source: how much more text it can lose.
    costs: dict[int, dict[str, _Cost]]  # By a document's hash, then by source.
    # By hash: the fraction of the document that is already held out.
    held: dict[int, float] = field(default_factory=dict)

    def affordable(self, hash_: int) -> float:
        """The largest fraction of this document that fits in the budget of every source that contains it."""
        if hash_ in self.held:
            return self.held[hash_]
        return min(1.0, *(max(0.0, self.remaining[name]) / cost.size for name, cost in self.costs[hash_].items()))

    def spend(self, hash_: int, fraction: float) -> None:
        if hash_ not in self.held:
            self.held[hash_] = fraction
            for name, cost in self.costs[hash_].items():
                self.remaining[name] -= fraction * cost.size


def choose_documents(scans: dict[str, Scan], min_tokens: dict[str, int]) -> dict[str, Choice]:
    """Choose the lowest-hash documents that fit. If there are only a few large documents, choose the tail of one."""
    candidates, sizes, counts = {}, {}, {}
    for name, scan in scans.items():
        documents = scan.sample.documents
        long_enough = np.array([len(each) >= min_tokens[name] * CHARACTERS_PER_TOKEN for each in documents])
        eligible = np.flatnonzero(long_enough | ~long_enough.any())
        sampled = np.fromiter(map(size_of, documents), np.int64, len(documents))
        fraction = MAX_FRACTION if scan.complete else MAX_FRACTION_OF_PARTIAL_SCAN
        fraction *= float(scan.seen_sizes.sum() / sampled.sum())
        sizes[name], counts[name] = fraction * int(sampled[eligible].sum()), max(1, int(fraction * len(eligible)))
        candidates[name] = eligible[np.unique(scan.hashes[eligible], return_index=True)[1]][:MAX_DOCUMENTS]
    hashes = np.unique(np.concatenate([scans[name].hashes[indices] for name, indices in candidates.items()]))
    budgets = _Budgets(dict(sizes), _costs(scans, hashes))
    # Smallest first, so that a large source cannot use up the budget of a small source that is a subset of it.
    order = sorted(scans, key=lambda name: (sizes[name], name))
    return {
        name: _choose_for_source(name, scans[name], candidates[name], sizes[name], counts[name], budgets)
        for name in order
    }


def _costs(scans: dict[str, Scan], hashes: NDArray[np.uint64]) -> dict[int, dict[str, _Cost]]:
    costs: dict[int, dict[str, _Cost]] = defaultdict(dict)
    for name, scan in scans.items():
        indices = np.searchsorted(hashes, scan.seen_hashes).clip(max=len(hashes) - 1)
        matches = hashes[indices] == scan.seen_hashes
        found, inverse, copies = np.unique(scan.seen_hashes[matches], return_inverse=True, return_counts=True)
        sizes = np.bincount(inverse, scan.seen_sizes[matches])
        for hash_, size, count in zip(found.tolist(), sizes.tolist(), copies.tolist(), strict=True):
            costs[hash_][name] = _Cost(size, count)
    return costs


def _choose_for_source(
    name: str, scan: Scan, candidates: NDArray[np.intp], size: float, count: int, budgets: _Budgets
) -> Choice:
    """Take candidates in order, until they and their duplicates add up to `size` or to `count` documents."""
    max_size = MAX_HELD_OUT_CHUNKS * chunks.CHUNK_BYTES
    taken: list[int] = []
    too_large: list[int] = []
    spent = copies = own_size = 0

    def affordable(index: int) -> float:
        room = (max_size - own_size) / size_of(scan.sample.documents[index])
        return min(room, budgets.affordable(int(scan.hashes[index])))

    def enough() -> bool:
        return spent >= size / 2 or own_size >= max_size / 2

    for index in candidates.tolist():
        costs = budgets.costs[hash_ := int(scan.hashes[index])]
        if affordable(index) < 1:
            too_large.append(index)
            # Skip boilerplate, and text that another source cannot spare, as long as there are other candidates.
            if enough() or (costs[name].copies == len(costs) == 1 and affordable(index) > 0):
                break
        elif taken and copies + costs[name].copies > count:
            if costs[name].copies == 1 or enough():
                return Choice(taken)
        else:
            budgets.spend(hash_, 1.0)
            taken.append(index)
            spent, copies = spent + costs[name].size, copies + costs[name].copies
            own_size += size_of(scan.sample.documents[index])
    if enough() or not too_large:
        return Choice(taken)
    # The complete documents are not enough, so add the tail of one that was too large.
    index = max(too_large, key=lambda index: affordable(index) * size_of(scan.sample.documents[index]))
    if taken and not affordable(index):
        return Choice(taken)
    fraction = max(affordable(index), MIN_TAIL_FRACTION)
    budgets.spend(int(scan.hashes[index]), fraction)
    return Choice([index, *taken], fraction)
