import json
import logging
import math
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from llmtrain.data import Stream
from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from llmtrain.step.stepper import Stepper
from llmtrain.tokenizer import load_tokenizer
from tests.helpers import CPU, column, events, on_ranks, run


def test_the_last_step_is_evaluated_logged_and_saved(small_run, tmp_path):
    result = run(CPU, *small_run, f"run.dir={tmp_path}", "log.every=4", "eval.every=7")
    assert column(tmp_path, "step") == [1, 4, 7, 8, 10]
    assert len(column(tmp_path, "val/loss")) == 2
    assert RunFolder(tmp_path).saved_steps() == [4, 10]  # The decay begins after step 4.
    named = {"tokens", "train/grad_norm", "train/lr", "perf/tokens_per_s", "perf/peak_memory_gib", "perf/data_wait_s"}
    assert named <= result.metrics.keys()
    assert "step 10/10" in (tmp_path / "train.log").read_text()

    val = next(setting for setting in small_run if setting.startswith("data.val=")).partition("=")[2]
    texts = [json.loads(line)["text"] for line in Path(val).read_text().splitlines()]
    targets = sum(len(ids) + 1 for ids in load_tokenizer(tmp_path).encode(texts))
    bits = result.metrics["val/loss"] * targets / math.log(2)
    assert result.metrics["val/bits_per_byte"] == pytest.approx(bits / len("".join(texts).encode()))


def test_the_same_command_finds_its_run_and_a_changed_one_says_how_to_continue(
    small_run, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    first = run(CPU, *small_run, "train.stop_at=2")
    assert run(CPU, *small_run).folder == first.folder
    assert [event["step"] for event in events(first.folder) if event["event"] == "start"] == [0, 2]
    with caplog.at_level(logging.INFO, "llmtrain"):
        assert run(CPU, *small_run, "train.steps=11").folder != first.folder
    assert f"run.dir={first.folder}" in caplog.text


def train_with_fault(world, fault, *overrides):
    """Train, while the last rank gets a signal or a data error as it fetches its fourth batch."""
    take, calls = Stream.take, iter(range(1, 100))

    def faulty_take(self, rows, **options):
        if next(calls) == 4 and world.rank == world.size - 1:
            if fault == "bad data":
                raise UserError("line 7 is bad")
            os.kill(os.getpid(), fault)
        return take(self, rows, **options)

    Stream.take = faulty_take
    try:
        return run(world, *overrides).step
    except UserError as error:
        return world.gather(str(error))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_to_one_rank_saves_and_stops_all_ranks(small_run, tmp_path, number):
    assert on_ranks(2, train_with_fault, number, *small_run, f"run.dir={tmp_path}") == 4
    assert [path.name for path in RunFolder(tmp_path).checkpoints()] == ["step-00000004"]


def test_bad_data_on_one_rank_saves_and_is_reported_by_all_ranks(small_run, tmp_path):
    assert on_ranks(2, train_with_fault, "bad data", *small_run, f"run.dir={tmp_path}") == ["line 7 is bad"] * 2
    assert [path.name for path in RunFolder(tmp_path).checkpoints()] == ["step-00000003"]


def test_a_tokenizer_of_another_size_is_refused_with_both_numbers(small_run, tmp_path):
    with pytest.raises(UserError, match=r"(?s)(?=.*301)(?=.*512)"):
        run(CPU, *small_run, f"run.dir={tmp_path}/run", "tokenizer.vocab_size=512")
    assert not (tmp_path / "run").exists()


def on_a_full_gpu():
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("allocate", [on_a_full_gpu, lambda: torch.empty(2**58), lambda: np.empty(2**58)])
def test_running_out_of_memory_says_which_keys_to_change(small_run, tmp_path, monkeypatch, allocate):
    monkeypatch.setattr(Stepper, "step", lambda *_: allocate())
    with pytest.raises(UserError, match=r"out of memory.*train\.micro_batch_size"):
        run(CPU, *small_run, f"run.dir={tmp_path}")
    assert events(tmp_path)[-1]["event"] == "failure"


def test_weights_that_are_about_to_be_loaded_are_not_initialised(small_run, tmp_path, monkeypatch):
    first = run(CPU, *small_run, f"run.dir={tmp_path}/first", "train.stop_at=1").folder
    monkeypatch.delattr("llmtrain.model.init.Normal.fill")
    assert run(CPU, *small_run, f"run.dir={first}", "train.stop_at=2").step == 2
    assert run(CPU, *small_run, f"run.dir={tmp_path}/second", f"train.init_from={first}", "train.steps=1").step == 1
