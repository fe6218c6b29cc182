import math
import random
import shutil
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.divergence import gradient_times, injected_faults, weights_plus
from llmtrain.checkpoint.manager import CheckpointManager
from llmtrain.config.schema import GuardConfig
from llmtrain.data import Stream
from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from llmtrain.training.guard.divergence import Losses, weights_are_to_blame
from llmtrain.training.guard.spikes import Guard, Symptom
from llmtrain.training.guard.state import GuardState
from llmtrain.training.state import TrainState
from tests.helpers import CPU, assert_same_bits, column, events, on_ranks, run, saved_tensors

LONG = ("train.steps=80", "checkpoint.every=20", "model.layers=1", "eval.every=80", "eval.sample_tokens=0")
DAMAGE = {63: weights_plus(1.0)}


def event_fields(folder, name, *keys):
    return [tuple(event[key] for key in keys) for event in events(folder) if event["event"] == name]


def simulate(series, resume_every=None, **settings):
    """Run the guard on synthetic losses and gradient norms. Return the skipped steps and the symptoms it finds."""
    state, symptoms = TrainState(), []
    guard = Guard(GuardConfig(**settings), state, CPU.device)
    for step, pair in enumerate(series, 1):
        state.step, (loss, grad_norm) = step, torch.tensor(pair)
        guard.record_step({"loss": loss, "grad_norm": grad_norm, "applied": guard.should_apply(loss, grad_norm)})
        if guard.review_is_due(len(series)):
            list(guard.sync())
            if symptom := guard.review(len(series)):
                symptoms.append((step, symptom, state.guard.last_good_step))
                guard.accept_higher_loss()
        if resume_every and step % resume_every == 0:
            list(guard.sync())
            state, thresholds = msgspec.json.decode(msgspec.json.encode(state), type=TrainState), guard.thresholds
            guard = Guard(guard.config, state, CPU.device)
            assert_same_bits(guard.thresholds, thresholds)
    return state.skipped, symptoms


def with_changes(series, changes):
    return [changes.get(step, pair) for step, pair in enumerate(series, 1)]


def noisy(steps, loss=lambda step: 3.0):
    rng = random.Random(0)
    return [(loss(step) * rng.gauss(1, 0.03), rng.lognormvariate(0, 0.3)) for step in range(1, steps + 1)]


@pytest.mark.parametrize("resume_every", [None, 7])
def test_only_gradient_spikes_and_non_finite_steps_are_skipped(resume_every):
    bad = {3: (math.nan, 1.0), 200: (3.0, math.inf), 400: (3.0, 20.0), 500: (-math.inf, 1.0), 501: (math.inf, 1.0)}
    bad |= dict.fromkeys(range(606, 614), (3.0, 1000.0))
    hard = {300: (5.0, 1.0), 800: (9.0, 500.0)}
    series = with_changes(noisy(1000, lambda step: 3 + 50 / (10 + step)), bad | hard)
    assert simulate(series, resume_every, grad_norm_factor=5.1) == (list(bad), [])


def test_the_settings_change_the_thresholds():
    series = with_changes(noisy(200), {100: (3.0, 20.0)} | dict.fromkeys(range(151, 201), (3.6, 1.0)))
    assert simulate(series) == ([100], [])
    skipped, [(step, symptom, _)] = simulate(series, grad_norm_factor=50, loss_rise=0.1)
    assert (skipped, step, symptom) == ([], 160, Symptom.HIGH_LOSS)


@pytest.mark.parametrize("every", [5, 50, 900])
def test_a_hard_batch_is_never_skipped(every):
    hard = {step: (6.0, step * 10.0) for step in range(100, 2000, every)}
    assert simulate(with_changes(noisy(2000), hard)) == ([], [])


def test_a_gradient_that_grows_step_by_step_is_not_a_spike():
    assert simulate(with_changes(noisy(110), {100 + k: (3.0, 4.0**k) for k in range(1, 11)})) == ([], [])


@pytest.mark.parametrize(("every", "most"), [(1, 10), (150, 4)])
def test_a_recurring_large_gradient_is_trained_on(every, most):
    skipped, _ = simulate(with_changes(noisy(2000), dict.fromkeys(range(201, 2001, every), (3.0, 40.0))))
    assert skipped == list(range(201, 2001, every))[: len(skipped)] and 0 < len(skipped) <= most


