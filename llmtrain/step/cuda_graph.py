"""Capture a training step, or its parts, in CUDA graphs, so that the GPU does not wait for kernel launches."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from llmtrain.model.batch import Batch

Scalars = dict[str, Tensor]  # All of one dtype.
Inputs = TypeVar("Inputs", Batch, Scalars)


class CapturedCall(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    results: Scalars


class CudaGraphs:
    """Runs functions as CUDA graphs, with one graph per function and input shape.

    Batches differ in shape only by their padded number of documents. The graphs share one memory pool, and may be
    replayed in any order. So a function must not keep a new tensor for a later call. It may only return results and
    modify existing tensors in place.
    """

    def __init__(self) -> None:
        self.seen: set[Hashable] = set()
        self.graphs: dict[Hashable, CapturedCall] = {}

    def __call__(self, function: Callable[[Inputs], Scalars], inputs: Inputs) -> Scalars:
        tensors: list[Tensor] = _tensors(inputs)
        key = function, *(tensor.shape for tensor in tensors)
        # Run the first call without a graph, because compilation and autotuning cannot be captured.
        if key not in self.seen:
            self.seen.add(key)
            self.graphs.clear()  # The graphs reserve a step's memory, which this call may need.
            return function(inputs)
        captured = self.graphs[key] = self.graphs.get(key) or self._capture(function, inputs)
        torch._foreach_copy_(captured.inputs, tensors)
        captured.graph.replay()
        # The next replay overwrites the graph's outputs, so return a copy.
        return dict(zip(captured.results, torch.stack(list(captured.results.values())), strict=True))

    def _capture(self, function: Callable[[Inputs], Scalars], inputs: Inputs) -> CapturedCall:
        graph, pool = torch.cuda.CUDAGraph(), next((each.graph.pool() for each in self.graphs.values()), None)
        # In the default mode, a CUDA call from another thread, such as a background save's, would abort the capture.
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            results = function(inputs)
        return CapturedCall(graph, _tensors(inputs), results)


def _tensors(inputs: Batch | Scalars) -> list[Tensor]:
    if isinstance(inputs, dict):
        return list(inputs.values())
    return [each for each in (*vars(inputs).values(), inputs.spans.queries, inputs.spans.keys) if torch.is_tensor(each)]
