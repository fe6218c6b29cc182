"""A whole step as one CUDA graph, for models so small that launching kernels is most of the time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from llmtrain.model.batch import Batch


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: Batch
    results: dict[str, Tensor]


class CudaGraph:
    """Batches differ in shape only by their padded count of documents. Each count is run once, then recorded."""

    def __init__(self, update: Callable[[Batch], dict[str, Tensor]]) -> None:
        self.update = update
        self.seen: set[int] = set()
        self.recordings: dict[int, Recording] = {}

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        documents = len(batch.spans.queries)
        if documents not in self.seen:  # Compiling and autotuning cannot be recorded.
            self.seen.add(documents)
            self.recordings.clear()  # They hold a step's memory, and the fit leaves no room for a second.
            return self.update(batch)
        recording = self.recordings[documents] = self.recordings.get(documents) or self._record(batch)
        torch._foreach_copy_(_inputs(recording.batch), _inputs(batch))
        recording.graph.replay()
        # The next replay overwrites the recorded results.
        return dict(zip(recording.results, torch.stack(list(recording.results.values())), strict=True))

    def _record(self, batch: Batch) -> Recording:
        graph, pool = torch.cuda.CUDAGraph(), next((each.graph.pool() for each in self.recordings.values()), None)
        with torch.cuda.graph(graph, pool):
            results = self.update(batch)
        return Recording(graph, batch, results)


def _inputs(batch: Batch) -> list[Tensor]:
    return [value for value in (*vars(batch).values(), batch.spans.queries, batch.spans.keys) if torch.is_tensor(value)]
