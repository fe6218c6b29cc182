"""Train with injected faults, and on uneven but healthy data, each with the guard off and on.

python benchmarks/divergence.py [--seed N] [--folder FOLDER] [NAME ...]

Give the same --folder again to resume the benchmark.
"""

import argparse
import gzip
import json
import lzma
import math
import random
import sysconfig
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.resources import files
from pathlib import Path
from unittest.mock import patch

import torch

from llmtrain.config.compose import compose
from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from llmtrain.runtime.shards import local
from llmtrain.runtime.world import World
from llmtrain.training.job import Job
from llmtrain.training.loop import train

STEPS = 400
SETTINGS = (
    *("model.dim=64", "model.layers=2", "data.seq_len=64", "train.batch_tokens=1024"),
    *(f"train.steps={STEPS}", "train.precision=fp32", "train.compile=false", "wandb.mode=disabled"),
    *("eval.tokens=32768", f"eval.every={STEPS}", "eval.sample_tokens=0"),
)
TOLERANCE = 0.02


def gradient_times(factor):
    def fault(job, rows, step):
        with ExitStack() as hooks:
            for weight in job.stepper.model.parameters():
                hooks.enter_context(weight.register_hook(lambda grad: grad * factor))
            return step(job, rows)

    return fault


def weights_plus(noise):
    """Damage the weights after an update, so that the guard sees nothing until the next step's loss."""

    def fault(job, rows, step):
        report = step(job, rows)
        for weight in map(local, job.stepper.model.parameters()):
            weight += noise * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
        return report

    return fault


FAULTS = {
    "nan-gradients": dict.fromkeys([120, 121, 122, 250], gradient_times(math.nan)),
    "uphill-spikes": dict.fromkeys([*range(181, 189), *range(331, 339)], gradient_times(-1000)),
    "nan-weights": {233: weights_plus(math.nan)},
    "damaged-weights": {273: weights_plus(1.0)},
}


@contextmanager
def injected_faults(faults):
    """Inject faults by batch number, not by step, so a fault recurs after a rollback unless its batch is skipped."""
    step = Job.step

    def faulty_step(job, rows):
        read = sum(cursor["tokens"] for cursor in job.stream.position["cursors"].values())
        fault = faults.get(read // job.config.train.batch_tokens)
        return fault(job, rows, step) if fault else step(job, rows)

    with patch.object(Job, "step", faulty_step):
        yield


@cache
def documents(topic):
    """Plays, Python source, server logs (very easy), hex dumps (very hard), or long runs of one word."""
    rng = random.Random(0)
    if topic == "plays":
        with lzma.open(files("llmtrain") / "demo/shakespeare.jsonl.xz") as scenes:
            text = "".join(json.loads(scene)["text"] for scene in scenes)
    elif topic == "code":
        text = "".join(path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-e]*.py")))
    elif topic == "logs":
        requests = ((rng.choice(["GET", "POST"]), rng.choice([200, 200, 404])) for _ in range(40_000))
        text = "".join(f"INFO request {verb} /api/items status {status} ok\n" for verb, status in requests)
    elif topic == "hex":
        text = rng.randbytes(200_000).hex(" ", 4)
    else:
        text = "".join(f"{rng.choice(documents('plays')[0].split())} " * rng.randint(200, 400) for _ in range(300))
    return [text[start : start + 500] for start in range(0, min(len(text), 2_000_000), 500)]


def mixture(folder, **weights):
    for topic in weights:
        if not (path := folder / f"{topic}.jsonl").exists():
            path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents(topic)))
    sources = {topic: {"path": f"{folder}/{topic}.jsonl", "weight": weight} for topic, weight in weights.items()}
    return f"data.train={json.dumps(sources)}"


def sorted_file(folder, *topics):
    """Write one archive whose topics are trained on in order. Each topic is a name and a number of documents.

    Empty rows pad each topic to one shuffle buffer, which is 8 MiB at first and then doubles.
    """
    path = folder / ("-".join(f"{topic}{count}" for topic, count in topics) + ".jsonl.gz")
    if not path.exists():
        # A small archive is read all at once, so the padding must not compress away.
        empty_row = json.dumps({"text": "", "id": random.Random(0).randbytes(2**13).hex()}).ljust(2**16 - 1) + "\n"
        with gzip.open(path, "wt", compresslevel=1) as archive:
            for index, (topic, count) in enumerate(topics):
                padding = empty_row * (64 << index)
                rows = "".join(json.dumps({"text": text}) + "\n" for text in documents(topic)[index * 300 :][:count])
                archive.write(padding + rows + padding)
    return f"data.train={path}"


