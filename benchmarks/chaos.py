"""Inject faults into real `llmtrain train` processes. None may lose over two save intervals, or change the result.

python -m benchmarks.chaos [--seeds 0 60] [--folder FOLDER] [--small-disk FOLDER]      # From the repository's root.

Each seed chooses five faults and the steps at which they happen. Their exact timing depends on the machine.
"""

import argparse
import json
import os
import random
import resource
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from safetensors.numpy import load_file

from benchmarks.processes import Processes
from llmtrain.runs.folder import RunFolder

STEPS, EVERY, FAULTS_PER_SEED = 40, 4, 5
SETTINGS = (
    *("model.dim=32", "model.layers=1", "model.heads=4", "model.ffn_dim=40", "data.seq_len=32"),
    *("tokenizer.vocab_size=300", "train.batch_tokens=224", f"train.steps={STEPS}", f"checkpoint.every={EVERY}"),
    *("train.precision=fp32", "train.compile=false", "wandb.mode=disabled", "log.every=1"),
    *(f"eval.every={STEPS}", "eval.tokens=1024", "eval.sample_tokens=0"),
)
LOSS_TOLERANCE = 1e-3  # Between layouts.


class Trial:
    """One run, with a method per fault. Each method returns whether it injected its fault before the run ended."""

    def __init__(self, settings, folder, log, ranks, rng, small_disk, remote):
        self.corpus = Path(shutil.copy(log.with_name("corpus.jsonl"), log.with_name("in-use.jsonl")))
        self.scratch, self.remote = log.with_name("scratch"), RunFolder(log.with_name("remote")) if remote else None
        for stale in (folder, log.with_name("remote")):
            shutil.rmtree(stale, ignore_errors=True)
        self.own_settings = *settings, f"data.train={self.corpus}"
        self.settings = (
            *self.own_settings,
            f"run.dir={folder}",
            *[f"checkpoint.remote={log.with_name('remote')}"] * remote,
        )
        self.run, self.log, self.ranks, self.rng, self.small_disk = RunFolder(folder), log, ranks, rng, small_disk
        self.damaged, self.reached, self.lost_its_disk = 0, None, False

    def start(self, *settings, host="first"):
        self.began = datetime.now(UTC).isoformat(timespec="milliseconds")
        self.job = Processes((*self.settings, *settings), self.ranks, self.log, {"HOST": host})

    def has_started(self):
        return any(event["time"] >= self.began for event in self.events("start"))

    def events(self, name):
        return [event for event in _rows(self.run.events_file) if event["event"] == name]

    def step(self):
        return max((row["step"] for row in _rows(self.run.metrics_file)), default=0)

    def train_a_little(self, least=1):
        steps = self.rng.randint(least, least + EVERY)
        if not self.job.until(self.has_started):
            return False
        target = self.events("start")[-1]["step"] + steps
        return self.job.until(lambda: self.step() >= target)

    def saves_are_behind(self):
        return self.step() // EVERY * EVERY > max(self.run.saved_steps(), default=0)

    def is_mid_save(self):
        return any(self.run.checkpoints_folder.glob(".partial-*")) and self.saves_are_behind()

    def kill_while(self, condition):
        """Freeze the ranks and check `condition` again, so that it is still true when they are killed."""
        while self.job.until(condition):
            time.sleep(self.rng.uniform(0, 0.004))
            self.job.send(signal.SIGSTOP)
            time.sleep(0.02)
            if condition():
                self.job.send(signal.SIGKILL)
                return True
            self.job.send(signal.SIGCONT)
        return False

    def kill(self):
        """Kill one rank only, so that the others have to notice."""
        if self.train_a_little():
            time.sleep(self.rng.uniform(0, 0.02))
            self.job.send(signal.SIGKILL, [self.rng.choice(self.job.ranks)])
        return -signal.SIGKILL in self.job.wait()

    def kill_at_start(self):
        moment = time.monotonic() + self.rng.uniform(0, 1)
        return self.job.until(lambda: time.monotonic() >= moment) and self.kill_while(lambda: True)

    def kill_mid_save(self):
        return self.train_a_little() and self.kill_while(self.is_mid_save)

    def flipped_byte(self):
        def flip(path):
            content = bytearray(path.read_bytes())
            content[self.rng.randrange(len(content))] ^= 1 << self.rng.randrange(8)
            path.write_bytes(content)

        return self._damage(flip)

    def truncated_file(self):
        return self._damage(lambda path: os.truncate(path, self.rng.randrange(path.stat().st_size)))

    def missing_file(self):
        return self._damage(Path.unlink)

    def _damage(self, corrupt):
        """Corrupt the newest checkpoint between saves. Losing a save in progress too would count as two faults."""
        if not self.train_a_little(EVERY):
            return False
        if not self.kill_while(lambda: len(self.run.saved_steps()) > 1 and not self.saves_are_behind()):
            return False
        self.job.wait()
        corrupt(self.rng.choice(sorted(self.run.checkpoints()[-1].iterdir())))
        self.damaged += 1
        return True

    def full_disk(self):
        """Fill the small disk. If there is none, limit the processes' file size instead."""
        if not self.train_a_little():
            return False
        room, filler = self.rng.randrange(40_000, 100_000), self.run.path.parent / "filler"
        if self.small_disk:
            with suppress(OSError), filler.open("wb") as file:
                for _ in range(shutil.disk_usage(filler).total // 4096):
                    file.write(bytes(4096))
            os.truncate(filler, filler.stat().st_size - self.rng.choice([0, room]))
        else:
            for process in self.job.ranks:
                with suppress(ProcessLookupError):
                    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (room, room))
        failed = any(self.job.wait())
        filler.unlink(missing_ok=True)
        message = self.log.read_text()
        assert not failed or "No space left" in message or "File too large" in message, message
        return failed

    def other_ranks(self):
        self.ranks = self.rng.choice([count for count in (1, 2, 3) if count != self.ranks])
        return self.train_a_little() and self.kill_while(lambda: True)

    def stop(self):
        injected = self.train_a_little()
        self.job.send(signal.SIGTERM, [self.rng.choice(self.job.ranks)])
        self.job.wait()
        return injected

    def interrupt(self, saves=1):
        """Kill the job once it has `saves` checkpoints, to prepare for a user's mistake."""
        if not (self.train_a_little() and self.kill_while(lambda: len(self.run.saved_steps()) >= saves)):
            return False
        self.job.wait()
        self.reached = self.step()
        shutil.rmtree(self.scratch, ignore_errors=True)
        return True

    def by_mistake(self, *settings):
        """Run a wrong command for a few steps, and then kill or stop it. The caller restarts the right one."""
        self.start(*settings)
        self.train_a_little()
        self.job.send(self.rng.choice([signal.SIGKILL, signal.SIGTERM]))
        self.job.wait()
        assert self.has_started(), self.log.read_text()
        return True

    def lengthened(self):
        return self.interrupt() and self.by_mistake(f"train.steps={10 * STEPS}")

    def went_back(self):
        if not self.interrupt(saves=2):
            return False
        return self.by_mistake(f"checkpoint.from_step={self.rng.choice(self.run.saved_steps()[:-1])}", "optim.lr=0.01")

    def changed_key(self):
        if injected := self.interrupt():
            self.start(self.rng.choice(["model.layers=2", "run.seed=1", "train.steps=1"]))
            assert set(self.job.wait()) == {1}, self.log.read_text()
        return injected

    def run_experiment(self, *settings):
        other = *self.own_settings, f"run.dir={self.scratch}", "optim.lr=0.01", f"train.steps={STEPS + 1}"
        Processes((*other, *settings, f"train.stop_at={self.reached + EVERY}"), 1, self.log).succeed()
        return True

    def branched(self):
        return self.interrupt() and self.run_experiment(f"train.branch_from={self.run.path}")

    def copied(self):
        return self.interrupt() and shutil.copytree(self.run.path, self.scratch) and self.run_experiment()

    def repaired_file(self):
        if injected := self.interrupt():
            original = self.corpus.read_bytes()
            self.corpus.write_bytes(original[: self.rng.randrange(len(original) // 2)])
            self.start()
            assert set(self.job.wait()) == {1}, self.log.read_text()
            self.corpus.write_bytes(original)
        return injected

    def empty_disk(self):
        """Uploads may lag without limit, so this waits until the remote is at most one save behind."""

        def is_uploaded():
            there = [int(file.parent.name[-8:]) for file in self.remote.checkpoints_folder.glob("step-????????/m*")]
            return there and max(there) >= self.step() - 2 * EVERY

        if injected := self.train_a_little() and self.kill_while(is_uploaded):
            self.job.wait()
            self.reached, self.lost_its_disk = self.step(), True
            shutil.rmtree(self.run.path)
        return injected

    def frozen_job(self):
        """Freeze the job, let another host take over, and then unfreeze it."""
        if not self.train_a_little():
            return False
        frozen = self.job
        frozen.send(signal.SIGSTOP)
        time.sleep(0.02)
        if self.step() == STEPS:
            frozen.send(signal.SIGCONT)
            return False
        self.start(host="second")
        self.train_a_little()
        frozen.send(signal.SIGCONT)
        assert all(frozen.wait()), self.log.read_text()
        self.job.send(signal.SIGKILL)
        return True

    def vanished_folder(self):
        if not self.train_a_little() or self.step() > STEPS - 2 * EVERY:
            return False
        away = self.run.path.rename(self.run.path.with_name("away"))
        time.sleep(self.rng.uniform(0.1, 1))
        away.rename(self.run.path)
        return self.train_a_little(EVERY + self.step() - self.events("start")[-1]["step"]) and self.kill()

    def inject(self, fault):
        """Return the steps that the fault cost, or None if the run ended first. Either way, restart the job."""
        injected = getattr(self, fault)()
        statuses = self.job.wait()
        assert injected or not any(statuses), self.log.read_text()
        reached, self.reached = self.reached or self.step(), None
        self.start()
        if not injected:
            return None
        self.job.until(self.has_started)
        assert self.has_started(), self.log.read_text()
        return max(0, reached - self.events("start")[-1]["step"])

    def finish(self):
        self.job.succeed()
        assert [row["step"] for row in self.run.metrics()] == list(range(1, STEPS + 1))
        assert self.lost_its_disk or len(self.events("damaged")) == self.damaged
        assert not self.remote or final_bits(self.remote) == final_bits(self.run)
        return self.run


def _rows(path):
    """Read a log that is being written. It is polled often, so it is parsed only when it has changed."""
    return _parsed(path.read_bytes() if path.exists() else b"")


@lru_cache(4)
def _parsed(content):
    rows = []
    for line in content.splitlines():
        with suppress(ValueError):
            rows.append(json.loads(line))
    return rows


def final_bits(run):
    """The weights and the optimizer's state."""
    files = sorted(run.checkpoints()[-1].glob("*.safetensors"))
    return [{name: values.tobytes() for name, values in load_file(path).items()} for path in files]


def write_corpus(path):
    words = [f"{start}{end}" for start in ("ba", "do", "ki", "mu", "se") for end in ("l", "rn", "st", "x", "mp")]
    rng = random.Random(0)
    texts = (" ".join(rng.choices(words, range(1, 26), k=rng.randint(2, 60))) for _ in range(400))
    path.write_text("\n".join(json.dumps({"text": text}) for text in texts))


FAULTS = (
    "kill",
    "kill",
    "kill_at_start",
    "kill_mid_save",
    "flipped_byte",
    "truncated_file",
    "missing_file",
    "full_disk",
)

MISTAKES = (
    *("stop", "lengthened", "went_back", "changed_key", "branched", "copied", "repaired_file"),
    *("frozen_job", "vanished_folder"),
)


def planned(seed):
    """A seed's initial number of ranks and its faults.

    Out of every eight seeds, one has two ranks, one changes the layout, and three use a remote.
    """
    rng = random.Random(seed)
    faults = ["kill_mid_save", rng.choice(FAULTS), *rng.sample(MISTAKES, FAULTS_PER_SEED - 2)]
    if seed % 8 in (1, 3, 5):
        faults[0] = "empty_disk"
    if seed % 8 == 7:
        faults[-2:] = ["other_ranks"] * 2
    return 1 + (seed % 8 == 3), rng.sample(faults, len(faults))


def campaign(plans, scratch, small_disk=None):
    """Yield each fault with the steps that it cost, and for each finished run how it compares with the reference."""
    if not (scratch / "corpus.jsonl").exists():
        write_corpus(scratch / "corpus.jsonl")
    settings = (*SETTINGS, f"data.cache_dir={scratch}/cache")
    log = scratch / "output"
    for seed, (ranks, faults) in plans.items():
        reference, rng, faults = RunFolder(scratch / f"reference-{ranks}"), random.Random(seed), list(faults)
        if not reference.checkpoint(STEPS).exists():
            Processes(
                (*settings, f"data.train={scratch}/corpus.jsonl", f"run.dir={reference.path}"), ranks, log
            ).succeed()
        remote = "empty_disk" in faults
        while faults:
            trial = Trial(settings, (small_disk or scratch) / f"seed-{seed}", log, ranks, rng, small_disk, remote)
            changes_layout = "other_ranks" in faults
            trial.start()
            while faults:
                if faults[0] == "kill_at_start":  # The running job is past its start.
                    trial.job.send(signal.SIGKILL)
                    trial.job.wait()
                    trial.start()
                if (lost := trial.inject(faults[0])) is None:
                    break
                assert lost <= 2 * EVERY, f"Seed {seed}: {faults[0]} cost {lost} steps."
                yield faults.pop(0), lost
            run = trial.finish()
            if changes_layout:
                difference = abs(run.metrics()[-1]["val/loss"] - reference.metrics()[-1]["val/loss"])
                assert difference < LOSS_TOLERANCE, f"Seed {seed}: the loss is off by {difference}."
                yield "ends close", difference
            else:
                assert final_bits(run) == final_bits(reference), f"Seed {seed}: the weights differ."
                yield "ends bit-equal", 0
            shutil.rmtree(run.path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 60), metavar=("FIRST", "END"))
    parser.add_argument("--folder", type=Path, help="keep results here, and skip the seeds that have one")
    parser.add_argument("--small-disk", type=Path, help="an empty filesystem of about 16 MB, to run on and to fill")
    args = parser.parse_args()
    if args.small_disk and shutil.disk_usage(args.small_disk).total > 2**28:
        parser.error("--small-disk gets filled up, so give a dedicated filesystem of at most 256 MB.")
    counts, worst = Counter(), Counter()
    with tempfile.TemporaryDirectory() as temporary:
        (scratch := (args.folder or Path(temporary)).absolute()).mkdir(exist_ok=True)
        for seed in range(*args.seeds):
            if not (result := scratch / f"seed-{seed}.json").exists():
                result.write_text(json.dumps(list(campaign({seed: planned(seed)}, scratch, args.small_disk))))
                print(f"seed {seed}: {result.read_text()}", flush=True)
            for what, cost in json.loads(result.read_text()):
                counts[what] += 1
                worst[what] = max(worst[what], cost)
    print(
        f"Saving every {EVERY} steps. The worst case is in steps lost, or for a finished run, the difference in loss."
    )
    for what in sorted(counts):
        print(f"{what:16} {counts[what]:4} times, at worst {worst[what]:.2g}")


if __name__ == "__main__":
    main()
