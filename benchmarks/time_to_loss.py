"""Time llmtrain to the validation losses that a tuned peer reaches, on this machine's GPU or CPU.

    python benchmarks/time_to_loss.py --train train.jsonl.gz --val val.jsonl.gz --tokenizer tokenizer.model

The peer is the faster of `transformers` and litgpt. It trains with three recipes: LLaMA's, LLaMA's with GPT-NeoX's
initialisation, and `torch.optim.Muon`. Each recipe's learning rate is swept at full length with seed 0. llmtrain runs
its defaults for several numbers of steps, and its time to a peer's loss is interpolated between them. Every run
completes its schedule, and one evaluator scores the peers and llmtrain's export.

Losses are means over the seeds. Times leave out seed 0, which fills the compile cache. Peers are given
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
from sweeps import ResultCache, digest, llmtrain, source_digest, sweep
from throughput import compare, contender_names, litgpt_python

from llmtrain.runs.folder import RunFolder


class Runner:
    def __init__(self, args):
        self.args, self.shape = args, SHAPES[args.shape]

    def python(self, peer):
        return self.args.litgpt_python or litgpt_python() if "litgpt" in peer else sys.executable

    def tokenise(self):
        tokenizer = sentencepiece.SentencePieceProcessor(model_file=str(self.args.tokenizer))
        if tokenizer.vocab_size() != self.shape.vocab_size:
            sys.exit(f"--tokenizer: the shape {self.args.shape} needs a vocabulary of {self.shape.vocab_size}.")
        for name in ("train", "val"):
            with fsspec.open(getattr(self.args, name), "rt", encoding="utf-8", compression="infer") as lines:
                documents = tokenizer.encode([json.loads(line)["text"] for line in lines], add_bos=True)
            np.save(self.args.folder / f"{name}.npy", np.concatenate(documents, dtype=np.int32))

    def faster_peer(self):
        pythons = {name: self.python(name) for name in contender_names(self.args.shape, PEERS) if name != "llmtrain"}
        options = argparse.Namespace(precision="auto", settings=[], rounds=5, seconds=3)
        results = compare(self.args.shape, pythons, options)
        return max(results, key=lambda name: results[name].get("tokens_per_s", 0))

    def in_subprocess(self, python, verb, **arguments):
        script = Path(__file__).with_name("train_and_score.py")
        command = [python, script, verb, self.args.folder, self.args.shape, json.dumps(arguments)]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])

    def peer(self, peer, steps, **arguments):
        python, began = self.python(peer), time.time()
        result = self.in_subprocess(python, "train", peer=peer, steps=steps, **arguments)
        step_s = (result["last_step"] - result["first_step"]) / (steps - 1)
        return {"loss": result["loss"], "total_s": result["last_step"] - began, "step_s": step_s}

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
            # The shared evaluator does the scoring, so llmtrain evaluates only one batch, at the end.
            f"eval.tokens={self.shape.batch_tokens}",
            f"eval.every={steps}",
            "eval.sample_tokens=0",
        )
        total_s = time.time() - began
        logged = pairwise(RunFolder(run).metrics())
        stepping = sum((b["tokens"] - a["tokens"]) / b["perf/tokens_per_s"] for a, b in logged)
        llmtrain("export", run, run.with_name("export"), "--dtype", "fp32")
        result = self.in_subprocess(sys.executable, "score", export=str(run.with_name("export")))
        shutil.rmtree(run.parent)
        return result | {"total_s": total_s, "step_s": stepping / (steps - 1)}


def over_seeds(steps, results):
    times = {key: fmean(result[key] for result in results[1:]) for key in ("total_s", "step_s")}
    losses = [result["loss"] for result in results]
    return {"steps": steps, "loss": fmean(losses), "losses": losses} | times


def at_loss(ours, loss):
    """Interpolate geometrically between the runs on either side of `loss`. If the shortest reaches it, use that."""
    if ours[0]["loss"] <= loss:
        return ours[0]
    for short, long in pairwise(ours):
        if long["loss"] <= loss <= short["loss"]:
            fraction = (short["loss"] - loss) / (short["loss"] - long["loss"])
            return {key: short[key] ** (1 - fraction) * long[key] ** fraction for key in ("steps", "total_s", "step_s")}
    return None


def report(ours, peers):
    for name, run in [*(("llmtrain", run) for run in ours), *peers.items()]:
        seeds = ", ".join(f"{loss:.3f}" for loss in run["losses"])
        times = f"{run['total_s']:.0f} s in total, {1000 * run['step_s']:.1f} ms per step"
        print(f"{name:<28} {run['steps']:>6} steps  loss {run['loss']:.3f} ({seeds})  {times}")
    for name, peer in peers.items():
        if (equal := at_loss(ours, peer["loss"])) is None:
            print(f"Against {name}: give --steps that reach {peer['loss']:.3f}.")
            continue
        recipe, throughput, overall = (peer[key] / equal[key] for key in ("steps", "step_s", "total_s"))
        print(
            f"Against {name}: {equal['steps']:.0f} steps, {equal['total_s']:.0f} s. Recipe {recipe:.2f}x, throughput "
            f"{throughput:.2f}x, together {recipe * throughput:.2f}x; with start-up and shutdown, {overall:.2f}x."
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
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES), help="the peer's recipes")
    for name, recipe in RECIPES.items():
        parser.add_argument(f"--{name}-steps", type=int, default=recipe.steps)
    parser.add_argument("--steps", type=int, nargs="+", default=[170, 220, 250], help="the lengths of llmtrain's runs")
    parser.add_argument("--seeds", type=int, choices=range(2, 11), default=2)
    args = parser.parse_args()

    scope = {key: str(getattr(args, key)) for key in ("shape", "train", "val", "tokenizer")}
    cache = ResultCache(args.folder, **scope, code=digest("benchmarks/peers.py", "benchmarks/train_and_score.py"))
    our_cache, runner, seeds = ResultCache(args.folder, **scope, code=source_digest()), Runner(args), range(args.seeds)
    runner.tokenise()
    peer, peers = args.peer or cache.result(runner.faster_peer), {}
    for recipe in args.recipes:
        steps = getattr(args, f"{recipe}_steps")

        def run(lr, seed=0, recipe=recipe, steps=steps):
            return cache.result(runner.peer, peer=peer, recipe=recipe, lr=lr, steps=steps, seed=seed)

        losses = sweep(lambda lr, run=run: run(lr)["loss"], RECIPES[recipe].lr, RECIPES[recipe].sweep_factor)
        print(f"{recipe}, loss by learning rate:", ", ".join(f"{lr}: {loss:.3f}" for lr, loss in losses.items()))
        best = min(losses, key=losses.get)
        peers[f"{peer}, {recipe} at {best}"] = over_seeds(steps, [run(best, seed) for seed in seeds])
    ours = [
        over_seeds(steps, [our_cache.result(runner.ours, steps=steps, seed=seed) for seed in seeds])
        for steps in sorted(args.steps)
    ]
    report(ours, peers)


if __name__ == "__main__":
    main()
