"""Full-size models and GPUs, simulated with fake tensors."""

from collections import Counter

import pytest
import torch

from llmtrain.config.compose import compose
from llmtrain.optim.optimizer import Optimizer
from llmtrain.parallel.mesh import make_mesh
from llmtrain.runtime.device import emulating_device
from llmtrain.runtime.fake import FakeTensors, fake_world
from llmtrain.runtime.shards import local
from llmtrain.step.build import build
from llmtrain.step.settings import RuntimeSettings
from llmtrain.step.stepper import Stepper
from tests.helpers import CPU, derived, settings
from tests.parallel.axes import parallel

RUNTIME = RuntimeSettings(
    "", "varlen", "full", 1, torch.bfloat16, compile=False, accumulation_steps=1, cuda_graphs=False
)


def test_llama_70b_takes_a_step_under_all_axes_at_once():
    layout = parallel(replicate=2, context=4, tensor=8, offload=True, fp8=True)
    config = compose("data.train=x", "model=llama3_70b", "model.layers=2", "data.seq_len=16384", *layout)
    config = derived(config, 128256, 10**13)
    with fake_world(1024, rank=700) as world, emulating_device("cuda"):  # So FP8 calls the real operator.
        mesh = make_mesh(config.parallel, world)
        with FakeTensors():
            stepper = Stepper(config, mesh, RUNTIME, 1, world)
            stepper.step([], 1, 9)
            shards = stepper.tensors()
    # In the second replica, this is rank 23 of the 64 that shard, and tensor rank 4.
    gate_up, down = (shards[f"optim.blocks.0.feed_forward.{name}.weight.momentum"] for name in ("gate_up", "down"))
    assert (gate_up.local.shape, gate_up.offset) == ((112, 8192), (4 * 7168 + 23 * 112, 0))
    assert (down.local.shape, down.offset) == ((128, 3584), (23 * 128, 4 * 3584))
    # Each replica has one of the two matrices of each shape, and all four have their own owner.
    [stacks] = stepper.optimizer.muon.rounds
    assert Counter(rank for stack in stacks for rank, n in enumerate(stack.owners.owned) if n) == Counter(range(4))


@pytest.mark.parametrize("optim", ["muon", "adamw"])
def test_an_offloaded_update_never_mixes_devices(optim):
    """Fake tensors raise on mixed devices, as real ones do. "lazy" stands in for CUDA, which a CPU build lacks."""
    config, device = settings(f"optim={optim}"), torch.device("lazy", 0)
    with FakeTensors():
        model = build(config, None, RUNTIME, CPU.device)
        optimizer = Optimizer(model, config.optim, None, device, offload=True)
        for weight in model.parameters():
            weight.grad = torch.empty_like(weight)
        norm = optimizer.squared_gradient_norm()
        optimizer.step(norm, norm, norm)
        assert norm.device == optimizer.squared_norms().device == device
    assert {name for name, shard in optimizer.state().items() if not shard.local.is_cpu} == {"updates"}
    assert all(local(weight).is_cpu for weight in model.parameters())
