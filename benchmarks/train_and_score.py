"""The process of one run in `ladder.py`. It trains a model with one framework, times it and scores it."""

import gc
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from shapes import SHAPES

import llmtrain
from llmtrain.runtime.device import claim_device, compute_dtype, device_name, peak_memory_bytes


class Timer:
    """Counts processor seconds on a CPU, and wall-clock seconds on a GPU."""

    def __init__(self, device, steps, started):
        self.device, self.steps, self.started, self.step = device, steps, started, 0

    def now(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()
            return time.time() - self.started
        return sum(os.times()[:4])  # All threads, and the child processes that have ended.

    def step_done(self):
        self.step += 1
        if self.step == 1:
            self.first = self.now()
        if self.step == self.steps:
            self.last, self.peak_bytes = self.now(), peak_memory_bytes(self.device)

    def result(self):
        """Step 1 compiles, so `train_s` counts it as an average step. `total_s` includes it and the start-up."""
        return {
            "train_s": (self.last - self.first) * self.steps / (self.steps - 1),
            "total_s": self.last,
            "peak_gib": self.peak_bytes / 2**30,
            "warm_cache": not torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"],
        }


def rows_of(path, seq_len):
    """[rows, seq_len + 1] token ids. A row's last token is the next row's first."""
    return torch.from_numpy(np.memmap(path, np.int32, "c")).unfold(0, seq_len + 1, seq_len)


def micro_batches(path, shape, device, seed):
    """The file's rows in random order."""
    rows = rows_of(path, shape.seq_len)
    for indices in torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed)).split(shape.micro_rows):
        batch = rows[indices].long()
        yield batch.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else batch


@torch.no_grad()
def validation_loss(logits, path, shape, device):
    """The evaluator for all frameworks: the full softmax, on every token of dense causal rows."""
    rows, total = rows_of(path, shape.seq_len), 0.0
    for batch in rows.to(device).long().split(min(16, shape.micro_rows)):
        predicted = logits(batch[:, :-1].contiguous()).float().flatten(0, 1)
        total += F.cross_entropy(predicted, batch[:, 1:].flatten(), reduction="sum").item()
    return total / rows[:, 1:].numel()


def train_llmtrain(shape, timer, folder, precision, seed, settings):
    class StepTimer(llmtrain.Callback):
        def on_step(self, trainer):
            timer.step = trainer.step - 1  # A rollback repeats steps.
            timer.step_done()

    result = llmtrain.train(
        *shape.settings(),
        f"run.dir={json.dumps(str(folder / 'run'))}",
        f"train.steps={timer.steps}",
        f"train.precision={precision}",
        f"run.seed={seed}",
        "train.compile=true",
        "wandb.mode=disabled",
        # The peers neither evaluate nor save on the way. This run does both once, after the timer has stopped.
        f"eval.tokens={shape.batch_tokens}",
        f"eval.every={timer.steps}",
        "eval.sample_tokens=0",
        "checkpoint.minutes=1e6",
        *settings,
        callbacks=[StepTimer()],
    )
    gc.collect()
    model = llmtrain.load(result.folder, dtype="fp32")
    return model.transformer, model


def train_library(name, shape, timer, batches, precision, lr_scale):
    from peers import trainer

    peer_name, recipe = name.split("-")
    dtype = compute_dtype(precision, timer.device)
    peer, take_step = trainer(peer_name, recipe, shape, timer.device, dtype, lr_scale)
    for step in range(1, timer.steps + 1):
        take_step(torch.cat([next(batches) for _ in range(shape.rows // shape.micro_rows)]), step, timer.steps)
        timer.step_done()
    return peer.model, peer.logits


def main(framework, rung, steps, seed, precision, lr_scale, settings, train_file, val_file, nanochat, started):
    shape, device = SHAPES[rung], claim_device()
    timer, batches = Timer(device, steps, started), micro_batches(train_file, shape, device, seed)
    torch.manual_seed(seed)
    with tempfile.TemporaryDirectory() as folder:
        if framework == "llmtrain":
            model, logits = train_llmtrain(shape, timer, Path(folder), precision, seed, settings)
        elif framework == "nanochat":
            from nanochat_peer import train_nanochat

            os.environ["NANOCHAT_BASE_DIR"] = folder
            model, logits = train_nanochat(Path(nanochat), shape, timer, batches, precision, lr_scale, seed, settings)
        else:
            model, logits = train_library(framework, shape, timer, batches, precision, lr_scale)
        return timer.result() | {
            "loss": validation_loss(logits, val_file, shape, device),
            "parameters": sum(weight.numel() for weight in model.parameters()),
            "device": device_name(device),
        }


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(**json.loads(sys.argv[1]))))
