"""Helpers for long benchmarks: a cache of finished runs, and a learning rate sweep."""

import json
import os
import subprocess
import sys
from pathlib import Path

import xxhash

ROOT = Path(__file__).resolve().parents[1]
LLMTRAIN = [sys.executable, "-P", "-u", "-m", "llmtrain"]
THIS_CHECKOUT = os.environ | {"PYTHONPATH": str(ROOT)}


def digest(*patterns):
    """A hash of the repository's files that match the patterns."""
    paths = sorted(path for pattern in patterns for path in ROOT.glob(pattern))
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
