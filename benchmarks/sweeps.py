"""Finished runs that are kept between calls, and the search for a rate."""

import json
import os
import subprocess
import sys
from pathlib import Path


class Ledger:
    """Results by their arguments, so that a benchmark of hours goes on where it was stopped."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / "results.jsonl"
        self.path.touch()

    def result(self, make, **arguments):
        for row in map(json.loads, self.path.read_text().splitlines()):
            if row["arguments"] == arguments:
                return row["result"]
        result = make(**arguments)
        with self.path.open("a") as file:
            print(json.dumps({"arguments": arguments, "result": result}), file=file)
        print(arguments, result, flush=True)
        return result


def sweep(loss_at, middle, factor):
    """Losses by rate, from `middle` outwards until the best has a worse one on each side."""
    losses, best = {}, 0
    while missing := [power for power in (best, best - 1, best + 1) if power not in losses]:
        rate = float(f"{middle * factor ** missing[0]:.2g}")
        losses[missing[0]] = loss_at(rate), rate
        best = min(losses, key=losses.get)
    return {rate: loss for _, (loss, rate) in sorted(losses.items())}


def llmtrain(*arguments):
    """Run the command as a user does."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parents[1])}
    done = subprocess.run(
        [sys.executable, "-m", "llmtrain", *map(str, arguments)], env=environment, capture_output=True
    )
    if done.returncode:
        sys.exit(done.stderr.decode())


def logged(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
