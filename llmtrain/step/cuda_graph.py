"""A full training step as one CUDA graph, for models so small that kernel launches take most of the time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from llmtrain.model.batch import Batch


class CapturedStep(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: Batch
    results: dict[str, Tensor]


class CudaGraph:
    """One graph per batch shape. Only the padded number of documents varies. A new shape first runs uncaptured."""

    def __init__(self, update: Callable[[Batch], dict[str, Tensor]]) -> None:
        self.update = update
        self.seen: set[int] = set()
        self.graphs: dict[int, CapturedStep] = {}

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        documents = len(batch.spans.queries)
        if documents not in self.seen:  # Compiling and autotuning cannot be captured.
            self.seen.add(documents)
            self.graphs.clear()  # They reserve one step's memory, and there may be no room for a second step's.
            return self.update(batch)
        captured = self.graphs[documents] = self.graphs.get(documents) or self._capture(batch)
        torch._foreach_copy_(_inputs(captured.batch), _inputs(batch))
        captured.graph.replay()
        # The next replay overwrites the graph's outputs, so return a copy.
        return dict(zip(captured.results, torch.stack(list(captured.results.values())), strict=True))

    def _capture(self, batch: Batch) -> CapturedStep:
        graph, pool = torch.cuda.CUDAGraph(), next((each.graph.pool() for each in self.graphs.values()), None)
        with torch.cuda.graph(graph, pool):
            results = self.update(batch)
        return CapturedStep(graph, batch, results)


def _inputs(batch: Batch) -> list[Tensor]:
    return [value for value in (*vars(batch).values(), batch.spans.queries, batch.spans.keys) if torch.is_tensor(value)]
