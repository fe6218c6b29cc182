import math
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.divergence import gradient_times, poisoned, weights_plus
from llmtrain.checkpoint.manager import CheckpointManager
from llmtrain.config.guard import GuardConfig
from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from llmtrain.training.spike_guard import Guard, Trouble
from llmtrain.training.state import TrainState
from tests.helpers import CPU, assert_same_bits, column, events, on_ranks, run, saved_tensors

LONG = ("train.steps=80", "checkpoint.every=20", "model.layers=1", "eval.every=80", "eval.sample_tokens=0")
DAMAGE = {63: weights_plus(1.0)}


def named(folder, name, *keys):
    return [tuple(event[key] for key in keys) for event in events(folder) if event["event"] == name]


def watch(figures):
    """The guard alone, on made-up losses and gradient norms: the steps that it skips, and where it sees trouble."""
    state, troubles = TrainState(), []
    guard = Guard(GuardConfig(), state, CPU.device)
    for state.step, pair in enumerate(figures, 1):
        loss, grad_norm = torch.tensor(pair)
        guard.note({"loss": loss, "grad_norm": grad_norm, "taken": guard.judge(loss, grad_norm)})
        if guard.is_due(len(figures)):
            list(guard.read())
            if trouble := guard.review(len(figures)):
                troubles.append((state.step, trouble, state.history.sound))
                guard.accept()
    return state.skipped, troubles


def noisy(steps, loss=lambda step: 3.0):
    rng = random.Random(0)
    return [(loss(step) * rng.gauss(1, 0.03), rng.lognormvariate(0, 0.3)) for step in range(1, steps + 1)]


def test_only_spikes_and_non_finite_steps_are_skipped():
    figures = noisy(1000, lambda step: 3 + 50 / (10 + step))
    bad = {3: (math.nan, 1.0), 200: (3.0, math.inf), 300: (5.0, 1.0), 400: (3.0, 20.0), 500: (-math.inf, 1.0)}
    assert watch([bad.get(step, pair) for step, pair in enumerate(figures, 1)]) == (list(bad), [])


def test_a_hard_batch_that_keeps_coming_is_learned():
    skipped, _ = watch(noisy(600, lambda step: 6.0 if step > 200 and step % 5 == 0 else 3.0))
    assert 0 < len(skipped) <= 12 and max(skipped) <= 260


def test_a_slow_climb_is_noticed_and_blamed_on_where_it_began():
    skipped, [(step, trouble, sound), *_] = watch(noisy(800, lambda step: 3 + max(0, step - 300) / 300))
    assert not skipped and trouble is Trouble.RISE
    assert 280 <= sound <= 380 and step < 600


def test_the_verdict_on_a_step_needs_no_value_on_the_host():
    with FakeTensorMode():  # Reading a fake tensor raises.
        guard = Guard(GuardConfig(), TrainState(), CPU.device)
        taken = guard.judge(torch.ones(()), torch.ones(()))
        guard.note({"loss": taken, "grad_norm": taken, "taken": taken})
    assert taken.shape == ()


def test_a_bad_gradient_is_skipped_and_recorded(small_run, tmp_path):
    with poisoned({3: gradient_times(math.nan), 23: gradient_times(1000)}):
        run(CPU, *small_run, *LONG, f"run.dir={tmp_path}", "log.every=5", "train.stop_at=24")
    assert named(tmp_path, "skip", "step", "reason") == [(3, "non-finite gradient"), (23, "gradient spike")]
    tensors = saved_tensors(tmp_path)
    assert tensors["optim.updates"] == 22 and all(tensor.isfinite().all() for tensor in tensors.values())


def test_without_the_guard_a_non_finite_run_fails_and_keeps_its_healthy_checkpoint(small_run, tmp_path):
    settings = "guard.enabled=false", "checkpoint.every=1", "checkpoint.keep=1"
    with poisoned({3: gradient_times(math.nan)}), pytest.raises(UserError, match="Step 3 was not saved"):
        run(CPU, *small_run, f"run.dir={tmp_path}", *settings)
    assert RunFolder(tmp_path).saved_steps() == [2]
    assert named(tmp_path, "failure", "diverged") == [(True,)]


def test_a_run_that_blows_up_at_once_does_not_pass_for_finished(small_run, tmp_path):
    with pytest.raises(UserError, match=r"has risen and stays high, from 5\.\d+ to"):
        run(CPU, *small_run, f"run.dir={tmp_path}", "optim=adamw", "optim.lr=3", "guard.rollbacks=0")


@pytest.fixture(scope="module")
def recovered(small_run, tmp_path_factory):
    with poisoned(DAMAGE):
        return run(CPU, *small_run, *LONG, f"run.dir={tmp_path_factory.mktemp('recovered')}").folder


