"""Finished runs that are kept between calls, and the search for a rate."""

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
    """Of some of the checkout's files."""
    paths = sorted(path for pattern in patterns for path in ROOT.glob(pattern))
    return xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in paths))


def our_code():
    return digest("llmtrain/**/*.py", "configs/**/*.yaml")


class MemoryTracker:
    """Results by their arguments, so that a benchmark of hours goes on where it was stopped."""

    def __init__(self, folder, **scope):
        """`scope` is all else that a result depends on."""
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
    """Losses by rate, from `middle` outwards until the best has a worse one on each side."""
    losses, best = {}, 0
    while missing := [power for power in (best, best + 1, best - 1) if power not in losses]:
        rate = float(f"{middle * factor ** missing[0]:.2g}") if missing[0] else middle
        losses[missing[0]] = loss_at(rate), rate
        best = min(losses, key=losses.get)
    return {rate: loss for _, (loss, rate) in sorted(losses.items())}


def llmtrain(*arguments):
    """Run the command as a user does."""
    done = subprocess.run([*LLMTRAIN, *map(str, arguments)], env=THIS_CHECKOUT, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
