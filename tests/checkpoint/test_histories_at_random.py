"""Random sequences of user commands and machine failures. No action may lose a saved step.

Set LLMTRAIN_HISTORY_SEEDS for more seeds than CI has time for.
"""

import os
import random
import shutil
import threading
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pytest
import yaml

from llmtrain.checkpoint.manifest import read_manifest
from llmtrain.errors import UserError
from llmtrain.optim.optimizer import Optimizer
from llmtrain.runs import lease
from llmtrain.runs.folder import RunFolder
from llmtrain.storage.store import Store
from llmtrain.training.job import Job
from tests.helpers import CPU, assert_same_bits, files_in, run, saved_tensors

ACTIONS_PER_SEED = 14
LEARNING_RATES = (0.01, 0.02, 0.03)

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")


class Killed(BaseException):
    pass


@contextmanager
def killed_at(write):
    """From its nth write on, to the folder or to the remote, the job writes nothing more."""
    left = [write]

    def dying(original):
        def method(self, *arguments):
            left[0] -= threading.current_thread().name != "lease"
            if left[0] <= 0:
                raise Killed
            return original(self, *arguments)

        return method

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunFolder, "write", dying(RunFolder.write))
        patch.setattr(Store, "_modify", dying(Store._modify))
        try:
            yield
        except Killed:
            pass
        finally:
            left[0] = 0
            for thread in threading.enumerate():
                if thread.name in ("save", "upload"):
                    thread.join()


@dataclass(frozen=True)
class Command:
    steps: int = 10
    lr: float = LEARNING_RATES[0]

    def settings(self):
        return f"train.steps={self.steps}", f"optim.lr={self.lr}"


def trace(rows, last):
    """What each step up to `last` was trained with, and its loss."""
    return tuple((row["step"], row["steps"], row["lr"], row["train/loss"]) for row in rows if row["step"] <= last)


def saved_traces(folder):
    """Every sequence of steps that the folder has both the metrics and a last checkpoint for."""
    logs = [folder, *map(RunFolder, folder.superseded_folder.glob("*"))]
    found = set()
    for manifest in folder.checkpoints_folder.glob("step-*/manifest.json"):
        train = read_manifest(manifest.parent).state["train"]
        loss = train["history"]["recent"][-1][0]
        traces = (trace(each.metrics(), train["step"]) for each in logs)
        found |= {each for each in traces if each and each[-1][0] == train["step"] and each[-1][3] == loss}
    return found


