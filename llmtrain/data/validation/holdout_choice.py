"""Choose which sampled documents to hold out, so that no source loses more than its share.

A held-out document is kept out of training wherever it occurs. So it costs each source the size of all its copies in
that source's scan, which is a fair sample of the source however repetitive that is.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmtrain.data.formats import chunks
from llmtrain.data.formats.chunks import size_of
from llmtrain.data.validation.sample import Scan

MAX_SHARE = 0.05
MAX_SHARE_OF_PARTIAL_SCAN = 0.04  # With room for sampling error.
MAX_CHUNKS = 2  # The size of one source's held-out set.
MAX_DOCUMENTS = 20_000
CHARACTERS_PER_TOKEN = 4
LEAST_TAIL_SHARE = 1e-9  # One token.


class Choice(NamedTuple):
    indices: list[int]  # Into the sample.
    tail_share: float = 1.0  # Of the first of them.


class _Cost(NamedTuple):
    size: int
    copies: int


@dataclass
class _Budgets:
    left: dict[str, float]  # By source.
    costs: dict[int, dict[str, _Cost]]  # By a document's hash, then by source.
    held: dict[int, float] = field(default_factory=dict)  # The share that is held out, by hash.

    def affordable(self, hash_: int) -> float:
        """The share of a document that every source with a copy can spare."""
        if hash_ in self.held:
            return self.held[hash_]
        return min(1.0, *(max(0.0, self.left[name]) / cost.size for name, cost in self.costs[hash_].items()))

    def spend(self, hash_: int, share: float) -> None:
        if hash_ not in self.held:
            self.held[hash_] = share
            for name, cost in self.costs[hash_].items():
                self.left[name] -= share * cost.size


def choose(scans: dict[str, Scan], min_tokens: dict[str, int]) -> dict[str, Choice]:
    """The lowest-hash documents that fit; where documents are few and large, the end of one."""
    candidates, sizes, counts = {}, {}, {}
    for name, scan in scans.items():
        documents = scan.sample.documents
        long_enough = np.array([len(each) >= min_tokens[name] * CHARACTERS_PER_TOKEN for each in documents])
        eligible = np.flatnonzero(long_enough | ~long_enough.any())
        sampled = np.fromiter(map(size_of, documents), np.int64, len(documents))
        share = MAX_SHARE if scan.complete else MAX_SHARE_OF_PARTIAL_SCAN
        share *= float(scan.seen_sizes.sum() / sampled.sum())
        sizes[name], counts[name] = share * int(sampled[eligible].sum()), max(1, int(share * len(eligible)))
        candidates[name] = eligible[np.unique(scan.hashes[eligible], return_index=True)[1]][:MAX_DOCUMENTS]
    hashes = np.unique(np.concatenate([scans[name].hashes[indices] for name, indices in candidates.items()]))
    budgets = _Budgets(dict(sizes), _costs(scans, hashes))
    # The smallest first, so that a large source does not spend the budget of one that it contains.
    order = sorted(scans, key=lambda name: (sizes[name], name))
    return {name: _take(name, scans[name], candidates[name], sizes[name], counts[name], budgets) for name in order}


def _costs(scans: dict[str, Scan], hashes: NDArray[np.uint64]) -> dict[int, dict[str, _Cost]]:
    costs: dict[int, dict[str, _Cost]] = defaultdict(dict)
    for name, scan in scans.items():
        places = np.searchsorted(hashes, scan.seen_hashes).clip(max=len(hashes) - 1)
        matches = hashes[places] == scan.seen_hashes
        found, inverse, copies = np.unique(scan.seen_hashes[matches], return_inverse=True, return_counts=True)
        sizes = np.bincount(inverse, scan.seen_sizes[matches])
        for hash_, size, count in zip(found.tolist(), sizes.tolist(), copies.tolist(), strict=True):
            costs[hash_][name] = _Cost(size, count)
    return costs


def _take(name: str, scan: Scan, candidates: NDArray[np.intp], size: float, count: int, budgets: _Budgets) -> Choice:
    most = MAX_CHUNKS * chunks.CHUNK_BYTES
    taken: list[int] = []
    too_large: list[int] = []
    spent = copies = own_size = 0

    def affordable(index: int) -> float:
        room = (most - own_size) / size_of(scan.sample.documents[index])
        return min(room, budgets.affordable(int(scan.hashes[index])))

    def enough() -> bool:
        return spent >= size / 2 or own_size >= most / 2

    for index in candidates.tolist():
        costs = budgets.costs[hash_ := int(scan.hashes[index])]
        if affordable(index) < 1:
            too_large.append(index)
            # Boilerplate, or text that another source cannot spare, is skipped while there is other text.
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
    index = max(too_large, key=lambda index: affordable(index) * size_of(scan.sample.documents[index]))
    if taken and not affordable(index):
        return Choice(taken)
    share = max(affordable(index), LEAST_TAIL_SHARE)
    budgets.spend(int(scan.hashes[index]), share)
    return Choice([index, *taken], share)