def test_damaged_weights_are_rolled_back_and_only_the_offending_batches_are_passed_over(recovered):
    assert named(recovered, "rollback", "step", "to", "passed_over") == [(70, 40, [51, 70])]
    assert column(recovered, "step") == list(range(1, 81))
    assert [tokens // 224 for tokens in column(recovered, "data/train/tokens")] == [*range(1, 51), *range(71, 101)]
    losses = column(recovered, "train/loss")
    assert max(losses[60:]) < np.mean(losses[:10])
    assert min(column(recovered, "perf/tokens_per_s")) > 0


def test_a_rollback_depends_on_neither_the_clock_nor_resumes_nor_the_disk(small_run, recovered, tmp_path):
    settings = (*small_run, *LONG, f"run.dir={tmp_path}/run", f"checkpoint.remote={tmp_path}/remote")
    with poisoned(DAMAGE):
        run(CPU, *settings, "checkpoint.minutes=1e-9", "checkpoint.keep=1", "train.stop_at=66")
        shutil.rmtree(tmp_path / "run")
        run(CPU, *settings, "train.stop_at=72")
        shutil.rmtree(tmp_path / "run")
        run(CPU, *settings)
    assert named(tmp_path / "run", "rollback", "step", "to") == [(70, 40)]
    assert column(tmp_path / "run", "train/loss") == column(recovered, "train/loss")
    assert_same_bits(saved_tensors(tmp_path / "run"), saved_tensors(recovered))


def test_a_kill_inside_a_rollback_does_not_undo_it(small_run, recovered, tmp_path, monkeypatch):
    settings = (*small_run, *LONG, f"run.dir={tmp_path}/run", f"checkpoint.remote={tmp_path}/remote")
    with poisoned(DAMAGE):
        run(CPU, *settings, "train.stop_at=66")
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(CheckpointManager, "_rename", lambda *_: 1 / 0)
            run(CPU, *settings)
        run(CPU, *settings)
    assert named(tmp_path / "run", "start", "step") == [(0,), (66,), (40,)]
    assert len(named(tmp_path / "run", "rollback")) == 1
    assert RunFolder(tmp_path / "remote").saved_steps() == RunFolder(tmp_path / "run").saved_steps()
    assert_same_bits(saved_tensors(tmp_path / "run"), saved_tensors(recovered))


def broken_on_the_last_rank(world, *settings):
    with poisoned({13: weights_plus(math.nan)} if world.rank == world.size - 1 else {}):
        return run(world, *settings).step


def test_with_default_saving_all_ranks_go_back_to_the_first_weights(small_run, tmp_path):
    settings = (*small_run, "train.steps=20", "model.layers=1")
    assert on_ranks(2, broken_on_the_last_rank, *settings, f"run.dir={tmp_path}/two") == 20
    assert named(tmp_path / "two", "rollback", "step", "to") == [(20, 0)]
    broken_on_the_last_rank(CPU, *settings, f"run.dir={tmp_path}/one")
    assert column(tmp_path / "two", "train/loss") == pytest.approx(column(tmp_path / "one", "train/loss"), abs=1e-4)


def test_a_run_that_stays_bad_gives_up_with_a_diagnosis_at_a_good_checkpoint(small_run, tmp_path):
    settings = (*small_run, *LONG, f"run.dir={tmp_path}", "guard.rollbacks=1")
    with poisoned(dict.fromkeys(range(32, 999), gradient_times(math.nan))), pytest.raises(UserError) as failure:
        run(CPU, *settings, "checkpoint.every=2", "checkpoint.keep=1")
    assert failure.match(r"non-finite.*were skipped.*1 rollback.*optim\.lr.*from step 20")
    assert named(tmp_path, "failure", "diverged") == [(True,)]
    assert RunFolder(tmp_path).saved_steps() == [20]
    assert run(CPU, *settings, "train.stop_at=22").step == 22


def test_a_lasting_shift_in_the_data_is_learned_with_no_rollback(small_run, tmp_path):
    def alien(job, rows, step):
        """Tokens that the text never has, where the first weights beat the trained ones."""
        return step(job, [replace(row, tokens=row.tokens % 7 + 150) for row in rows])

    with poisoned(dict.fromkeys(range(41, 999), alien)):
        run(CPU, *small_run, *LONG, f"run.dir={tmp_path}", "checkpoint.every=null")
    assert named(tmp_path, "shift", "step") == [(50,)] and not named(tmp_path, "rollback")
    assert 0 < len(named(tmp_path, "skip")) <= 20
    losses = column(tmp_path, "train/loss")
    assert losses[40] > losses[0] and losses[-1] < losses[40] / 2


@pytest.mark.parametrize("enabled", [True, False])
def test_each_logged_step_has_the_mean_and_the_maximum_loss_since_the_last(small_run, tmp_path, enabled):
    """Also if the run was killed between the two, after a save."""
    every = column(run(CPU, *small_run, f"run.dir={tmp_path}/every").folder, "train/loss")
    settings = (*small_run, f"run.dir={tmp_path}/some", "log.every=5", "eval.every=10", "checkpoint.every=4")
    with poisoned({5: lambda *_: 1 / 0}), pytest.raises(ZeroDivisionError):
        run(CPU, *settings, f"guard.enabled={enabled}")
    some = run(CPU, *settings, f"guard.enabled={enabled}").folder
    assert named(some, "start", "step") == [(0,), (4,)]
    spans = every[:1], every[1:5], every[5:]
    assert column(some, "train/loss") == [span[-1] for span in spans]
    assert column(some, "train/loss_max") == pytest.approx([max(span) for span in spans])
    assert column(some, "train/loss_mean") == pytest.approx([np.mean(span) for span in spans])