def test_an_early_large_gradient_is_forgotten():
    assert simulate(with_changes(noisy(4000), {1: (3.0, 50.0), 100: (3.0, 30.0), 3900: (3.0, 30.0)}))[0] == [3900]


def test_thresholds_of_format_1_skip_no_hard_batch():
    saved = {"recent": [[1.0, 0.5], None, [1.0, 2.0]], "limits": [1.25, 2.5], "level": 1.0, "sound": 20}
    guard = Guard(GuardConfig(), TrainState(30, guard=msgspec.convert(saved, GuardState)), CPU.device)
    assert guard.should_apply(torch.tensor(1.2), torch.tensor(9.0)) == 1 and guard.state.peak_grad_norm == 2


def test_a_slow_rise_is_detected_and_traced_to_its_start():
    skipped, [(step, symptom, last_good), *_] = simulate(noisy(800, lambda step: 3 + max(0, step - 300) / 300))
    assert not skipped and symptom is Symptom.HIGH_LOSS
    assert 280 <= last_good <= 380 and step < 600


def test_the_decision_to_skip_needs_no_host_sync():
    with FakeTensorMode():  # Reading a fake tensor raises.
        guard = Guard(GuardConfig(), TrainState(), CPU.device)
        applied = guard.should_apply(torch.ones(()), torch.ones(()))
        guard.record_step({"loss": applied, "grad_norm": applied, "applied": applied})
    assert applied.shape == ()


@pytest.mark.parametrize(
    ("samples", "damaged"),
    [
        pytest.param([(4.0, 3.4), (3.7, 3.4)], True, id="partly healed"),
        pytest.param([(math.inf, 0.2), (math.inf, 9.0)], True, id="non-finite at a change of topic"),
        pytest.param([(4.0, 3.0), (2.0, 5.0), (4.0, 3.0)], False, id="another topic in between"),
        pytest.param([(0.21, 0.19), (0.5, 0.3)], False, id="little forgotten"),
        pytest.param([(0.7, 0.5), (4.5, 3.5)], False, id="a forgotten, harder topic returns"),
    ],
)
def test_damaged_weights_are_distinguished_from_harder_data(samples, damaged):
    guard = Guard(GuardConfig(), TrainState(), CPU.device)
    assert weights_are_to_blame([Losses(*pair) for pair in samples], guard) == damaged


def test_a_bad_gradient_is_skipped_and_recorded(small_run, tmp_path):
    with injected_faults({3: gradient_times(math.nan), 23: gradient_times(1000)}):
        run(CPU, *small_run, *LONG, f"run.dir={tmp_path}", "log.every=5", "train.stop_at=24")
    assert event_fields(tmp_path, "skip", "step", "reason") == [(3, "non-finite gradient"), (23, "gradient spike")]
    tensors = saved_tensors(tmp_path)
    assert tensors["optim.updates"] == 22 and all(tensor.isfinite().all() for tensor in tensors.values())


def test_without_the_guard_a_non_finite_run_fails_and_keeps_its_healthy_checkpoint(small_run, tmp_path):
    settings = "guard.enabled=false", "checkpoint.every=1", "checkpoint.keep=1"
    with injected_faults({3: gradient_times(math.nan)}), pytest.raises(UserError, match="Step 3 was not saved"):
        run(CPU, *small_run, f"run.dir={tmp_path}", *settings)
    assert RunFolder(tmp_path).saved_steps() == [2]
    assert event_fields(tmp_path, "failure", "diverged") == [(True,)]


def test_a_run_that_blows_up_at_once_fails_and_finishes_with_a_lower_learning_rate(small_run, tmp_path):
    with pytest.raises(UserError, match=r"has risen and stays high, from 5\.\d+ to"):
        run(CPU, *small_run, f"run.dir={tmp_path}", "optim=adamw", "optim.lr=3", "guard.rollbacks=0")
    assert run(CPU, *small_run, f"run.dir={tmp_path}", "optim=adamw", "optim.lr=0.01").metrics["val/loss"] < 5.2


