"""The logic that needs no GPU. tests/gpu checks that a replay gives the same bits."""

import weakref
from contextlib import nullcontext

import torch

from llmtrain.kernels.attention.interface import Spans
from llmtrain.model.batch import Batch
from llmtrain.step.cuda_graph import CudaGraph


def test_captured_graphs_are_freed_before_an_uncaptured_step(monkeypatch):
    graphs, calls = weakref.WeakSet(), []

    class Graph:
        def __init__(self):
            graphs.add(self)

        def pool(self):
            return "shared"

        def replay(self):
            calls.append("replay")

    def update(_):
        calls.append(len(graphs))
        return {"loss": torch.zeros(())}

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda _, pool: nullcontext(calls.append(f"capture, pool {pool}")))
    replay, tokens = CudaGraph(update), torch.arange(4)

    def step(*ends):
        calls.clear()
        replay(Batch(tokens, tokens, tokens, Spans.of(ends, ends, 4, 4)))
        return calls

    assert step(0, 4) == [0]
    assert step(0, 4) == ["capture, pool None", 1, "replay"]
    assert step(0, 2, 4) == [0]
    assert step(0, 4) == ["capture, pool None", 1, "replay"]
    assert step(0, 2, 4) == ["capture, pool shared", 2, "replay"]
    assert step(0, 4) == ["replay"]
