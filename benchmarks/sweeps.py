"""Helpers for long benchmarks: a cache of finished runs, a learning rate sweep, and how to start each framework."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import xxhash

ROOT = Path(__file__).resolve().parents[1]
LLMTRAIN = [sys.executable, "-P", "-u", "-m", "llmtrain"]
LITGPT = "litgpt==0.5.13"
THIS_CHECKOUT = os.environ | {"PYTHONPATH": str(ROOT)}


def digest(*patterns, root=ROOT):
    """A hash of the files under `root` that match the patterns."""
    paths = sorted(path for pattern in patterns for path in root.glob(pattern))
    return xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in paths))


def source_digest():
    return digest("llmtrain/**/*.py", "configs/**/*.yaml")


class ResultCache:
    """Stores each result under its arguments, so that an interrupted benchmark resumes."""

    def __init__(self, folder, **scope):
        """`scope` is everything else that a result depends on."""
        self.scope = scope
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / "results.jsonl"
        self.path.touch()

    def result(self, make, **arguments):
        for row in map(json.loads, self.path.read_text().splitlines()):
            if row["arguments"] == self.scope | arguments:
                return row["result"]
        result = make(**arguments)
        with self.path.open("a") as file:
            print(json.dumps({"arguments": self.scope | arguments, "result": result}), file=file)
        print(arguments, result, flush=True)
        return result


def sweep(loss_at, middle, factor):
    """Return the loss for each learning rate. It searches outwards from `middle` until the best is not at an edge."""
    losses, best = {}, 0
    while missing := [power for power in (best, best + 1, best - 1) if power not in losses]:
        lr = float(f"{middle * factor ** missing[0]:.2g}") if missing[0] else middle
        losses[missing[0]] = loss_at(lr), lr
        best = min(losses, key=losses.get)
    return {lr: loss for _, (loss, lr) in sorted(losses.items())}


def llmtrain(*arguments):
    """Run the command as a user does."""
    done = subprocess.run([*LLMTRAIN, *map(str, arguments)], env=THIS_CHECKOUT, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())


def litgpt_python():
    """litgpt's pins clash with ours, so it gets an environment of its own, with the same torch."""
    python = ROOT / ".venv-litgpt/bin/python"
    if not (ready := ROOT / ".venv-litgpt/ready").exists():
        subprocess.run([sys.executable, "-m", "venv", ready.parent], check=True)
        same_torch = f"torch=={version('torch').partition('+')[0]}"
        subprocess.run([python, "-m", "pip", "install", "--quiet", same_torch, LITGPT], check=True)
        ready.touch()
    return python
