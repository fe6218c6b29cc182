"""The logic that needs no GPU. tests/gpu checks that a replay gives the same bits."""

import weakref
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from llmtrain.kernels.attention.interface import Spans
from llmtrain.model import DotProductAttention
from llmtrain.model.batch import Batch
from llmtrain.step.cuda_graph import CudaGraphs
from llmtrain.step.stepper import Stepper
from llmtrain.training.auto_settings import choose_runtime_settings
from tests.helpers import CPU, assert_same_bits, settings, take_steps, whole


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
    monkeypatch.setattr(torch.cuda, "graph", lambda _, pool, **__: nullcontext(calls.append(f"capture, pool {pool}")))
    replay, tokens = CudaGraphs(), torch.arange(4)

    def step(*ends):
        calls.clear()
        replay(update, Batch(tokens, tokens, tokens, Spans.of(ends, ends, 4, 4)))
        return calls

    assert step(0, 4) == [0]
    assert step(0, 4) == ["capture, pool None", 1, "replay"]
    assert step(0, 2, 4) == [0]
    assert step(0, 4) == ["capture, pool None", 1, "replay"]
    assert step(0, 2, 4) == ["capture, pool shared", 2, "replay"]
    assert step(0, 4) == ["replay"]


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it replays operators on the memory that they used during capture, and runs no other Python."""

    captures = 0

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "A capture cannot read a value."
        kwargs = kwargs or {}
        if operator.namespace == "profiler" or operator.is_view:
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:
            self.overwritten += [(each, each.clone()) for each in tensors_in(args, kwargs)]
        results = operator(*args, **kwargs)
        self.calls.append((operator, *tree_map_only(torch.Tensor, lambda each: each.data, (args, kwargs, results))))
        return results

    @contextmanager
    def capture(self, *_, **__):
        RecordedGraph.captures += 1
        with self:
            yield
        for tensor, before in reversed(self.overwritten):  # A capture computes nothing.
            if 0 not in tensor.stride():
                tensor.data.copy_(before)

    def pool(self):
        return None

    def replay(self):
        for operator, args, kwargs, results in self.calls:
            for old, new in zip(tensors_in(results), tensors_in(operator(*args, **kwargs)), strict=True):
                old.copy_(new)


def tensors_in(*values):
    return [each for each in tree_leaves(values) if torch.is_tensor(each)]


def masked_attention(q, k, v, spans, **_):
    """Like a fused backend, it reads the documents' offsets only on the device."""
    documents = torch.bucketize(torch.arange(len(q)), spans.queries, right=True)
    mask = (documents[:, None] == documents).tril()
    return F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), mask, enable_gqa=True).transpose(
        0, 1
    )


@pytest.mark.parametrize(("rows", "precision"), [(2, "fp32"), (3, "bf16"), (12, "fp32")])
def test_replays_give_the_same_bits_and_more_micro_batches_need_no_more_graphs(monkeypatch, rows, precision):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "graph", RecordedGraph.capture)
    config = settings(f"train.batch_tokens={32 * rows}", "train.micro_batch_size=2", f"train.precision={precision}")
    runtime = choose_runtime_settings(config, 10, CPU)
    replayed, launched = (Stepper(config, None, replace(runtime, cuda_graphs=on), 1, CPU) for on in (True, False))
    for module in (*replayed.model.modules(), *launched.model.modules()):
        if isinstance(module, DotProductAttention):
            module.backend = masked_attention
    steps = [1, 2, 3, 1, 2, 3]
    assert take_steps(replayed, steps) == take_steps(launched, steps)
    captures = RecordedGraph.captures
    assert take_steps(replayed, [1, 2, 3]) == take_steps(launched, [1, 2, 3])
    assert_same_bits(whole(replayed.tensors(), CPU), whole(launched.tensors(), CPU))
    # The offsets are padded to 8, 16 or 32 here, and the optimizer step may have its own graph.
    assert RecordedGraph.captures == captures and 1 <= len(replayed.cuda_graph.graphs) <= 4
