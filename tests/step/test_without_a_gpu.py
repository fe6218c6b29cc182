"""The GPU path at full size on meta tensors, which have no values, so any host sync raises."""

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from llmtrain.config.compose import compose
from llmtrain.config.parallel import ParallelConfig
from llmtrain.parallel.mesh import make_mesh
from llmtrain.runtime.world import World
from llmtrain.step.settings import RuntimeSettings
from llmtrain.step.stepper import Stepper
from tests.helpers import derived, random_rows


def two_micro_batches(checkpointing):
    return RuntimeSettings(
        "", "varlen", checkpointing, 1, torch.bfloat16, compile=False, accumulation_steps=2, cuda_graphs=False
    )


def llama3(layers):
    config = compose("data.train=x", "model=llama3_8b", f"model.layers={layers}", "train.steps=9")
    return derived(config, 128256, 10**13)


@pytest.mark.parametrize("checkpointing", ["none", "selective", "full"])
def test_a_step_with_torchs_varlen_kernel_never_reads_a_value(checkpointing):
    runtime = two_micro_batches(checkpointing)
    stepper = Stepper(llama3(2), None, runtime, 1, World(torch.device("meta")))
    report = stepper.step(random_rows(2, 4096), 1, 9)
    assert all(value.is_meta and value.shape == () for value in report.values())


def test_a_step_on_fake_tensors_as_one_of_64_ranks():
    dist.init_process_group("fake", store=FakeStore(), rank=9, world_size=64)
    try:
        world = World(torch.device("cpu"), 9, 64, dist.group.WORLD)
        mesh = make_mesh(ParallelConfig(replicate=8), world)
        with FakeTensorMode(allow_non_fake_inputs=True):
            stepper = Stepper(llama3(2), mesh, two_micro_batches("full"), 1, world)
            stepper.step(random_rows(2, 4096), 1, 9)
            shard = stepper.tensors()["optim.blocks.0.feed_forward.gate_up.weight.momentum"]
        assert (shard.local.shape, shard.offset) == ((2 * 14336 // 8, 4096), (2 * 14336 // 8, 0))
    finally:
        dist.destroy_process_group()
