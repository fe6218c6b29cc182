"""`llmtrain.train`, and callbacks."""

import math
import os
import signal
import subprocess
import sys

import pytest
import torch

import llmtrain
from benchmarks.divergence import injected_faults, weights_plus
from examples.early_stopping import EarlyStopping
from llmtrain.config.compose import compose
from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from llmtrain.training.loop import train
from tests.helpers import CPU, ROOT, assert_same_bits, column, events, on_ranks, run, saved_tensors


class Spy(llmtrain.Callback):
    def __init__(self):
        self.calls, self.losses, self.count = [], [], 0

    def on_start(self, trainer):
        self.calls.append(("start", trainer.step, trainer.loss))

    def on_step(self, trainer):
        self.losses.append(trainer.loss)
        self.count += 1
        if trainer.step % 3 == 0:
            trainer.log({"count": torch.tensor(self.count)})

    def on_evaluate(self, trainer, metrics):
        self.calls.append(("evaluate", trainer.step, metrics["val/loss"]))

    def on_save(self, trainer, checkpoint):
        self.calls.append(("save", checkpoint.name, (checkpoint / "manifest.json").exists()))

    def on_end(self, trainer):
        self.calls.append(("end", trainer.step, trainer.tokens))

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_callbacks_see_the_run_and_do_not_change_it(small_run, tmp_path):
    plain = run(CPU, *small_run, f"run.dir={tmp_path}/plain", "eval.every=5").folder
    (file := tmp_path / "job.yaml").write_text("eval: {every: 5}")
    spy, handler = Spy(), signal.getsignal(signal.SIGINT)
    result = llmtrain.train(file, *small_run, "log.every=100", f"run.dir={tmp_path}/run", callbacks=[spy])

    at_step_5, at_step_10 = column(plain, "val/loss")
    assert spy.calls == [
        *(
            ("start", 0, None),
            ("save", "step-00000004", True),
            ("evaluate", 5, at_step_5),
            ("evaluate", 10, at_step_10),
        ),
        *(("save", "step-00000010", True), ("end", 10, 2240)),
    ]
    assert spy.losses == column(plain, "train/loss") and result.metrics["val/loss"] == at_step_10
    assert column(result.folder, "step") == [1, 3, 5, 6, 9, 10] and column(result.folder, "count") == [3, 6, 9]
    assert_same_bits(saved_tensors(result.folder), saved_tensors(plain))
    assert signal.getsignal(signal.SIGINT) is handler and (result.folder / "done").exists()


def test_state_survives_even_a_resume_without_the_callback(small_run, tmp_path):
    llmtrain.train(*small_run, f"run.dir={tmp_path}", "train.stop_at=2", callbacks=[Spy(), EarlyStopping()])
    llmtrain.train(f"run.dir={tmp_path}", "train.stop_at=4")
    llmtrain.train(f"run.dir={tmp_path}", callbacks=[EarlyStopping(), Spy()])
    assert column(tmp_path, "count") == [4, 7]


def test_an_infinite_value_in_a_state_is_kept(small_run, tmp_path):
    class Stopper(EarlyStopping):
        def on_step(self, trainer):
            trainer.request_stop()

    llmtrain.train(*small_run, f"run.dir={tmp_path}", "eval.every=5", callbacks=[Stopper()])
    (later := Stopper()).best = 0
    assert llmtrain.train(f"run.dir={tmp_path}", callbacks=[later]).step == 2 and later.best == math.inf


@pytest.mark.parametrize(("step", "saves"), [(13, "null"), (45, "20")])
def test_a_rollback_restores_the_state(small_run, tmp_path, step, saves):
    settings = "model.layers=1", "train.steps=60", f"checkpoint.every={saves}", "eval.every=60", "eval.sample_tokens=0"
    with injected_faults({step: weights_plus(math.nan)}):
        llmtrain.train(*small_run, f"run.dir={tmp_path}", *settings, callbacks=[Spy()])
    assert "rollback" in [event["event"] for event in events(tmp_path)]
    assert column(tmp_path, "count") == list(range(3, 61, 3))


def test_early_stopping_saves_at_the_evaluation_that_decided_it(small_run, tmp_path):
    settings = *small_run, f"run.dir={tmp_path}", "optim.lr=0", "optim.embedding_lr_scale=0", "eval.every=1"
    result = llmtrain.train(*settings, callbacks=[EarlyStopping(patience=2)])
    assert (result.step, result.interrupted, RunFolder(tmp_path).saved_steps()) == (3, False, [3])
    assert (tmp_path / "done").exists()  # So that Slurm does not requeue it.
    assert events(tmp_path)[-1]["reason"] == "callback" and len(column(tmp_path, "val/best_loss")) == 3