class User:
    def __init__(self, small_run, root, rng, remote):
        self.root, self.rng, self.run = root, rng, RunFolder(root / "run")
        self.corpus = root / "train.jsonl"
        shutil.copy(next(each for each in small_run if each.startswith("data.train=")).partition("=")[2], self.corpus)
        self.base = *small_run, f"data.train={self.corpus}", "model.layers=1", "eval.every=99", "eval.sample_tokens=0"
        self.remote = RunFolder(root / "remote") if remote else None
        self.command, self.finished, self.must_survive, self.others = Command(), {}, set(), 0
        self.start("checkpoint.every=2", "checkpoint.keep=2", "train.stop_at=3")

    def step(self):
        return self.run.saved_steps()[-1]

    def train_with(self, command, *settings):
        remote = [f"checkpoint.remote={self.remote.path}"] if self.remote else []
        return run(CPU, *self.base, *remote, f"run.dir={self.run.path}", *command.settings(), *settings)

    def start(self, *settings, command=None):
        """A quarter of the starts are first killed at a random write, and then repeated as a scheduler would."""
        command = command or self.command
        if self.rng.random() < 0.25:
            with killed_at(self.rng.randint(1, 40)):
                self.train_with(command, *settings)
            self.must_survive |= saved_traces(self.run)
        outcome = self.train_with(command, *settings)
        self.command = command
        if outcome.step == command.steps:
            self.finished[command] = trace(self.run.metrics(), outcome.step)
        return outcome

    def refused(self, command, advice, *settings):
        before = files_in(self.root)
        with pytest.raises(UserError, match=advice):
            self.train_with(command, *settings)
        assert files_in(self.root) == before

    def stop_soon(self, step=None):
        return f"train.stop_at={(step or self.step()) + self.rng.randint(0, 4)}"

    def train(self):
        assert self.start().step == self.command.steps

    def stop(self):
        before = self.step()
        assert self.start(self.stop_soon()).step >= before

    def kill(self):
        with killed_at(self.rng.randint(5, 50)):
            self.train_with(self.command)
        self.must_survive |= saved_traces(self.run)
        self.stop()

    def lengthen(self):
        self.start(self.stop_soon(), command=replace(self.command, steps=self.command.steps + self.rng.choice([2, 6])))

    def go_back(self):
        step = self.rng.choice(self.run.saved_steps())
        command = replace(self.command, lr=self.rng.choice(LEARNING_RATES)) if step < self.command.steps else None
        stop_at = self.stop_soon(step)
        outcome = self.start(f"checkpoint.from_step={step}", stop_at, command=command)
        assert outcome.step == min(self.command.steps, int(stop_at.partition("=")[2]))
        self.start("train.stop_at=1")  # Start once without `from_step`, so that it can take effect again.

    def repeat_a_finished_command(self):
        if others := [command for command in self.finished if command != self.command]:
            command = self.rng.choice(others)
            latest = next((each for each in self.run.lineage().set_aside() if made_by(each, command)), None)
            successor = latest and self.run.lineage().successor(latest)
            if latest and latest.set_aside.last_step == command.steps and not made_by(successor, command):
                assert not self.start(command=command).trained

    def change_a_key(self):
        command = replace(self.command, lr=self.rng.choice([lr for lr in LEARNING_RATES if lr != self.command.lr]))
        returns = any(made_by(each, command) for each in self.run.lineage().set_aside())
        if self.step() == command.steps and not returns:
            self.refused(command, "has finished")
        elif self.step() < command.steps:
            self.start(self.stop_soon(), command=command)

    def branch(self):
        parent, before = self.rng.choice(sorted(self.run.checkpoints_folder.glob("step-*"))), files_in(self.run.path)
        step = read_manifest(parent).state["train"]["step"]
        run(CPU, *self.base, f"train.branch_from={parent}", f"run.dir={self.new_folder()}", f"train.steps={step + 1}")
        assert files_in(self.run.path) == before

    def experiment_in_a_copy(self):
        before = files_in(self.run.path), self.remote and files_in(self.remote.path)
        copy = shutil.copytree(self.run.path, self.new_folder())
        run(
            CPU,
            *self.base,
            f"run.dir={copy}",
            f"train.steps={self.command.steps + 1}",
            "optim.lr=0.05",
            self.stop_soon(),
        )
        assert (files_in(self.run.path), self.remote and files_in(self.remote.path)) == before

    def repair_a_file(self):
        original = self.corpus.read_bytes()
        self.corpus.write_bytes(original[: len(original) // 2])
        self.refused(self.command, r"train\.jsonl")
        self.corpus.write_bytes(original)
        self.stop()

    def restore_on_an_empty_disk(self):
        if self.remote:
            step = self.step()
            shutil.rmtree(self.run.path)
            assert self.start("train.stop_at=1").step == step

    def new_folder(self):
        self.others += 1
        return self.root / f"other-{self.others}"

    def check(self):
        folder, step = self.run, self.step()
        rows, settings = folder.metrics(), read_manifest(folder.checkpoint(step)).state["settings"]
        assert [row["step"] for row in rows] == list(range(1, step + 1))
        config = yaml.safe_load(folder.config_file.read_text())
        described = config["train"]["steps"], config["optim"]["lr"]
        assert described == (settings["train.steps"], settings["optim.lr"]) == (rows[-1]["steps"], rows[-1]["lr"])
        assert (config["checkpoint"]["every"], config["checkpoint"]["keep"]) == (2, 2)

        saved = saved_traces(folder) | (saved_traces(self.remote) if self.remote else set())
        assert set(self.finished.values()) <= saved
        for steps in self.must_survive:
            assert any(each[: len(steps)] == steps for each in saved), f"These steps are lost: {steps}"
        self.must_survive |= saved
        if self.remote:
            assert self.remote.metrics() == rows and self.remote.saved_steps()[-1] == step
            assert saved_traces(folder) <= saved_traces(self.remote) | rotating(folder)

    def replay(self, monkeypatch):
        """Compare with an uninterrupted run that uses each step's logged settings."""
        rows, schedule = self.run.metrics(), Optimizer.schedule

        def as_logged(optimizer, step, _):
            optimizer.config = replace(optimizer.config, lr=rows[step - 1]["lr"])
            schedule(optimizer, step, rows[step - 1]["steps"])

        monkeypatch.setattr(Optimizer, "schedule", as_logged)
        folder = run(
            CPU, *self.base, f"run.dir={self.new_folder()}", "train.steps=99", f"train.stop_at={len(rows)}"
        ).folder
        assert_same_bits(saved_tensors(folder), saved_tensors(self.run.path))


def made_by(history, command):
    same = Command(history.settings["train.steps"], history.settings["optim.lr"]) == command
    return same and not (history.set_aside and history.set_aside.reason == "settings changed")


def rotating(folder):
    """A slow upload may skip these."""
    return {trace(folder.metrics(), step) for step in folder.saved_steps()[:-1]}


ACTIONS = [
    *(User.train, User.stop, User.kill, User.lengthen, User.go_back, User.repeat_a_finished_command, User.change_a_key),
    *(User.branch, User.experiment_in_a_copy, User.repair_a_file, User.restore_on_an_empty_disk),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("LLMTRAIN_HISTORY_SEEDS", 4))))
def test_no_sequence_of_actions_loses_a_saved_step(small_run, tmp_path, monkeypatch, seed):
    measure = Job.measure

    def with_settings(job, report):
        return measure(job, report) | {"steps": job.steps, "lr": job.config.optim.lr}

    monkeypatch.setattr(Job, "measure", with_settings)
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.05)
    rng = random.Random(seed)
    user = User(small_run, tmp_path, rng, remote=seed % 2)
    actions = ACTIONS + rng.choices(ACTIONS[:7], k=ACTIONS_PER_SEED - len(ACTIONS))
    for action in rng.sample(actions, len(actions)):
        print(action.__name__, user.command, user.run.checkpoint_names())
        action(user)
        user.check()
    user.replay(monkeypatch)
