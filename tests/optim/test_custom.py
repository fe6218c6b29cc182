"""Optimizers other than the built-in ones."""

import copy
import importlib
import math
import re
import shlex
import sys
from collections import deque
from dataclasses import replace

import numpy as np
import pytest
import torch

import llmtrain
from benchmarks.divergence import injected_faults, weights_plus
from llmtrain import registry
from llmtrain.cli import main
from llmtrain.config.compose import compose
from llmtrain.config.plugins import load_plugins
from llmtrain.config.schema import OptimConfig
from llmtrain.errors import UserError
from llmtrain.kernels.attention.backends import BACKENDS
from llmtrain.launch.settings import read_jobs
from llmtrain.memory.auto_batch import Machine, search_in_subprocess
from llmtrain.memory.estimate import MemoryEstimator
from llmtrain.model.size import size_of
from llmtrain.optim.schedule import lr_multiplier
from llmtrain.optim.trial import try_optimizer
from llmtrain.plan.layouts import fastest_layout
from llmtrain.runs.naming import run_path
from llmtrain.training.auto_settings import choose_runtime_settings
from tests.helpers import (
    CPU,
    ROOT,
    assert_same_bits,
    column,
    events,
    make_stepper,
    on_ranks,
    run,
    saved_tensors,
    settings,
    take_steps,
    whole,
)

LION = (f"run.plugins={ROOT}/examples/lion.py", "optim.name=lion", "optim.lr=5e-4")
BRIEF = ("train.steps=6", "model.layers=1", "eval.every=99", "eval.sample_tokens=0")


def rule(name):
    """Register `update(optimizer, weight, state)`, which gives the direction of a step, as an optimizer."""

    def decorator(update):
        class Rule(torch.optim.Optimizer):
            def __init__(self, params, lr):
                super().__init__(params, {"lr": lr, "steps": 0})
                self.outside_the_state = 0

            def step(self):
                [group] = self.param_groups
                group["steps"] += 1
                for weight in group["params"]:
                    weight.data = weight.data - group["lr"] * update(self, weight, self.state[weight])

        return llmtrain.register("optimizer", name)(Rule)

    return decorator


@rule("odd_state")
def _(optimizer, weight, state):
    """Every kind of state, some of which appears only after the first checkpoint."""
    steps = optimizer.param_groups[0]["steps"]
    state.setdefault("recent", deque(maxlen=2)).append(weight.grad.bfloat16())
    state["sum"] = state.get("sum", 0) + weight.grad.double() / 3
    state["count"] = state.get("count", torch.tensor(2**60)) + 1
    state["notes"] = {"mode": "slow", 3: (math.inf, None)} if steps == 1 else state["notes"]
    assert state["notes"] == {"mode": "slow", 3: (math.inf, None)} and state["count"] == 2**60 + steps
    if steps > 2:
        state["late"] = state.get("late", 0) + weight.grad
    return (state["sum"] + sum(state["recent"]) + state.get("late", 0)).float() * 10 / steps


@rule("noisy")
def _(optimizer, weight, state):
    return weight.grad + 0.01 * torch.randn_like(weight)


@rule("normalised")
def _(optimizer, weight, state):
    return weight.grad / weight.grad.norm()


@rule("clips_rarely")
def _(optimizer, weight, state):
    return weight.grad / max(1, weight.grad.abs().max() / 1e9)


@rule("scaled_by_shape")
def _(optimizer, weight, state):
    return weight.grad / len(weight)


@rule("flat_state")
def _(optimizer, weight, state):
    state["sum"] = state.get("sum", 0) + weight.grad.flatten()
    return state["sum"].view_as(weight)


@rule("mixes_late")
def _(optimizer, weight, state):
    return weight.grad @ weight.T @ weight if optimizer.param_groups[0]["steps"] > 9 else weight.grad


@rule("flat_state_late")
def _(optimizer, weight, state):
    if optimizer.param_groups[0]["steps"] > 9:
        state["last"] = weight.grad.flatten()
    return weight.grad


@rule("forgetful")
def _(optimizer, weight, state):
    optimizer.outside_the_state += 1
    return weight.grad / optimizer.outside_the_state


@rule("needs_pickle")
def _(optimizer, weight, state):
    state["history"] = np.zeros(3)
    return weight.grad


def test_updates_equal_a_plain_training_loop_and_a_skipped_step_changes_nothing():
    args = "optim.args={momentum: 0.9, nesterov: true}"
    config = settings("optim.name=torch.optim.SGD", args, "optim.lr=0.5", "optim.weight_decay=0.1")
    stepper = make_stepper(config)
    twin = copy.deepcopy(stepper.model)
    matrices = [layer.weight for layer in twin.linears().values()]
    sgd = torch.optim.SGD(matrices, momentum=0.9, nesterov=True)
    torch.manual_seed(0)
    for step, size in enumerate([1, 1e-4, math.nan, 0.1, 1], start=1):
        for ours, theirs in zip(stepper.model.parameters(), twin.parameters(), strict=True):
            theirs.grad = size * torch.randn_like(theirs)
            ours.grad = 7 * theirs.grad
        norm, before = torch.nn.utils.clip_grad_norm_(twin.parameters(), 1), whole(stepper.tensors(), CPU)
        stepper.optimizer.schedule(step, 5)
        stepper.optimizer.step(torch.tensor(7.0), norm, norm.isfinite().float())
        if math.isnan(size):
            assert_same_bits(whole(stepper.tensors(), CPU), before)
            continue
        sgd.param_groups[0]["lr"] = lr = 0.5 * lr_multiplier(config.optim, step, 5)
        for matrix in matrices:
            matrix.data *= 1 - 0.1 * lr
        sgd.step()
    torch.testing.assert_close([layer.weight for layer in stepper.model.linears().values()], matrices)


