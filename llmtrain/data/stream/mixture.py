"""Which source gives the next row. Rows are all full, so shares of rows are shares of tokens."""

import heapq


class Mixture:
    def __init__(self, shares: dict[str, float], drawn: dict[str, int]) -> None:
        """`drawn` counts each source's rows since the shares were last set."""
        self.shares = shares
        self.drawn = {name: drawn.get(name, 0) for name, share in shares.items() if share}
        self._due = sorted(self._next_turn(name) for name in self.drawn)

    def draw(self) -> str:
        name = self._due[0][1]
        self.drawn[name] += 1
        heapq.heapreplace(self._due, self._next_turn(name))
        return name

    def _next_turn(self, name: str) -> tuple[float, str]:
        """A source's turns are evenly spaced, so its share holds over any stretch."""
        return (self.drawn[name] + 0.5) / self.shares[name], name
