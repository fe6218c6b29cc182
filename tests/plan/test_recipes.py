"""Run a step of each recipe at its real size, with fake tensors and a fake process group."""

import pytest
import torch

from llmtrain.config.compose import compose, presets
from llmtrain.config.parallel import layout_of
from llmtrain.data.sources.hub import dataset_name
from llmtrain.memory.auto_batch import rows_per_rank
from llmtrain.memory.estimate import MemoryEstimator
from llmtrain.memory.tracker import PEAK
from llmtrain.model.size import size_of
from llmtrain.parallel.mesh import make_mesh
from llmtrain.plan.inputs import complete_config
from llmtrain.plan.planner import planned_machine
from llmtrain.runtime.device import emulating_device
from llmtrain.runtime.fake import FakeTensors, fake_world
from llmtrain.step.settings import RuntimeSettings
from llmtrain.step.stepper import Stepper
from tests.helpers import random_rows

RANKS = {"125m": 1, "1b": 8, "llama3_8b": 64, "llama3_8b_long": 64, "llama3_70b": 256}


def test_every_recipe_is_covered_and_names_hub_data_and_its_nodes():
    assert set(presets("experiment")) == {"demo", *RANKS}
    for name, ranks in RANKS.items():
        config = compose(f"experiment={name}")
        assert config.slurm.ranks == ranks and config.slurm.limit_minutes
        assert all(dataset_name(source.path) for source in config.data.train.values())
    assert compose("experiment=llama3_8b_long").train.init_from == compose("experiment=llama3_8b").run.dir


@pytest.mark.parametrize(("name", "ranks"), [*RANKS.items(), ("llama3_70b", 1024)])
def test_a_recipe_fits_on_h100s_and_takes_a_full_step(name, ranks):
    mode = "selective" if name.endswith("long") else "none"
    config, steps, assumed = complete_config(compose(f"experiment={name}", f"plan.gpus={ranks}"))
    machine, rows = planned_machine(config), rows_per_rank(config, ranks)
    assert rows * layout_of(config.parallel, ranks).data_ranks * config.data.seq_len == config.train.batch_tokens
    assert not assumed and MemoryEstimator(config, machine).forward_backward(mode, 1)[PEAK] <= machine.usable

    # On fake tensors a micro-batch takes the same time at any size, so put all of the rank's rows in one.
    runtime = RuntimeSettings("", "varlen", mode, rows, torch.bfloat16, False, 1, False)
    with fake_world(ranks, rank=ranks // 3) as world, emulating_device("cuda"):
        mesh = make_mesh(config.parallel, world)
        with FakeTensors():
            stepper = Stepper(config, mesh, runtime, 1, world)
            report = stepper.step(random_rows(rows, config.data.seq_len), 1, steps)
            local_parameters = sum(
                shard.local.numel() for key, shard in stepper.tensors().items() if key.startswith("model.")
            )
    assert report["loss"].shape == report["grad_norm"].shape == ()
    shards = ranks // config.parallel.replicate
    assert local_parameters == pytest.approx(size_of(config).parameters / shards, rel=0.01)