def test_torchs_adamw_equals_the_built_in_one():
    theirs = "optim.name=torch.optim.AdamW", "optim.args.betas=[0.8,0.95]", "optim.args.eps=1e-10"
    steppers = [make_stepper(settings(*each)) for each in (theirs, ["optim=adamw"])]
    for stepper in steppers:
        take_steps(stepper, [1, 2, 3])
    torch.testing.assert_close(*(stepper.model.state_dict() for stepper in steppers))
    torch.testing.assert_close(*(stepper.layer_norms() for stepper in steppers), rtol=1e-4, atol=0)


def test_the_other_parameters_keep_the_baselines_learning_rates():
    def learning_rates(optim):
        keys = "embedding_lr_scale", "head_lr_scale", "gain_lr_scale", "weight_decay"
        return [optim.lr * getattr(optim, key) for key in keys]

    assert learning_rates(settings(*LION).optim) == pytest.approx(learning_rates(settings("optim=adamw").optim))
    assert settings("optim.name=torch.optim.Adam", "optim.args.weight_decay=0.01").optim.weight_decay == 0


@pytest.mark.parametrize(
    ("names", "may_be_sharded"),
    [
        ([f"torch.optim.{name}" for name in ("SGD", "Adam", "NAdam", "RAdam", "Adamax", "Adagrad")], True),
        ([f"torch.optim.{name}" for name in ("Adadelta", "RMSprop", "Rprop", "ASGD")] + ["odd_state"], True),
        (["torch.optim.Adafactor", "torch.optim.Muon"], False),
        (["noisy", "normalised", "clips_rarely", "scaled_by_shape", "flat_state"], False),
    ],
)
def test_the_trial_finds_which_optimizers_depend_on_the_sharding(names, may_be_sharded):
    for name in names:
        assert (try_optimizer(OptimConfig(name), "cpu").why_not_sharded is None) == may_be_sharded, name


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("optim.name=forgetful", "forgetful would not resume exactly"),
        ("optim.name=needs_pickle", "needs_pickle cannot be checkpointed: its state holds a ndarray under 'history'"),
        ("optim.name=torch.optim.LBFGS", "torch.optim.LBFGS failed.*closure"),
        ("optim.name=torch.optim.SGD optim.args.beta=1", "unexpected keyword argument 'beta'"),
        ("optim.name=torch.optim.SGD optim.args.lr=1", "set optim.lr instead"),
        ("optim.name=torch.optim.Adamw", r"Did you mean torch\.optim\.Adam"),
        ("optim.name=os.getcwd", "not a subclass"),
        ("optim.name=no_such.Thing", "cannot import no_such.Thing"),
        ("optim.name=moun", "no optimizer 'moun'.*muon"),
        ("optim.args.eps=1", "muon takes none"),
    ],
)
def test_an_unusable_optimizer_is_refused_by_name(given, message):
    with pytest.raises(UserError, match=message):
        try_optimizer(read_jobs(["data.train=none", *given.split()], None)[""].optim, "cpu")


def test_cuda_graphs_are_off(monkeypatch):
    for name, backend in BACKENDS.items():
        monkeypatch.setitem(BACKENDS, name, replace(backend, fused_on=backend.fused_on or (8,)))
    monkeypatch.setattr("llmtrain.training.auto_settings.choose_attention", lambda *_: "sdpa")
    graphs = [
        choose_runtime_settings(settings(f"optim.name={name}"), 10, CPU).cuda_graphs
        for name in ("adamw", "torch.optim.SGD")
    ]
    assert graphs == [True, False]


def test_arguments_are_part_of_an_automatic_name():
    given = ("data.train=none", "optim.name=torch.optim.SGD")
    assert len({run_path(compose(*given, f"optim.args={each}")) for each in ("null", "{}", "{a: 1}", "{a: 2}")}) == 3


def train(world, *overrides):
    load_plugins(compose(*overrides))
    return run(world, *overrides)


CASES = {
    "lion": LION,
    "odd": ("optim.name=odd_state", "checkpoint.every=2"),
    "adafactor": ("optim.name=torch.optim.Adafactor",),
}


