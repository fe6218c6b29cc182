"""Compare the memory estimate with `max_memory_allocated` on a GPU."""

import pytest
import torch

from llmtrain.runtime.world import World
from tests.helpers import make_stepper, on_ranks, take_steps
from tests.plan.shapes import SHAPES, estimated_peak, real_peak, small_config

pytestmark = pytest.mark.gpu

GPU = World(torch.device("cuda", 0))
FAST = "train.precision=bf16 train.compile=true model.heads=8 model.kv_heads=4"


def measured(_, config):
    return real_peak(GPU, config)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_estimated_peak_is_within_10_percent_of_the_real_one(shape):
    config = small_config(f"{SHAPES[shape]} {FAST}", scale=16)
    assert estimated_peak(config, "cuda", torch.bfloat16) == pytest.approx(on_ranks(1, measured, config), rel=0.1)


def accumulation_steps_within(_, config, gib):
    torch.cuda.set_per_process_memory_fraction(gib * 2**30 / torch.cuda.mem_get_info()[1])
    stepper = make_stepper(config, GPU)
    take_steps(stepper, [1, 2])
    return stepper.runtime.accumulation_steps


def test_the_automatic_micro_batch_stays_within_a_limit_that_torch_enforces():
    config = small_config(f"{FAST} model.layers=8 train.batch_tokens=4096 train.micro_batch_size=null", scale=16)
    assert on_ranks(1, accumulation_steps_within, config, 6) > 1