class OnTheLastRank(llmtrain.Callback):
    def on_step(self, trainer):
        if trainer.rank == trainer.world_size - 1:
            trainer.log({"mine": 1})
            if trainer.step == 3:
                trainer.request_stop()


def with_a_callback(world, *settings):
    return train(compose(*settings), world, callbacks=[OnTheLastRank()]).step


def test_one_rank_may_log_and_stop_alone(small_run, tmp_path):
    assert on_ranks(2, with_a_callback, *small_run, f"run.dir={tmp_path}", "log.every=100") == 3
    assert RunFolder(tmp_path).saved_steps() == [3]


def only_on_rank_0(world, *settings):
    with pytest.raises(UserError, match="every rank needs the same"):
        train(compose(*settings), world, callbacks=[Spy()] * world.is_rank_zero)


def test_callbacks_that_differ_between_ranks_are_refused(small_run, tmp_path):
    on_ranks(2, only_on_rank_0, *small_run, f"run.dir={tmp_path}")


def test_the_run_is_saved_when_a_callback_raises(small_run, tmp_path):
    with pytest.raises(KeyError):
        callback = FromFunctions(on_evaluate=lambda trainer, metrics: metrics["typo"])
        llmtrain.train(*small_run, f"run.dir={tmp_path}", "eval.every=3", callbacks=[callback])
    assert RunFolder(tmp_path).saved_steps() == [3] and events(tmp_path)[-1]["event"] == "failure"

    states = iter([{}, {"late": torch.ones(1)}])
    with pytest.raises(UserError, match="state_dict"):
        llmtrain.train(f"run.dir={tmp_path}", callbacks=[FromFunctions(state_dict=lambda: next(states))])
    assert RunFolder(tmp_path).saved_steps() == [3, 4]


def test_a_callback_cannot_leave_dropout_off(small_run, tmp_path):
    for name, callbacks in ("plain", []), ("eval", [FromFunctions(on_step=lambda trainer: trainer.model.eval())]):
        settings = "model.dropout=0.3", "train.stop_at=3", "eval.every=9"
        llmtrain.train(*small_run, *settings, f"run.dir={tmp_path}/{name}", callbacks=callbacks)
    assert column(tmp_path / "eval", "train/loss") == column(tmp_path / "plain", "train/loss")


def test_a_script_trains_twice_under_torchrun_with_the_losses_of_one_process(small_run, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import sys, llmtrain\n"
        "from examples.early_stopping import EarlyStopping\n"
        "for stop_at in (4, 10):\n"
        "    llmtrain.train(*sys.argv[1:], f'train.stop_at={stop_at}', callbacks=[EarlyStopping()])\n"
    )
    settings = *small_run, "eval.every=2"
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    line = sys.executable, *torchrun, script, *settings, f"run.dir={tmp_path}/two"
    subprocess.run(line, check=True, timeout=300, env=os.environ | {"PYTHONPATH": str(ROOT)})
    one = llmtrain.train(*settings, f"run.dir={tmp_path}/one", callbacks=[EarlyStopping()]).folder
    for key in "train/loss", "val/best_loss":
        assert column(tmp_path / "two", key) == pytest.approx(column(one, key), abs=1e-4)


class FromFunctions(llmtrain.Callback):
    def __init__(self, **methods):
        vars(self).update(methods)


@pytest.mark.parametrize(
    ("callbacks", "expected"),
    [
        ([Spy], "instances"),
        (Spy(), "a list"),
        ([FromFunctions(state_dict=lambda: {"x": torch.ones(1)})], r"FromFunctions\.state_dict: .*Tensor"),
        ([FromFunctions(on_start=lambda trainer: trainer.log({"x": 1}))], "from on_step or on_evaluate"),
        ([FromFunctions(on_step=lambda trainer: trainer.log({"train/loss": 1}))], "logs train/loss itself"),
    ],
)
def test_a_mistake_in_a_callback_is_reported_by_step_1(small_run, tmp_path, callbacks, expected):
    with pytest.raises(UserError, match=expected):
        llmtrain.train(*small_run, f"run.dir={tmp_path}/run", callbacks=callbacks)
    assert column(tmp_path / "run", "step") in ([], [1])


@pytest.mark.parametrize(
    ("first", "expected"), [("~/no/job.yaml", "no file"), ("lr=1/2", "no such"), ({"a": 1}, "as text")]
)
def test_the_first_argument_is_a_file_or_a_setting(first, expected):
    with pytest.raises(UserError, match=expected):
        llmtrain.train(first)
