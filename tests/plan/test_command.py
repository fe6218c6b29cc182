import json
from dataclasses import replace
from itertools import product

import pytest

from llmtrain.cli import main
from llmtrain.config.compose import compose
from llmtrain.config.parallel import valid_layouts
from llmtrain.memory.estimate import MemoryEstimator
from llmtrain.memory.tracker import PEAK
from llmtrain.plan.inputs import complete_config
from llmtrain.plan.layouts import CLEARLY_FASTER, fastest_layout
from llmtrain.plan.planner import planned_machine
from llmtrain.plan.speed import step_seconds
from tests.helpers import CPU, SMALL, run

SHALLOW = ("model=llama3_8b", "model.layers=2", "train.tokens=1e9")


@pytest.fixture
def plan(capsys):
    def planned(*settings):
        assert main(["plan", *settings, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return planned


def test_a_preset_needs_no_data_and_its_time_follows_from_the_stated_mfu(plan):
    gpus = ("plan.gpus=8", "plan.gpu=B200", "plan.mfu=0.5")
    found = plan("model=llama3_8b", *gpus, "train.steps=1000", "train.micro_batch_size=4")
    assert (found["parameters"], found["seq_len"], found["gpus"]) == (8_030_261_248, 4096, 8)
    embeddings, gains = 128256 * 4096, 65 * 4096
    assert found["checkpoint_bytes"] == 4 * (2 * found["parameters"] + 2 * embeddings + gains)
    flops = 6 * (found["parameters"] - embeddings - gains) + 12 * 32 * 4096 * 4097 / 2
    assert found["gpu_hours"] == pytest.approx(1000 * found["batch_tokens"] * flops / (0.5 * 2250e12) / 3600)
    assert found["hours"] == pytest.approx(found["gpu_hours"] / 8)
    parts = found["memory_gib"]
    assert list(parts) == ["weights", "gradients", "optimizer", "activations", "loss"] and all(parts.values())
    assert max(parts.values()) < found["peak_gib"] <= min(sum(parts.values()), found["usable_gib"])
    pasted = compose("data.train=x", *found["overrides"])
    assert (pasted.train.micro_batch_size, pasted.slurm.ranks) == (found["micro_batch_size"], 8)
    assert pasted.parallel.zero_stage == found["zero_stage"]
    assert found["host_gib"] * 2**30 == found["checkpoint_bytes"] + 4 * found["parameters"]


def test_gpus_that_get_no_rows_save_no_time_and_an_unlisted_gpu_type_works(plan):
    unlisted = (
        *SMALL,
        "plan.gpu=rtx4090",
        "plan.memory_gib=24",
        "plan.tflops=165",
        "parallel.tensor=1",
        "parallel.context=1",
    )
    enough, too_many = plan(*unlisted, "plan.gpus=7"), plan(*unlisted, "plan.gpus=14", "parallel.replicate=1")
    assert too_many["hours"] == pytest.approx(enough["hours"]) and "wait 50%" in too_many["assumed"][-1]
    assert too_many["overrides"][-2:] == ["slurm.nodes=2", "slurm.gpus_per_node=7"]


def test_the_search_matches_an_exhaustive_one():
    sizes = ("data.seq_len=32768", "train.batch_tokens=65536", "train.micro_batch_size=1", "tokenizer.vocab_size=4096")
    config, *_ = complete_config(compose("data.train=x", *SHALLOW, *sizes, "plan.gpus=2", "plan.memory_gib=14"))
    machine, seconds, fitting = planned_machine(config), {}, []
    for layout, mode, stage in product(valid_layouts(config.model, 2), ("none", "selective", "full"), (1, 2, 3)):
        each = replace(config, parallel=layout.applied_to(config.parallel))
        seconds[each.parallel, mode, stage] = step_seconds(each, 2, mode, 1, stage)
        if MemoryEstimator(each, machine).forward_backward(mode, 1, stage)[PEAK] <= machine.usable:
            fitting.append(seconds[each.parallel, mode, stage])
    best = fastest_layout(config, machine)
    assert min(seconds.values()) < min(fitting) and best.usage[PEAK] <= machine.usable
    assert CLEARLY_FASTER * seconds[best.config.parallel, best.checkpointing, best.zero_stage] <= min(fitting)


def test_cpu_offload_is_the_last_resort(plan, capsys):
    assert "parallel.offload=true" in plan(*SHALLOW, "plan.memory_gib=20", "train.micro_batch_size=1")["overrides"]
    refused = plan(*SHALLOW, "plan.memory_gib=2")
    assert not refused["fits"] and not refused["overrides"] and refused["peak_gib"] > 2
    main(["plan", *SHALLOW, "plan.memory_gib=20", "parallel.offload=false"])
    assert "No layout fits" in capsys.readouterr().out


def test_an_axis_on_the_command_line_is_kept_and_a_files_layout_is_shown_beside_the_best(plan, tmp_path):
    assert "parallel.tensor=2" in plan(*SMALL, "plan.gpus=2", "parallel.tensor=2")["overrides"]
    (tmp_path / "mine.yaml").write_text("parallel: {offload: true}\nslurm: {gpus_per_node: 2}")
    found = plan(*SMALL, "--config", str(tmp_path / "mine.yaml"))
    assert "parallel.offload=false" in found["overrides"] and found["as_set"]["layout"] == "2 shards, offloaded"


def test_a_tokenizer_a_corpus_and_a_parent_run_are_read_when_the_plan_depends_on_them(plan, small_run, tmp_path):
    found = plan(*small_run, "train.epochs=2", "train.steps=null")
    assert found["vocab_size"] == 301 and 5_000 < found["tokens"] < 50_000 and "bytes" in found["assumed"][0]
    run(CPU, *small_run, f"run.dir={tmp_path}", "train.steps=2")
    branch = plan("data.train=x", f"train.branch_from={tmp_path}", "train.steps=9")
    assert (branch["parameters"], branch["steps"]) == (found["parameters"], 7)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("plan.gpu=h1000", "Did you mean h100?"),
        ("plan.mfu=40", "plan.mfu: must be at most 1"),
        ("model=1b train.epochs=1", "train.epochs: needs a corpus"),
        ("model=1b plan.gpus=6 parallel.tensor=4", "nearest valid layouts"),
    ],
)
def test_bad_input_names_the_key(settings, message, capsys):
    assert main(["plan", *settings.split()]) == 1
    assert message in capsys.readouterr().err
