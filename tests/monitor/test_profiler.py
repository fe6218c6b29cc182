import gzip
import json
import logging

import pytest
import torch
from torch.profiler import record_function

from llmtrain.config.compose import compose
from llmtrain.config.monitoring import ProfileConfig
from llmtrain.errors import UserError
from llmtrain.monitor.breakdown import category_of
from llmtrain.monitor.profiler import Profiler
from llmtrain.runtime import phase
from llmtrain.runtime.world import World
from tests.helpers import CPU, column, run


def test_the_memory_summary_has_the_tensors_alive_at_the_peak(tmp_path):
    before, x = torch.ones(9000), torch.ones(1000)
    with Profiler(ProfileConfig(3), tmp_path, range(1, 5), CPU).profiling(3), record_function("forward"):
        del before
        x.exp()  # Freed at once.
        held = [x.sin(), x.sin(), x.cos()]
        del held
        x.tanh()
    stem = tmp_path / "profile/step-00000003-rank-00000"
    assert json.loads(stem.with_suffix(".memory.json").read_text()) == {"aten::sin": 8000, "aten::cos": 4000}
    trace = json.loads(gzip.decompress(stem.with_suffix(".trace.json.gz").read_bytes()))
    assert {"forward", "aten::tanh"} <= {event["name"] for event in trace["traceEvents"]}


@pytest.mark.parametrize(
    ("name", "category"),
    [
        ("aten::addmm_", "matmuls"),
        ("llmtrain::grouped_product", "matmuls"),
        ("nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", "matmuls"),
        ("void cutlass::device_kernel<flash::FlashAttnFwdSm90>", "attention"),
        ("ncclDevKernel_AllGather_RING_LL", "communication"),
        ("aten::silu", "other operators"),
    ],
)
def test_operators_are_sorted_into_categories(name, category):
    assert category_of(name) == category


def test_unreachable_steps_and_an_unwritable_folder_only_warn(tmp_path, caplog):
    (tmp_path / "profile").touch()
    with caplog.at_level(logging.WARNING), Profiler(ProfileConfig([20]), tmp_path, range(1, 5), CPU).profiling(20):
        torch.ones(1)
    assert "takes steps 1 to 4" in caplog.text
    assert "Cannot write the profile of step 20" in caplog.text


def test_a_rank_that_is_not_profiled_also_gets_the_longer_timeout(tmp_path, monkeypatch):
    waits = []
    monkeypatch.setattr(World, "any", lambda *_: waits.append(phase.current.slow))
    profiler = Profiler(ProfileConfig(2), tmp_path, range(1, 5), World(CPU.device, rank=1, size=2))
    for step in (1, 2):
        with profiler.profiling(step):
            torch.ones(1)
    assert waits == ["profiling"] and not list(tmp_path.iterdir())


def test_the_setting_takes_a_step_or_a_list():
    assert compose("profile.steps=7").profile.step_list == [7]
    assert compose("profile.steps=[7,9]").profile.step_list == [7, 9]
    with pytest.raises(UserError, match="no step 0"):
        compose("profile.steps=0")


def test_profiling_changes_no_loss_and_logs_a_breakdown(small_run, tmp_path, caplog):
    run(CPU, *small_run, "train.steps=3", f"run.dir={tmp_path}/plain")
    run(CPU, *small_run, "train.steps=3", f"run.dir={tmp_path}/profiled", "profile.steps=[2,3]")
    assert column(tmp_path / "profiled", "train/loss") == column(tmp_path / "plain", "train/loss")
    summaries = [path.read_text().strip() for path in (tmp_path / "profiled/profile").glob("*.txt")]
    assert len(summaries) == 2 and all(summary in caplog.text for summary in summaries)
    for name in ("data", "forward", "backward", "optimizer", "matmuls", "attention"):
        assert f"%  {name}\n" in summaries[0]
