"""Planned memory against the allocator's own record of a real step, and against real GPUs' figures."""

from functools import reduce

import pytest
import torch

from llmtrain.config.compose import compose
from llmtrain.memory.auto_batch import GIB, Machine, generous_bound
from llmtrain.memory.estimate import MemoryEstimator, record_passes
from llmtrain.memory.tracker import HOST, PEAK, most
from llmtrain.model.size import size_of, state_bytes
from llmtrain.plan.estimate import machine_of
from llmtrain.plan.inputs import complete
from llmtrain.runtime.fake import fake_world
from tests.helpers import CPU
from tests.plan.shapes import SHAPES, planned_peak, real_peak, shaped


def on_h100s(overrides):
    config, *_ = complete(compose("data.train=x", "train.batch_tokens=262144", "train.steps=4", *overrides.split()))
    return MemoryEstimator(config, machine_of(config))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_planned_peak_is_that_of_a_real_step(shape):
    config = shaped(SHAPES[shape])
    real = real_peak(CPU, config)
    assert planned_peak(config, "cpu", torch.float32) == pytest.approx(real, rel=0.03)
    assert generous_bound(config, config.train.micro_batch_size) > 1.2 * real


@pytest.mark.parametrize(
    "layout", ["model.layers=3", "parallel.replicate=2 parallel.tensor=2", "parallel.context=2 train.precision=bf16"]
)
def test_and_as_one_of_eight_ranks(layout, monkeypatch):
    """The tensors are real and the other ranks are not, since the profiler misses what gloo's threads free."""
    config = shaped(f"data.seq_len=32 train.batch_tokens=1024 {layout}")
    monkeypatch.setattr(torch.distributed, "all_to_all_single", lambda *_: None)  # The fake one needs even parts.
    with fake_world(8) as world:
        real = real_peak(world, config)
    dtype = torch.bfloat16 if "bf16" in layout else torch.float32
    assert planned_peak(config, "cpu", dtype, ranks=8) == pytest.approx(real, rel=0.05)


@pytest.mark.parametrize(
    ("overrides", "size", "measured_gib"),
    [
        ("model=1b", 8, 59.8),
        ("model=3b", 1, 52.4),
        ("model=125m data.seq_len=1024 tokenizer.vocab_size=50304", 32, 13.9),
    ],
)
def test_the_planned_peak_is_what_an_h100_showed_when_compiled(overrides, size, measured_gib):
    assert on_h100s(overrides).usage("none", size)[PEAK] / GIB == pytest.approx(measured_gib, rel=0.1)


@pytest.mark.parametrize(
    ("overrides", "ranks", "recomputation"),
    [
        ("parallel.offload=true", 4, "full"),
        ("parallel.replicate=2 parallel.tensor=2", 8, "selective"),
        ("model.objective=span model.layers=2 model.encoder_layers=10 train.batch_tokens=256", 1, "none"),
    ],
)
def test_two_small_depths_give_what_the_whole_depth_does(overrides, ranks, recomputation):
    config, machine = (
        shaped(f"model.layers=10 train.batch_tokens=2048 {overrides}"),
        Machine("cuda", ranks, 0, torch.bfloat16, True),
    )
    whole = reduce(most, record_passes(config, machine, recomputation, 2).values())
    assert MemoryEstimator(config, machine).passes(recomputation, 2) == pytest.approx(whole, rel=0.002)


def test_offloading_moves_the_state_and_the_gradients_to_the_host():
    rehearsal = on_h100s("model=1b model.layers=6 parallel.offload=true")
    config, usage = rehearsal.config, rehearsal.usage("full", 1)
    weights = 4 * size_of(config).parameters
    assert usage[HOST] == pytest.approx(state_bytes(config) + weights, rel=0.01)
    assert 0 < usage["weights"] < weights / 2
