"""Time each command, start-up with a warm compile cache, and the training loop's overhead.

    python benchmarks/commands.py [KEY=VALUE ...]

The settings describe the run that is trained, and then opened by the other commands. The default is the demo.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from sweeps import LLMTRAIN, THIS_CHECKOUT, llmtrain

from llmtrain.cli import main as command
from llmtrain.step.stepper import Stepper
from llmtrain.training import loop
from llmtrain.training.guard.spikes import Guard
from llmtrain.training.job import Job
from llmtrain.training.saver import Saver


def loop_overhead(settings):
    """The time spent on logging, the guard and checkpoints, as a fraction of the time spent on steps.

    It synchronises after each step. Otherwise the GPU's work would be charged to the next call that waits for it.
    """
    calls = defaultdict(list)

    def timed(owner, name, clock=time.perf_counter):
        original = getattr(owner, name)

        def wrapper(*arguments):
            began, result = clock(), original(*arguments)
            if name == "step":
                result["loss"].item()
            calls[name].append(clock() - began)
            return result

        return mock.patch.object(owner, name, wrapper)

    with ExitStack() as stack:
        for target in ((loop, "loop"), (Stepper, "step"), (Job, "fetch"), (Job, "evaluate"), (Guard, "should_apply")):
            stack.enter_context(timed(*target))
        stack.enter_context(timed(Saver, "_write", time.thread_time))
        if command(["train", *settings]):
            sys.exit(1)
    seconds = {name: sum(each) for name, each in calls.items()}
    between = seconds["loop"] - seconds["step"] - seconds["fetch"] - seconds["evaluate"]
    return (between + seconds["should_apply"] + seconds["_write"]) / sum(calls["step"][1:])  # The first may compile.


def seconds_to_first_step(settings):
    began = time.perf_counter()
    arguments = [*LLMTRAIN, "train", *settings, "train.compile=true", "train.stop_at=1"]
    with subprocess.Popen(
        arguments, env=THIS_CHECKOUT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        [seconds] = [time.perf_counter() - began for line in process.stdout if line.startswith("step 1/")]
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    settings = parser.parse_args().settings

    with tempfile.TemporaryDirectory() as name:
        folder, run = Path(name), Path(name, "run")
        print(f"logging, the guard and checkpoints: {loop_overhead([*settings, f'run.dir={run}']):.2%} of the steps")
        _, warm = (seconds_to_first_step([*settings, f"run.dir={folder / start}"]) for start in ("first", "second"))
        print(f"to the first step, with a warm compile cache: {warm:.1f} s")
        for arguments in (
            ["--help"],
            ["train", "--cfg", "job"],
            ["submit", "--dry-run", *settings, f"run.dir={folder / 'job'}"],
            ["status", run],
            ["stop", run],
            ["prepare", *settings, f"data.cache_dir={folder / 'cache'}"],
            ["tokenizer", folder / "tokenizer.model", *(each for each in settings if each.startswith("data."))],
            ["doctor"],
            ["plan", "model=1b", "plan.gpus=8"],
            ["eval", run],
            ["generate", run, "--prompt", "The"],
            ["export", run, folder / "export"],
            ["report", run],
        ):
            began = time.perf_counter()
            llmtrain(*arguments)
            print(f"{arguments[0]}: {time.perf_counter() - began:.2f} s", flush=True)


if __name__ == "__main__":
    main()
