"""Each recipe's whole step at its real size, on fake tensors, with the other ranks imagined."""

import pytest
import torch

from llmtrain.config.compose import compose, presets
from llmtrain.config.parallel import layout_of
from llmtrain.data.sources.hub import dataset_name
from llmtrain.memory.auto_batch import rows_per_group
from llmtrain.memory.estimate import MemoryEstimator
from llmtrain.memory.tracker import PEAK
from llmtrain.model.size import size_of
from llmtrain.parallel.mesh import make_mesh
from llmtrain.plan.estimate import machine_of
from llmtrain.plan.inputs import complete
from llmtrain.runtime.device import emulating_device
from llmtrain.runtime.fake import FakeTensors, fake_world
from llmtrain.step.settings import RuntimeSettings
from llmtrain.step.stepper import Stepper
from tests.helpers import random_rows

RANKS = {"125m": 1, "1b": 8, "llama3_8b": 64, "llama3_8b_long": 64, "llama3_70b": 256}


def test_every_recipe_is_here_and_names_hub_data_and_its_nodes():
    assert set(presets("experiment")) == {"demo", *RANKS}
    for name, ranks in RANKS.items():
        config = compose(f"experiment={name}")
        assert config.slurm.ranks == ranks and config.slurm.limit_minutes
        assert all(dataset_name(source.path) for source in config.data.train.values())
    assert compose("experiment=llama3_8b_long").train.init_from == compose("experiment=llama3_8b").run.dir


@pytest.mark.parametrize(("name", "ranks"), [*RANKS.items(), ("llama3_70b", 1024)])
def test_a_recipe_fits_on_h100s_and_takes_a_whole_step(name, ranks):
    recomputation = "selective" if name.endswith("long") else "none"
    config, steps, assumed = complete(compose(f"experiment={name}", f"plan.gpus={ranks}"))
    machine, rows = machine_of(config), rows_per_group(config, ranks)
    assert rows * layout_of(config.parallel, ranks).data_ranks * config.data.seq_len == config.train.batch_tokens
    assert not assumed and MemoryEstimator(config, machine).passes(recomputation, 1)[PEAK] <= machine.usable

    # Fake tensors take time by the pass and not by its size, so all of the rank's rows go in one.
    runtime = RuntimeSettings("", "varlen", recomputation, rows, torch.bfloat16, False, 1, False)
    with fake_world(ranks, rank=ranks // 3) as world, emulating_device("cuda"):
        mesh = make_mesh(config.parallel, world)
        with FakeTensors():
            stepper = Stepper(config, mesh, runtime, 1, world)
            report = stepper.step(random_rows(rows, config.data.seq_len), 1, steps)
            held = sum(shard.local.numel() for key, shard in stepper.tensors().items() if key.startswith("model."))
    assert report["loss"].shape == report["grad_norm"].shape == ()
    shards = ranks // config.parallel.replicate
    assert held == pytest.approx(size_of(config).parameters / shards, rel=0.01)
