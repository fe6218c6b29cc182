"""Time llmtrain to the validation losses that a tuned peer reaches, on this machine's GPU or CPU.

    python benchmarks/time_to_loss.py --train train.jsonl.gz --val val.jsonl.gz --tokenizer tokenizer.model

The faster of `transformers` and litgpt trains with LLaMA's recipe, with that from GPT-NeoX's initial values, and with
`torch.optim.Muon`. Each recipe's rate is swept at its full length with seed 0. llmtrain runs its defaults at several
lengths, and its time to a peer's loss is interpolated between them. Every schedule is finished, and one evaluator
scores the peers and llmtrain's export.

Losses are means over the seeds. Times are of the seeds after 0, which find their compile caches warm. Peers are given
token ids; llmtrain starts from the text, with an empty cache. Finished runs are kept in --folder and not repeated.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import fsspec
import numpy as np
import sentencepiece
from peers import PEERS, RECIPES
from shapes import SHAPES
from sweeps import MemoryTracker, digest, llmtrain, our_code, sweep
from throughput import entrants, litgpt_python, race

from llmtrain.runs.folder import RunFolder


class Runner:
    def __init__(self, args):
        self.args, self.shape = args, SHAPES[args.shape]

    def python(self, peer):
        return self.args.litgpt_python or litgpt_python() if "litgpt" in peer else sys.executable

    def tokenise(self):
        tokenizer = sentencepiece.SentencePieceProcessor(model_file=str(self.args.tokenizer))
        if tokenizer.vocab_size() != self.shape.vocab_size:
            sys.exit(f"--tokenizer: the shape {self.args.shape} needs {self.shape.vocab_size} pieces.")
        for name in ("train", "val"):
            with fsspec.open(getattr(self.args, name), "rt", encoding="utf-8", compression="infer") as lines:
                documents = tokenizer.encode([json.loads(line)["text"] for line in lines], add_bos=True)
            np.save(self.args.folder / f"{name}.npy", np.concatenate(documents, dtype=np.int32))

    def faster_peer(self):
        pythons = {name: self.python(name) for name in entrants(self.args.shape, PEERS) if name != "llmtrain"}
        results = race(self.args.shape, pythons, argparse.Namespace(precision="auto", settings=[], rounds=5, seconds=3))
        return max(results, key=lambda name: results[name].get("tokens_per_s", 0))

    def learner(self, python, verb, **arguments):
        script = Path(__file__).with_name("learner.py")
        command = [python, script, verb, self.args.folder, self.args.shape, json.dumps(arguments)]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])

    def peer(self, peer, steps, **arguments):
        python, began = self.python(peer), time.time()
        result = self.learner(python, "train", peer=peer, steps=steps, **arguments)
        step_s = (result["last_step"] - result["first_step"]) / (steps - 1)
        return {"loss": result["loss"], "whole_s": result["last_step"] - began, "step_s": step_s}

    def ours(self, steps, seed):
        args, run = self.args, Path(tempfile.mkdtemp(dir=self.args.folder)) / "run"
        paths = {"data.train": args.train, "data.val": args.val, "tokenizer.path": args.tokenizer}
        paths |= {"run.dir": run, "data.cache_dir": run.with_name("cache")}
        began = time.time()
        llmtrain(
            "train",
            *self.shape.settings(),
            *(f"{key}={json.dumps(str(path))}" for key, path in paths.items()),
            f"train.steps={steps}",
            f"run.seed={seed}",
            "train.compile=true",
            # Scoring is the evaluator's, so llmtrain does the least that it can: one batch, at the end.
            f"eval.tokens={self.shape.batch_tokens}",
            f"eval.every={steps}",
            "eval.sample_tokens=0",
        )
        whole_s = time.time() - began
        logged = pairwise(RunFolder(run).metrics())
        stepping = sum((b["tokens"] - a["tokens"]) / b["perf/tokens_per_s"] for a, b in logged)
        llmtrain("export", run, run.with_name("export"), "--dtype", "fp32")
        result = self.learner(sys.executable, "score", export=str(run.with_name("export")))
        shutil.rmtree(run.parent)
        return result | {"whole_s": whole_s, "step_s": stepping / (steps - 1)}


def over_seeds(steps, results):
    times = {key: fmean(result[key] for result in results[1:]) for key in ("whole_s", "step_s")}
    losses = [result["loss"] for result in results]
    return {"steps": steps, "loss": fmean(losses), "losses": losses} | times


def at_loss(ours, loss):
    """Between the two runs whose losses lie around it, on a logarithmic scale, or the shortest if that reaches it."""
    if ours[0]["loss"] <= loss:
        return ours[0]
    for short, long in pairwise(ours):
        if long["loss"] <= loss <= short["loss"]:
            share = (short["loss"] - loss) / (short["loss"] - long["loss"])
            return {key: short[key] ** (1 - share) * long[key] ** share for key in ("steps", "whole_s", "step_s")}
    return None


def report(ours, peers):
    for name, run in [*(("llmtrain", run) for run in ours), *peers.items()]:
        seeds = ", ".join(f"{loss:.3f}" for loss in run["losses"])
        times = f"{run['whole_s']:.0f} s in all, {1000 * run['step_s']:.1f} ms a step"
        print(f"{name:<28} {run['steps']:>6} steps  loss {run['loss']:.3f} ({seeds})  {times}")
    for name, peer in peers.items():
        if (equal := at_loss(ours, peer["loss"])) is None:
            print(f"Against {name}: give --steps that reach {peer['loss']:.3f}.")
            continue
        recipe, throughput, whole = (peer[key] / equal[key] for key in ("steps", "step_s", "whole_s"))
        print(
            f"Against {name}: {equal['steps']:.0f} steps, {equal['whole_s']:.0f} s. Recipe {recipe:.2f}x, throughput "
            f"{throughput:.2f}x, together {recipe * throughput:.2f}x; with starting and ending, {whole:.2f}x."
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("train", "val"):
        parser.add_argument(f"--{name}", type=Path, required=True, help="JSON Lines with a `text` column")
    parser.add_argument("--tokenizer", type=Path, required=True, help="a sentencepiece model")
    parser.add_argument("--folder", type=Path, default=Path("runs/time-to-loss"), help="one for each machine")
    parser.add_argument("--shape", choices=SHAPES, default="benchmark")
    parser.add_argument("--peer", help="transformers or litgpt, with +graphs for CUDA graphs; by default the faster")
    parser.add_argument("--litgpt-python", help="an interpreter that has litgpt; by default one is set up")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES), help="the peer's")
    for name, recipe in RECIPES.items():
        parser.add_argument(f"--{name}-steps", type=int, default=recipe.steps)
    parser.add_argument("--steps", type=int, nargs="+", default=[170, 220, 250], help="llmtrain's lengths")
    parser.add_argument("--seeds", type=int, choices=range(2, 11), default=2)
    args = parser.parse_args()

    scope = {key: str(getattr(args, key)) for key in ("shape", "train", "val", "tokenizer")}
    ledger = MemoryTracker(args.folder, **scope, code=digest("benchmarks/peers.py", "benchmarks/learner.py"))
    our_ledger, runner, seeds = MemoryTracker(args.folder, **scope, code=our_code()), Runner(args), range(args.seeds)
    runner.tokenise()
    peer, peers = args.peer or ledger.result(runner.faster_peer), {}
    for recipe in args.recipes:
        steps = getattr(args, f"{recipe}_steps")

        def run(lr, seed=0, recipe=recipe, steps=steps):
            return ledger.result(runner.peer, peer=peer, recipe=recipe, lr=lr, steps=steps, seed=seed)

        losses = sweep(lambda lr, run=run: run(lr)["loss"], RECIPES[recipe].lr, RECIPES[recipe].sweep_factor)
        print(f"{recipe}, loss by rate:", ", ".join(f"{lr}: {loss:.3f}" for lr, loss in losses.items()))
        best = min(losses, key=losses.get)
        peers[f"{peer}, {recipe} at {best}"] = over_seeds(steps, [run(best, seed) for seed in seeds])
    ours = [
        over_seeds(steps, [our_ledger.result(runner.ours, steps=steps, seed=seed) for seed in seeds])
        for steps in sorted(args.steps)
    ]
    report(ours, peers)


if __name__ == "__main__":
    main()
