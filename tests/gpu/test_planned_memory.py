"""What `llmtrain plan` works out with no GPU, against `max_memory_allocated` on one."""

import pytest
import torch

from llmtrain.runtime.world import World
from tests.helpers import make_stepper, on_ranks, take_steps
from tests.plan.shapes import SHAPES, planned_peak, real_peak, shaped

pytestmark = pytest.mark.gpu

GPU = World(torch.device("cuda", 0))
FAST = "train.precision=bf16 train.compile=true model.heads=8 model.kv_heads=4"


def measured(_, config):
    return real_peak(GPU, config)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_planned_peak_is_within_a_tenth_of_the_real_one(shape):
    config = shaped(f"{SHAPES[shape]} {FAST}", scale=16)
    assert planned_peak(config, "cuda", torch.bfloat16) == pytest.approx(on_ranks(1, measured, config), rel=0.1)


def within(_, config, gib):
    torch.cuda.set_per_process_memory_fraction(gib * 2**30 / torch.cuda.mem_get_info()[1])
    stepper = make_stepper(config, GPU)
    take_steps(stepper, [1, 2])
    return stepper.runtime.accumulation_steps


def test_the_fit_keeps_within_a_limit_that_torch_enforces():
    config = shaped(f"{FAST} model.layers=8 train.batch_tokens=4096 train.micro_batch_size=null", scale=16)
    assert on_ranks(1, within, config, 6) > 1
