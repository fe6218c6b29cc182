"""The memory estimate, the automatic micro-batch size and the planner, with layers and losses from plug-ins."""

import json
import os
import subprocess
import sys
from functools import reduce

import pytest
import torch
from torch import nn

import llmtrain
from llmtrain.cli import main
from llmtrain.config.plugins import load_plugins
from llmtrain.memory.auto_batch import GIB, Machine, search_in_subprocess, upper_bound
from llmtrain.memory.estimate import MemoryEstimator, simulate_forward_backward
from llmtrain.memory.tracker import PEAK, max_usage
from tests.helpers import CPU, ROOT, SMALL, make_stepper, settings, take_steps
from tests.plan.shapes import estimated_peak, real_peak, small_config
from tests.plugins import layers  # noqa: F401

GPU = Machine("cuda", 1, 0, torch.bfloat16, True)
MIN_GRU, SECOND_TOKEN = ROOT / "examples/recurrent_mixer.py", ROOT / "examples/multi_token_loss.py"


@llmtrain.register("mixer", "pairwise")
class Pairwise(nn.Module):
    """It has few parameters, and a vector for every pair of tokens."""

    def __init__(self, config):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(config.dim))

    def forward(self, x):
        causal = torch.ones(len(x), len(x)).tril()[..., None]
        return ((x[:, None] * x * self.scale).tanh() * causal).sum(1)


@llmtrain.register("feed_forward", "widening")
class Widening(nn.Sequential):
    def __init__(self, config):
        width = config.dim * (config.layer + 1)
        super().__init__(nn.Linear(config.dim, width), nn.GELU(), nn.Linear(width, config.dim))


@pytest.mark.parametrize(
    "overrides",
    [
        "model.feed_forward=plain model.norm=tanh",
        "model.layer_types=[from_scratch,attention] train.losses.z_by_logits=0.1 model.name=bigram",
    ],
)
def test_the_estimated_peak_matches_a_real_step(overrides):
    config = small_config(overrides)
    assert estimated_peak(config, "cpu", torch.float32) == pytest.approx(real_peak(CPU, config), rel=0.05)


def test_the_upper_bound_holds_for_a_layer_with_quadratic_memory():
    config = small_config("model.layer_types=[pairwise] model.dim=16 model.ffn_dim=16 data.seq_len=256 vocab=300")
    assert upper_bound(config, 2) > estimated_peak(config, "cpu", torch.float32) > 2 * 2 * 256**2 * 16 * 4


@pytest.mark.parametrize(
    ("overrides", "mode"),
    [
        ("model.layer_types=[pairwise,attention] model.layers=17", "none"),
        ("model.layer_types=[pairwise,attention,attention] model.layers=21", "full"),
        ("model.feed_forward=widening model.layers=9", "none"),
    ],
)
def test_layers_that_differ_are_estimated_as_at_full_depth(overrides, mode):
    config = small_config(f"{overrides} train.batch_tokens=256")
    full = reduce(max_usage, simulate_forward_backward(config, GPU, mode, 2).values())
    assert MemoryEstimator(config, GPU).forward_backward(mode, 2) == pytest.approx(full, rel=0.002)


def test_the_subprocess_gets_plugins_from_files_and_from_imported_modules():
    plugins = f"run.plugins=[{MIN_GRU},{SECOND_TOKEN}]"
    load_plugins(settings(plugins))
    config = small_config(f"{plugins} model.layer_types=[min_gru] model.feed_forward=plain train.losses.second_token=1")
    machine = Machine("cuda", 2, GIB, torch.bfloat16, True)
    assert search_in_subprocess(config, machine).peak == MemoryEstimator(config, machine).usage("none", 2, 1)[PEAK]


SCRIPT = """
import sys
import torch.nn.functional as F
from torch import nn
import llmtrain

@llmtrain.register("feed_forward", "mine")
class Mine(nn.Linear):
    def __init__(self, config):
        super().__init__(config.dim, config.dim)

    def forward(self, x):
        return F.relu(super().forward(x))

@llmtrain.register("loss", "size")
def size(outputs):
    return outputs.hidden.square().mean(-1)

llmtrain.train(*sys.argv[1:], "model.feed_forward=mine", "train.losses.size=0.1")
"""


def test_the_subprocess_gets_plugins_from_a_script(small_run, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [
        sys.executable,
        "script.py",
        *small_run,
        f"run.dir={tmp_path}/run",
        "train.steps=1",
        "plan.memory_gib=0.01",
    ]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Memory estimate: micro-batch" in done.stdout + done.stderr


def test_a_layer_that_reads_values_trains_with_micro_batch_1_or_the_users_own(caplog):
    routed = "model.feed_forward=routed", "plan.memory_gib=0.01"
    stepper = make_stepper(settings(*routed))
    assert stepper.runtime.micro_batch_size == 1 and take_steps(stepper, [1])
    assert "cannot run on fake tensors" in caplog.text and "train.micro_batch_size" in caplog.text
    caplog.clear()
    chosen = settings(*routed, "train.micro_batch_size=4", "parallel.activation_checkpointing=none")
    assert make_stepper(chosen).runtime.micro_batch_size == 4 and not caplog.text


def test_the_planner_counts_plugins_and_refuses_one_that_reads_values(capsys):
    def plan(*overrides):
        assert (
            main(["plan", *SMALL, "plan.gpus=2", "parallel.tensor=1", "parallel.context=1", *overrides, "--json"]) == 0
        )
        return json.loads(capsys.readouterr().out)

    assert main(["plan", *SMALL, "model.feed_forward=routed"]) == 1
    assert "select built-in layers" in capsys.readouterr().err
    built_in = plan()
    custom = plan(f"run.plugins={SECOND_TOKEN}", "train.losses.second_token=1", "model.feed_forward=geglu")
    assert custom["fits"] and custom["parameters"] - built_in["parameters"] == 2 * (40 + 40 + 32)  # GeGLU's biases.
