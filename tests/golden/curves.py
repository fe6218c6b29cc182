"""Short training runs whose losses are stored in `curves.json`, so that no change alters training by accident.

pytest tests/golden                   # compare, allowing for another CPU's rounding
GOLDEN_EXACT=1 pytest tests/golden    # require the same bits, on the machine that recorded them
python -m tests.golden.curves         # record them again, after a change that is meant to alter training
"""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from llmtrain.config.compose import compose
from llmtrain.data.rows import Row
from tests.helpers import ROOT, derived, make_stepper

FILE = Path(__file__).with_name("curves.json")
METRICS = ("loss", "grad_norm")
STEPS, ROWS, SEQ_LEN, VOCAB, END = 12, 8, 32, 301, 2
COMMON = (
    "data.train=none",
    f"data.seq_len={SEQ_LEN}",
    f"train.steps={STEPS}",
    f"train.batch_tokens={ROWS * SEQ_LEN}",
    # Left on `auto`, these would depend on the machine.
    f"train.micro_batch_size={ROWS // 2}",
    "train.precision=fp32",
    "train.compile=false",
    "parallel.activation_checkpointing=none",
)
CASES = {
    "default": (),
    "speedrun": ("model.style=speedrun",),
    "default-adamw": ("optim.name=adamw", "optim.warmup_steps=3"),
    **{path.stem: (f"model={path.stem}",) for path in sorted((ROOT / "configs/model").glob("*.yaml"))},
}


def configure(*overrides):
    return derived(compose(*COMMON, *overrides), VOCAB, 10**6)


def scaled_down(*overrides):
    """A small model with the features, the proportions and the optimizer settings of the full-size one."""
    full = configure(*overrides)
    model = full.model
    queries_per_key = model.heads // model.kv_heads
    heads = max(4, 2 * queries_per_key)
    dim = heads * (16 if heads == 4 else 8)
    shape = {
        "dim": dim,
        "layers": 2 + model.layers // 32,
        "heads": heads,
        "kv_heads": heads // queries_per_key,
        "ffn_dim": 8 * round(dim * model.ffn_dim / model.dim / 8),
        "window": model.window and SEQ_LEN // 4,
        "learned_positions": model.learned_positions and SEQ_LEN,
    }
    small = configure(*overrides, *(f"model.{key}={value}" for key, value in shape.items() if value))
    return replace(small, optim=full.optim)


def rows_at(step):
    """Packed documents in which a token tends to follow from the one before. The last row needs padding."""
    uniform = random.Random(step).random  # The one method whose sequence Python promises to keep.
    rows = []
    for length in [SEQ_LEN] * (ROWS - 1) + [SEQ_LEN // 2]:
        before = 3 + int(40 * uniform()) if uniform() < 0.5 else None
        tokens, token = [], before or END
        for _ in range(length):
            kind, rare = uniform(), 3 + int((VOCAB - 3) * uniform() * uniform())
            tokens.append(token := END if kind < 0.06 else rare if kind < 0.25 else 3 + 7 * token % 40)
        ends = [index + 1 for index, token in enumerate(tokens[:-1]) if token == END]
        rows.append(Row(np.array(tokens, np.int32), np.diff([0, *ends, length]).astype(np.int32), before))
    return rows


def train_curves(*overrides):
    stepper = make_stepper(scaled_down(*overrides))
    reports = [stepper.step(rows_at(step), step, STEPS) for step in range(1, STEPS + 1)]
    return {metric: [report[metric].item() for report in reports] for metric in METRICS}


if __name__ == "__main__":
    torch.set_num_threads(1)  # As in the tests.
    FILE.write_text(json.dumps({name: train_curves(*case) for name, case in CASES.items()}, indent=1) + "\n")
    print(f"Recorded {len(CASES)} runs in {FILE}")
