"""One process of `time_to_loss.py`: it trains a baseline or loads llmtrain's export, and scores the model."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from peers import trainer
from shapes import SHAPES

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from llmtrain.runtime.device import claim_device, compute_dtype


def rows_of(path, seq_len):
    """The documents, each after a BOS, end to end. A row's last token is the next row's first."""
    return torch.from_numpy(np.load(path)).unfold(0, seq_len + 1, seq_len)


@torch.no_grad()
def validation_loss(logits, folder, shape, device):
    """The evaluator for all frameworks. It scores every token of the validation text, in fp32, on dense causal rows."""
    rows, total = rows_of(folder / "val.npy", shape.seq_len), 0.0
    for batch in rows.to(device).long().split(shape.micro_rows):
        total += F.cross_entropy(logits(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten(), reduction="sum").item()
    return total / rows[:, 1:].numel()


def train(folder, shape, device, peer, recipe, lr, steps, seed):
    torch.manual_seed(seed)
    rows = rows_of(folder / "train.npy", shape.seq_len)
    needed = steps * shape.rows
    order = torch.cat([torch.randperm(len(rows)) for _ in range(0, needed, len(rows))])[:needed]
    batches = rows[order].to(device).split(shape.rows)
    model, take_step = trainer(peer, recipe, shape, device, compute_dtype("auto", device), lr)
    times = []
    for step, batch in enumerate(batches, 1):
        take_step(batch.long(), step, steps)
        if step in (1, steps):
            model.head[0, 0].item()  # Waits for the device.
            times.append(time.time())
    return {
        "first_step": times[0],
        "last_step": times[-1],
        "loss": validation_loss(model.logits, folder, shape, device),
    }


def score(folder, shape, device, export):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32).to(device)
    return {"loss": validation_loss(lambda tokens: model(tokens).logits, folder, shape, device)}


if __name__ == "__main__":
    verb, folder, shape, arguments = sys.argv[1:]
    result = {"train": train, "score": score}[verb](
        Path(folder), SHAPES[shape], claim_device(), **json.loads(arguments)
    )
    print(json.dumps(result))
