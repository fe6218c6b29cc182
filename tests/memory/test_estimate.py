"""Compare the memory estimate with the CPU allocator's record of a real step, and with peaks measured on an H100."""

from functools import reduce

import pytest
import torch

from llmtrain.config.compose import compose
from llmtrain.memory.auto_batch import GIB, Machine, upper_bound
from llmtrain.memory.estimate import MemoryEstimator, simulate_forward_backward
from llmtrain.memory.tracker import HOST, PEAK, max_usage
from llmtrain.model.size import size_of, state_bytes
from llmtrain.plan.inputs import complete_config
from llmtrain.plan.planner import planned_machine
from llmtrain.runtime.fake import fake_world
from tests.helpers import CPU
from tests.plan.shapes import SHAPES, estimated_peak, real_peak, small_config


def on_h100s(overrides):
    config, *_ = complete_config(
        compose("data.train=x", "train.batch_tokens=262144", "train.steps=4", *overrides.split())
    )
    return MemoryEstimator(config, planned_machine(config))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_estimated_peak_matches_a_real_step(shape):
    config = small_config(SHAPES[shape])
    real = real_peak(CPU, config)
    assert estimated_peak(config, "cpu", torch.float32) == pytest.approx(real, rel=0.03)
    assert upper_bound(config, config.train.micro_batch_size) > 1.2 * real


def test_the_estimate_counts_the_weights_that_are_cast_once_per_step():
    config = small_config(f"{SHAPES['mostly weights']} train.micro_batch_size=1 train.precision=bf16 optim=adamw")
    assert estimated_peak(config, "cpu", torch.bfloat16) == pytest.approx(real_peak(CPU, config), rel=0.03)


@pytest.mark.parametrize(
    ("layout", "stage"),
    [
        ("model.layers=3", 3),
        ("parallel.replicate=2 parallel.tensor=2", 3),
        ("parallel.context=2 train.precision=bf16", 3),
        ("model.layers=9 train.micro_batch_size=1 train.precision=bf16", 1),
        ("model.layers=3 train.micro_batch_size=1", 2),
    ],
)
def test_the_estimated_peak_matches_one_of_eight_ranks(layout, stage, monkeypatch):
    """The tensors are real but the other ranks are fake, because the profiler misses what gloo's threads free."""
    config = small_config(f"data.seq_len=32 train.batch_tokens=1024 parallel.zero_stage={stage} {layout}")
    monkeypatch.setattr(torch.distributed, "all_to_all_single", lambda *_: None)  # The fake one needs equal splits.
    with fake_world(8) as world:
        real = real_peak(world, config)
    dtype = torch.bfloat16 if "bf16" in layout else torch.float32
    assert estimated_peak(config, "cpu", dtype, ranks=8, zero_stage=stage) == pytest.approx(real, rel=0.05)


@pytest.mark.parametrize(
    ("overrides", "size", "measured_gib"),
    [
        ("model=1b", 8, 59.8),
        ("model=3b", 1, 52.4),
        ("model=125m data.seq_len=1024 tokenizer.vocab_size=50304", 32, 13.9),
    ],
)
def test_the_estimated_peak_matches_compiled_runs_on_an_h100(overrides, size, measured_gib):
    assert on_h100s(overrides).usage("none", size)[PEAK] / GIB == pytest.approx(measured_gib, rel=0.1)


@pytest.mark.parametrize(
    ("overrides", "ranks", "mode"),
    [
        ("parallel.offload=true", 4, "full"),
        ("parallel.replicate=2 parallel.tensor=2", 8, "selective"),
        ("model.objective=span model.layers=2 model.encoder_layers=10 train.batch_tokens=256", 1, "none"),
    ],
)
def test_extrapolating_from_two_small_depths_matches_the_full_depth(overrides, ranks, mode):
    config, machine = (
        small_config(f"model.layers=10 train.batch_tokens=2048 {overrides}"),
        Machine("cuda", ranks, 0, torch.bfloat16, True),
    )
    full = reduce(max_usage, simulate_forward_backward(config, machine, mode, 2).values())
    assert MemoryEstimator(config, machine).forward_backward(mode, 2) == pytest.approx(full, rel=0.002)


def test_offloading_moves_the_state_and_the_gradients_to_the_host():
    estimator = on_h100s("model=1b model.layers=6 parallel.offload=true")
    config, usage = estimator.config, estimator.usage("full", 1)
    weights = 4 * size_of(config).parameters
    assert usage[HOST] == pytest.approx(state_bytes(config) + weights, rel=0.01)
    assert 0 < usage["weights"] < weights / 2