def on_two_ranks(world, common, folder):
    for name, case in CASES.items():
        layout = []
        if name == "adafactor":
            with pytest.raises(UserError, match=r"torch\.optim\.Adafactor needs unsharded matrices") as refusal:
                train(world, *common, *case, f"run.dir={folder}/refused")
            layout = re.findall(r"Set (\S+),", str(refusal.value))
        train(world, *common, *case, *layout, f"run.dir={folder}/{name}-moved", "train.stop_at=4")
    for stop_at in "null", "3", "null":
        place = "resumed" if (folder / "odd-two").exists() else "two"
        world.any(False)
        train(world, *common, *CASES["odd"], f"run.dir={folder}/odd-{place}", f"train.stop_at={stop_at}")
    with pytest.raises(UserError, match=r"mixes_late needs unsharded matrices \(it calls aten::mm\)"):
        take_steps(make_stepper(settings("optim.name=mixes_late", "model.layers=1"), world))
    take_steps(stepper := make_stepper(settings("optim.name=flat_state_late", "model.layers=1"), world))
    with pytest.raises(UserError, match="its state differs between ranks"):
        stepper.custom_state()


def test_it_equals_itself_on_two_ranks_and_resumes_bit_for_bit(small_run, tmp_path):
    common = (*small_run, *BRIEF)
    on_ranks(2, on_two_ranks, common, tmp_path)
    assert_same_bits(saved_tensors(tmp_path / "odd-resumed"), saved_tensors(tmp_path / "odd-two"))
    for name, case in CASES.items():
        one, moved, resumed = (tmp_path / f"{name}-{kind}" for kind in ("one", "moved", "again"))
        train(CPU, *common, *case, f"run.dir={one}")
        train(CPU, *common, *case, f"run.dir={moved}")
        assert column(moved, "train/loss") == pytest.approx(column(one, "train/loss"), abs=1e-4)
        torch.testing.assert_close(saved_tensors(moved), saved_tensors(one), atol=1e-4, rtol=0)
        for stop_at in "3", "null":
            train(CPU, *common, *case, f"run.dir={resumed}", f"train.stop_at={stop_at}")
        assert_same_bits(saved_tensors(resumed), saved_tensors(one))


def test_random_numbers_resume_too(small_run, tmp_path):
    for name, stop_at in ("straight", "null"), ("resumed", "3"), ("resumed", "null"):
        run(CPU, *small_run, *BRIEF, "optim.name=noisy", f"run.dir={tmp_path}/{name}", f"train.stop_at={stop_at}")
    assert_same_bits(saved_tensors(tmp_path / "resumed"), saved_tensors(tmp_path / "straight"))


@pytest.mark.parametrize(("damaged", "back_to"), [(13, 0), (43, 20)])
def test_a_rollback_restores_the_optimizer_state(small_run, tmp_path, damaged, back_to):
    steps = damaged + 7
    given = (*small_run, *BRIEF, f"train.steps={steps}", "checkpoint.every=20", "log.every=10")
    with injected_faults({damaged: weights_plus(math.nan)}):
        run(CPU, *given, "optim.name=torch.optim.Adam", f"run.dir={tmp_path}")
    assert [event["to"] for event in events(tmp_path) if event["event"] == "rollback"] == [back_to]
    tensors = saved_tensors(tmp_path)
    assert tensors["optim.blocks.0.attention.qkv.weight.step"] == tensors["optim.updates"] == steps


def test_a_run_imports_no_optimizer_until_the_command_names_it(small_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "strangers.py").write_text("import torch\nclass Mine(torch.optim.SGD): pass\n")
    importlib.invalidate_caches()
    llmtrain.train(*small_run, *BRIEF, "optim.name=strangers.Mine", "run.dir=run", "train.stop_at=2")
    del sys.modules["strangers"], registry._registered["optimizer"]["strangers.Mine"]  # As in a new process.

    assert main(["eval", "run"]) == 0
    branch = "train.branch_from=run", "run.dir=branch"
    for command in ["train", *branch], ["train", *small_run, *BRIEF, *branch], ["plan", "run.dir=run"]:
        assert main(command) == 1 and "runs only code that you name" in capsys.readouterr().err
    assert main(["train", "run.dir=run"]) == 1 and "strangers" not in sys.modules
    advice = shlex.split(re.search(r"add (\S+)\.", capsys.readouterr().err)[1])
    assert llmtrain.train("run.dir=run", *advice).step == 6


def test_the_memory_estimate_counts_its_state_and_the_planner_replicates_if_it_needs_unsharded_matrices():
    machine, small = Machine("cuda", 2, 2**34, torch.bfloat16, False), ("model.layers=1", "model.head_dim=16")
    sgd, amsgrad = (
        settings(*small, *each)
        for each in (["optim.name=torch.optim.SGD"], ["optim.name=torch.optim.Adam", "optim.args.amsgrad=true"])
    )
    less, more = (
        MemoryEstimator(config, machine).forward_backward("none", 1)["optimizer"] for config in (sgd, amsgrad)
    )
    assert more - less == pytest.approx(3 * 4 * size_of(sgd).matrix_parameters / 2, rel=0.01)
    assert fastest_layout(settings(*small, "optim.name=normalised"), machine).config.parallel.replicate == 2
    # This optimizer is registered only in this process.
    assert search_in_subprocess(settings(*small, "optim.name=odd_state"), replace(machine, device_type="cpu")).peak > 0