@pytest.fixture(scope="module")
def recovered(small_run, tmp_path_factory):
    with injected_faults(DAMAGE):
        return run(CPU, *small_run, *LONG, f"run.dir={tmp_path_factory.mktemp('recovered')}").folder


def test_damaged_weights_are_rolled_back_and_only_the_offending_batches_are_skipped(recovered):
    assert event_fields(recovered, "rollback", "step", "to", "passed_over") == [(70, 40, [51, 70])]
    assert column(recovered, "step") == list(range(1, 81))
    assert [tokens // 224 for tokens in column(recovered, "data/train/tokens")] == [*range(1, 51), *range(71, 101)]
    losses = column(recovered, "train/loss")
    assert max(losses[60:]) < np.mean(losses[:10])
    assert min(column(recovered, "perf/tokens_per_s")) > 0


def test_a_rollback_is_the_same_after_timed_saves_resumes_and_a_lost_disk(small_run, recovered, tmp_path):
    settings = (*small_run, *LONG, f"run.dir={tmp_path}/run", f"checkpoint.remote={tmp_path}/remote")
    with injected_faults(DAMAGE):
        run(CPU, *settings, "checkpoint.minutes=1e-9", "checkpoint.keep=1", "train.stop_at=66")
        shutil.rmtree(tmp_path / "run")
        run(CPU, *settings, "train.stop_at=72")
        shutil.rmtree(tmp_path / "run")
        run(CPU, *settings)
    assert event_fields(tmp_path / "run", "rollback", "step", "to") == [(70, 40)]
    assert column(tmp_path / "run", "train/loss") == column(recovered, "train/loss")
    assert_same_bits(saved_tensors(tmp_path / "run"), saved_tensors(recovered))


def test_a_kill_inside_a_rollback_does_not_undo_it(small_run, recovered, tmp_path, monkeypatch):
    settings = (*small_run, *LONG, f"run.dir={tmp_path}/run", f"checkpoint.remote={tmp_path}/remote")
    with injected_faults(DAMAGE):
        run(CPU, *settings, "train.stop_at=66")
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(CheckpointManager, "_rename", lambda *_: 1 / 0)
            run(CPU, *settings)
        run(CPU, *settings)
    assert event_fields(tmp_path / "run", "start", "step") == [(0,), (66,), (40,)]
    assert len(event_fields(tmp_path / "run", "rollback")) == 1
    assert RunFolder(tmp_path / "remote").saved_steps() == RunFolder(tmp_path / "run").saved_steps()
    assert_same_bits(saved_tensors(tmp_path / "run"), saved_tensors(recovered))


def broken_on_the_last_rank(world, *settings):
    with injected_faults({13: weights_plus(math.nan)} if world.rank == world.size - 1 else {}):
        return run(world, *settings).step


def test_with_default_saving_all_ranks_roll_back_to_the_initial_weights(small_run, tmp_path):
    settings = (*small_run, "train.steps=20", "model.layers=1")
    assert on_ranks(2, broken_on_the_last_rank, *settings, f"run.dir={tmp_path}/two") == 20
    assert event_fields(tmp_path / "two", "rollback", "step", "to") == [(20, 0)]
    broken_on_the_last_rank(CPU, *settings, f"run.dir={tmp_path}/one")
    assert column(tmp_path / "two", "train/loss") == pytest.approx(column(tmp_path / "one", "train/loss"), abs=1e-4)


def test_a_run_that_stays_bad_gives_up_with_a_diagnosis_at_a_good_checkpoint(small_run, tmp_path):
    settings = (*small_run, *LONG, f"run.dir={tmp_path}", "guard.rollbacks=1")
    with injected_faults(dict.fromkeys(range(32, 999), gradient_times(math.nan))), pytest.raises(UserError) as failure:
        run(CPU, *settings, "checkpoint.every=2", "checkpoint.keep=1")
    assert failure.match(r"non-finite.*were skipped.*1 rollback.*optim\.lr.*from step 20")
    assert event_fields(tmp_path, "failure", "diverged") == [(True,)]
    assert RunFolder(tmp_path).saved_steps() == [20]
    assert run(CPU, *settings, "train.stop_at=22").step == 22


def test_damage_that_has_partly_healed_by_the_review_is_rolled_back(small_run, tmp_path):
    with injected_faults({61: weights_plus(0.3)}):
        run(CPU, *small_run, *LONG, f"run.dir={tmp_path}")
    assert event_fields(tmp_path, "rollback", "step", "to") == [(70, 40)]


def test_damage_in_the_last_steps_is_rolled_back(small_run, tmp_path):
    with injected_faults({28: weights_plus(1.0)}):
        run(CPU, *small_run, *LONG, f"run.dir={tmp_path}", "train.steps=30")
    assert event_fields(tmp_path, "rollback", "step", "to") == [(30, 0)]


@pytest.mark.parametrize("key", ["train.branch_from", "train.init_from"])
def test_a_new_stage_tolerates_a_higher_loss_but_not_divergence(small_run, recovered, tmp_path, key):
    stop_at = 100 if key == "train.branch_from" else 20
    stage = (*small_run, *LONG, f"{key}={recovered}", "train.steps=900", f"train.stop_at={stop_at}")
    stage += ("optim.warmup_steps=0", "guard.rollbacks=0", "checkpoint.every=null")
    run(CPU, *stage, f"run.dir={tmp_path}/rewarmed", "optim.lr=0.2")
    assert event_fields(tmp_path / "rewarmed", "shift")
    with pytest.raises(UserError, match="diverged"):
        run(CPU, *stage, f"run.dir={tmp_path}/wrecked", "optim.lr=3")


def with_topics(monkeypatch, topic_of):
    """Give each batch a topic by its number in the stream. Topic 0 is the corpus. Other topics use 7 tokens each."""
    take = Stream.take

    def take_of_topic(stream, count, **options):
        rows = take(stream, count, **options)
        topic = topic_of(stream.position["cursors"]["train"]["tokens"] // (32 * count))
        return [replace(row, tokens=row.tokens % 7 + 10 * topic + 140) for row in rows] if topic else rows

    monkeypatch.setattr(Stream, "take", take_of_topic)


@pytest.mark.parametrize(
    ("topic_of", "setting"),
    [
        pytest.param(lambda batch: batch % 13 > 0, "train.batch_tokens=32", id="rare source"),
        pytest.param(lambda batch: 1 + (batch > 44), "checkpoint.every=null", id="worse than the initial weights"),
        pytest.param(lambda batch: 1 + (60 < batch < 70), "checkpoint.every=20", id="interlude"),
        pytest.param(lambda batch: 1 + (12 < batch < 65), "checkpoint.every=20", id="forgotten topic returns"),
    ],
)
def test_a_healthy_run_is_the_same_as_with_the_guard_off(small_run, tmp_path, monkeypatch, topic_of, setting):
    with_topics(monkeypatch, topic_of)
    on = run(CPU, *small_run, *LONG, setting, f"run.dir={tmp_path}/on").folder
    off = run(CPU, *small_run, *LONG, setting, f"run.dir={tmp_path}/off", "guard.enabled=false").folder
    losses = column(off, "train/loss")
    assert max(losses[40:]) > 2 * np.median(losses[30:40])
    assert column(on, "train/loss") == losses
    assert_same_bits(saved_tensors(on), saved_tensors(off))


@pytest.mark.parametrize("enabled", [True, False])
def test_each_logged_step_has_the_mean_and_the_maximum_loss_since_the_last(small_run, tmp_path, enabled):
    """This holds even if the run was saved and killed between two logged steps."""
    every = column(run(CPU, *small_run, f"run.dir={tmp_path}/every").folder, "train/loss")
    settings = (*small_run, f"run.dir={tmp_path}/some", "log.every=5", "eval.every=10", "checkpoint.every=4")
    with injected_faults({5: lambda *_: 1 / 0}), pytest.raises(ZeroDivisionError):
        run(CPU, *settings, f"guard.enabled={enabled}")
    some = run(CPU, *settings, f"guard.enabled={enabled}").folder
    assert event_fields(some, "start", "step") == [(0,), (4,)]
    spans = every[:1], every[1:5], every[5:]
    assert column(some, "train/loss") == [span[-1] for span in spans]
    assert column(some, "train/loss_max") == pytest.approx([max(span) for span in spans])
    assert column(some, "train/loss_mean") == pytest.approx([np.mean(span) for span in spans])
