"""Compare the classic design choices at equal tokens, in a Hydra sweep. It writes one table and one plot.

    python benchmarks/ablations.py [KEY=VALUE ...] [--out FOLDER] [--seeds 3]

Every variant uses the default recipe, with no tuning. Settings apply to all runs, so use them for your own data or
a longer run. Repeat the command to resume after an interruption. The plot needs matplotlib.
"""

import argparse
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import yaml

from llmtrain.cli import main as llmtrain
from llmtrain.config.compose import compose
from llmtrain.model.size import size_of
from llmtrain.runs.folder import RunFolder
from llmtrain.runtime.world import World
from llmtrain.training.evaluate import overall
from llmtrain.training.evaluate_stored import evaluate_stored

CONTEXT, LONGER = 64, (2, 4)
FFN = 256
COMMON = [
    *("data.train=demo:shakespeare", "tokenizer.vocab_size=1024", f"data.seq_len={CONTEXT}"),
    *("train.batch_tokens=1024", "wandb.mode=disabled", "eval.sample_tokens=0", "train.compile=false"),
]
SHAPE = {"dim": 96, "layers": 3, "heads": 4, "ffn_dim": FFN}
LENGTH = ["train.steps=400", "eval.every=400", "log.every=200"]
VARIANTS = {  # The feed-forward layers all have the same FLOPs per token.
    "default": {},
    "post-norm": {"norm_place": "post"},
    "sinusoidal": {"positions": "sinusoidal"},
    "learned": {"positions": "learned", "learned_positions": CONTEXT * max(LONGER)},
    "gelu": {"feed_forward": "gelu", "ffn_dim": FFN * 3 // 2},
    "relu": {"feed_forward": "relu", "ffn_dim": FFN * 3 // 2},
    "gqa": {"kv_heads": 2},
    "mqa": {"kv_heads": 1},
    "experts": {"ffn_dim": FFN // 2, "experts": {"count": 8, "top_k": 2}},
}
POSITIONS = {"default": "rope", "sinusoidal": "sinusoidal", "learned": "learned"}
DEPTH = 100
# The recipe's own initialisation makes each block the identity, which would leave nothing to see.
DEEP = {f"{place}-norm": {"layers": DEPTH, "norm_place": place, "init": "xavier"} for place in ("pre", "post")}


def sweep(out, variants, seeds, settings):
    """Return each variant's runs, one per seed."""
    (out / "presets/model").mkdir(parents=True, exist_ok=True)
    for name, model in variants.items():
        (out / f"presets/model/{name}.yaml").write_text(yaml.safe_dump(SHAPE | model))
    swept = [f"model={','.join(variants)}", f"run.seed=range({seeds})", f"run.dir={out}"]
    llmtrain(["train", "--multirun", "--config-dir", str(out / "presets"), *COMMON, *settings, *swept])
    runs = {name: [RunFolder(out / f"model={name},run.seed={seed}") for seed in range(seeds)] for name in variants}
    if not all(any(event["event"] == "finish" for event in run.events()) for each in runs.values() for run in each):
        sys.exit("The sweep is not finished.")
    return runs


def loss_at(run, context):
    config = compose("data.train=unused", f"data.seq_len={context}")
    return overall(evaluate_stored(str(run.path), config, World(torch.device("cpu")))).loss


def spread(values):
    return f"{statistics.mean(values):.3f} ± {statistics.stdev(values):.3f}"


def table(runs, losses, longer):
    yield "| Variant | Parameters | Loss | Difference from default |" + "".join(f" At {n}x context |" for n in LONGER)
    yield "|---" * (4 + len(LONGER)) + "|"
    for name, own in losses.items():
        config = compose(file=runs[name][0].config_file)
        gaps = [a - b for a, b in zip(own, losses["default"], strict=True)]  # A seed fixes the order of the data.
        cells = [name, f"{size_of(config).parameters / 1e3:,.0f}k", spread(own)]
        cells += [f"{statistics.mean(gaps):+.3f} ± {statistics.stdev(gaps):.3f}" if any(gaps) else ""]
        yield f"| {' | '.join(cells + [spread(longer[name][n]) if name in longer else '' for n in LONGER])} |"


def plot(path, losses, longer, deep):
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
    for name, own in reversed(losses.items()):
        left.plot(own, [name] * len(own), "o", color="C0", alpha=0.6)
    left.axvline(statistics.mean(losses["default"]), color="grey", linewidth=0.8)
    left.set(title="Validation loss, one dot per seed")
    for name, label in POSITIONS.items():
        by_length = [losses[name], *longer[name].values()]
        middle.plot([f"{n}x" for n in (1, *LONGER)], [statistics.mean(each) for each in by_length], "o-", label=label)
    middle.set(title="Loss beyond the training context")
    for color, (name, runs) in enumerate(deep.items()):
        for first in (run.metrics()[0] for run in runs):
            norms = [first[f"layers/grad_norm/blocks.{layer}"] for layer in range(DEPTH)]
            right.semilogy(norms, color=f"C{color}", alpha=0.7, label=name)
            name = None
    right.set(title="Gradient norm at the first step", xlabel="layer")
    middle.legend()
    right.legend()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/ablations"))
    parser.add_argument("--seeds", type=int, default=3, choices=range(2, 100), metavar="N")
    args = parser.parse_args()

    runs = sweep(args.out, VARIANTS, args.seeds, LENGTH + args.settings)
    deep = sweep(args.out / "deep", DEEP, args.seeds, ["train.steps=1", "eval.tokens=64"])
    losses = {name: [run.metrics()[-1]["val/loss"] for run in each] for name, each in runs.items()}
    context = compose(file=runs["default"][0].config_file).data.seq_len
    longer = {name: {n: [loss_at(run, n * context) for run in runs[name]] for n in LONGER} for name in POSITIONS}
    print(text := "\n".join(table(runs, losses, longer)))
    (args.out / "table.md").write_text(text + "\n")
    plot(args.out / "ablations.png", losses, longer, deep)


if __name__ == "__main__":
    main()
