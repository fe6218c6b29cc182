"""How long a save pauses training, compared with a blocking, synced `torch.save` of the same state.

python benchmarks/saving.py [KEY=VALUE ...]
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from llmtrain.config.compose import compose
from llmtrain.runs.folder import RunFolder
from llmtrain.runtime.world import join_world
from llmtrain.training.setup import start

# 105M parameters. AdamW has the larger state, and a step that a CPU can take in a second.
SETTINGS = (
    *("data.train=demo:shakespeare", "model.dim=768", "model.layers=14", "tokenizer.vocab_size=4096", "optim=adamw"),
    *("data.seq_len=64", "train.batch_tokens=64", "train.steps=1000", "train.compile=false", "train.precision=fp32"),
    *("checkpoint.keep=1", "wandb.mode=disabled"),
)
SAVES = 4


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def blocking_save(job, path):
    with path.open("wb") as file:
        torch.save({name: shard.local for name, shard in job.stepper.tensors().items()}, file)
        file.flush()
        os.fsync(file.fileno())


def measure(job, folder):
    def step():
        return timed(lambda: job.step(job.fetch())["loss"].item())

    step()
    for number in range(SAVES + 1):
        usual = statistics.mean(step() for _ in range(2))
        paused, slowed = timed(job.save), 0.0
        while not job.saver.writing.done():
            slowed += step() - usual
        blocking = timed(lambda: blocking_save(job, folder / "state.pt"))
        (folder / "state.pt").unlink()
        print(
            f"save {number + 1}: paused {paused:.3f} s, torch.save {blocking:.3f} s ({paused / blocking:.1%}); "
            f"the steps during the write took {slowed:+.2f} s more, at {usual:.2f} s each",
            flush=True,
        )
        yield paused / blocking


def main():
    with (
        tempfile.TemporaryDirectory(dir=".") as folder,
        join_world() as world,
        start(compose(*SETTINGS, *sys.argv[1:]), RunFolder(Path(folder, "run")), world) as job,
    ):
        print(f"{sum(weight.numel() for weight in job.stepper.model.parameters()):,} parameters")
        _, *fractions = measure(job, Path(folder))
    print(f"After the first, at most {max(fractions):.1%} of a blocking save.")


if __name__ == "__main__":
    main()
