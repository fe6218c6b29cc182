"""Choose the source of each row. All rows are full, so a source's share of the rows is also its share of the tokens."""

import heapq


class Mixture:
    def __init__(self, shares: dict[str, float], drawn: dict[str, int]) -> None:
        """`drawn` is the number of rows that each source has supplied since the shares last changed."""
        self.shares = shares
        self.drawn = {name: drawn.get(name, 0) for name, share in shares.items() if share}
        self._queue = sorted(self._next_turn(name) for name in self.drawn)

    def draw(self) -> str:
        name = self._queue[0][1]
        self.drawn[name] += 1
        heapq.heapreplace(self._queue, self._next_turn(name))
        return name

    def _next_turn(self, name: str) -> tuple[float, str]:
        """The source's priority queue key. Its rows are evenly spaced, so every part of the run has the right mix."""
        return (self.drawn[name] + 0.5) / self.shares[name], name