ONE_ROW, TWO_ROWS = "train.batch_tokens=64", "train.batch_tokens=128"
HALF_WAY = f"train.stop_at={STEPS // 2}"
# Each run's stages: the settings of its first start, and of each resume.
HEALTHY = {
    "rare-source": lambda folder: [(mixture(folder, logs=0.98, plays=0.02), TWO_ROWS)],
    "rare-sources-adamw": lambda folder: [(mixture(folder, logs=0.99, hex=0.005, code=0.005), TWO_ROWS, "optim=adamw")],
    "rare-source-added": lambda folder: [
        (mixture(folder, logs=1, plays=0), TWO_ROWS, HALF_WAY),
        (mixture(folder, logs=0.98, plays=0.02), TWO_ROWS),
    ],
    "sorted-topics": lambda folder: [
        (sorted_file(folder, ("logs", 700), ("plays", 600), ("code", 900)), "eval.tokens=4096")
    ],
    "sorted-early-change": lambda folder: [
        (sorted_file(folder, ("logs", 72), ("plays", 512)), "train.batch_tokens=256", "eval.tokens=1024")
    ],
    "sorted-interlude": lambda folder: [
        (sorted_file(folder, ("logs", 260), ("hex", 6), ("logs", 900)), "train.batch_tokens=256", "eval.tokens=1024")
    ],
    "one-row": lambda folder: [(mixture(folder, plays=0.4, code=0.2, logs=0.4), ONE_ROW)],
    "one-row-repetitive": lambda folder: [(mixture(folder, plays=0.97, repeats=0.03), ONE_ROW)],
    "new-mixture": lambda folder: [
        (mixture(folder, logs=1, code=0), HALF_WAY),
        (mixture(folder, logs=0.02, code=0.98),),
    ],
    "new-batch-and-lr": lambda folder: [
        (mixture(folder, plays=0.5, code=0.5), "optim.lr=0.005", HALF_WAY),
        (mixture(folder, plays=0.5, code=0.5), "optim.lr=0.02", ONE_ROW),
    ],
}


def run(folder, *settings):
    """The final validation loss, and the count of each kind of event."""
    try:
        result = train(compose(*SETTINGS, f"run.dir={folder}", *settings), World(torch.device("cpu")))
        if result.interrupted:
            raise SystemExit("Stopped. The same --folder resumes it.")
        loss = result.metrics["val/loss"]
    except UserError as error:
        if "diverged" not in str(error):
            raise
        loss = None
    return loss or math.inf, Counter(event["event"] for event in RunFolder(folder).events())


def recovers(folder, name, seed):
    settings = "data.train=demo:shakespeare", "tokenizer.vocab_size=512", f"run.seed={seed}"
    clean, _ = run(folder / f"clean-{seed}", *settings)
    with injected_faults(FAULTS[name]):
        off, _ = run(folder / f"{name}-{seed}-off", *settings, "guard.enabled=false")
        on, events = run(folder / f"{name}-{seed}-on", *settings)
    print(
        f"{name}: clean {clean:.4f}, guard off {off:.4f} ({off / clean - 1:+.1%}), "
        f"on {on:.4f} ({on / clean - 1:+.1%}), {events['skip']} skips, {events['rollback']} rollbacks",
        flush=True,
    )
    return off > (1 + TOLERANCE) * clean and abs(on / clean - 1) <= TOLERANCE


def is_unaffected(folder, name, seed):
    """All these runs share a tokenizer that has seen each topic."""
    topics = mixture(folder, plays=1, code=1, logs=0.1, hex=0.1)
    run(folder / "tokenizer", topics, "tokenizer.vocab_size=512", "train.steps=1")
    shared, losses = (f"tokenizer.path={folder}/tokenizer/tokenizer.model", f"run.seed={seed}"), {}
    for guard, enabled in (("off", False), ("on", True)):
        for stage in HEALTHY[name](folder):
            losses[guard], events = run(folder / f"{name}-{seed}-{guard}", *shared, *stage, f"guard.enabled={enabled}")
    print(
        f"{name}: guard off {losses['off']:.6f}, on {losses['on']:.6f}, "
        f"{events['skip']} skips, {events['rollback']} rollbacks, {events['shift']} shifts",
        flush=True,
    )
    return losses["on"] == losses["off"] < math.inf


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*FAULTS, *HEALTHY], help=", ".join([*FAULTS, *HEALTHY]))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := (args.folder or Path(temporary)).resolve()).mkdir(exist_ok=True)
        passed = [(recovers if name in FAULTS else is_unaffected)(folder, name, args.seed) for name in args.names]
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
