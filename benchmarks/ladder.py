"""Train one model on a rung of the ladder, and print its validation loss, time, parameters and peak memory.

    python benchmarks/ladder.py CORPUS --rung s --steps 1000 --seed 1 optim.lr=0.05
    python benchmarks/ladder.py CORPUS --rung s --framework nanochat --nanochat CHECKOUT --lr-scale 2

CORPUS is a folder with train.jsonl and val.jsonl, as `make_corpus.py` writes. Tokenizers, token ids and results are
kept there, and a finished run is not repeated. Times are processor seconds on a CPU, and wall-clock seconds on a GPU.
"""

import argparse
import json
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from corpus_tokens import tokenizer_file, training_file, validation_file
from shapes import RUNGS, SHAPES
from sweeps import THIS_CHECKOUT, ResultCache, digest, litgpt_python, source_digest

PEERS = ("nanochat", "litgpt-adamw", "litgpt-muon")
# Threads that wait for each other spin, which would count as processor time.
ENVIRONMENT = THIS_CHECKOUT | {"OMP_NUM_THREADS": "1"}


class Rung:
    """Runs any framework on one corpus and shape, each run in a process of its own."""

    def __init__(self, args):
        self.args, self.corpus, self.shape = args, args.corpus.resolve(), SHAPES[args.rung]
        if missing := [name for name in ("train.jsonl", "val.jsonl") if not (self.corpus / name).exists()]:
            sys.exit(f"{args.corpus} has no {missing[0]}. Build a corpus with benchmarks/make_corpus.py.")

    def run(self, framework, steps, seed, precision, lr_scale=1.0, settings=()):
        """The result of one run, from the cache if it is there."""
        code = self._code(framework, settings)
        cache = ResultCache(self.corpus, rung=self.args.rung, machine=platform.node(), code=code)
        arguments = {"steps": steps, "seed": seed, "precision": precision, "lr_scale": lr_scale}
        return cache.result(self._run_process, framework=framework, **arguments, settings=list(settings))

    def _run_process(self, framework, steps, seed, precision, lr_scale, settings):
        if steps < 2:
            sys.exit("--steps must be at least 2, because the first step is not timed.")
        python = self.args.litgpt_python or litgpt_python() if framework.startswith("litgpt") else sys.executable
        train_file = None
        if framework == "llmtrain":
            settings = [*self._data_settings(), *settings]
        else:
            train_file = training_file(self.corpus, self.shape, steps, seed)
        arguments = {
            "framework": framework,
            "rung": self.args.rung,
            "steps": steps,
            "seed": seed,
            "precision": precision,
            "lr_scale": lr_scale,
            "settings": settings,
            "train_file": train_file,
            "val_file": validation_file(self.corpus, self.shape),
            "nanochat": self.args.nanochat,
            "started": time.time(),
        }
        command = [python, Path(__file__).with_name("train_and_score.py"), json.dumps(arguments, default=str)]
        with tempfile.NamedTemporaryFile() as result, tempfile.NamedTemporaryFile(suffix=".log") as log:
            print(f"Running {framework} for {steps} steps; its output is in {log.name}.", file=sys.stderr)
            if subprocess.run([*command, result.name], env=ENVIRONMENT, stdout=log, stderr=log).returncode:
                sys.exit(Path(log.name).read_text()[-4000:])
            return json.load(result)

    def _data_settings(self):
        paths = {
            "data.train": self.corpus / "train.jsonl",
            "data.val": self.corpus / "val.jsonl",
            "data.cache_dir": self.corpus / "cache",
            "tokenizer.path": tokenizer_file(self.corpus, self.shape.vocab_size),
        }
        return [f"{key}={json.dumps(str(path))}" for key, path in paths.items()]

    def _code(self, framework, settings):
        """A hash of the code that a result depends on."""
        shared = digest("benchmarks/train_and_score.py", "benchmarks/corpus_tokens.py", "benchmarks/shapes.py")
        if framework == "llmtrain":
            plugins = map(Path, re.findall(r"[\w./-]+\.py\b", " ".join(settings)))
            return shared + source_digest() + "".join(digest(path.name, root=path.parent) for path in plugins)
        if framework != "nanochat":
            return shared + digest("benchmarks/peers.py")
        if not self.args.nanochat or not (self.args.nanochat / "scripts/base_train.py").exists():
            sys.exit("--nanochat: give the path of a checkout of https://github.com/karpathy/nanochat.")
        theirs = digest("nanochat/*.py", "scripts/base_train.py", root=self.args.nanochat)
        return shared + digest("benchmarks/nanochat_peer.py") + theirs


def rung_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a folder with train.jsonl and val.jsonl")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="further settings for llmtrain")
    parser.add_argument("--rung", choices=RUNGS, default="s")
    parser.add_argument("--nanochat", type=Path, help="a checkout of nanochat")
    parser.add_argument("--nanochat-options", default="", help="for its script, as in --nanochat-options=--fp8")
    parser.add_argument("--litgpt-python", help="an interpreter that has litgpt; by default one is set up")
    return parser


def precisions():
    """The precisions that may be the faster one on this machine, the likelier first."""
    import torch

    if torch.cuda.is_available():
        return ["bf16"]
    return ["bf16", "fp32"] if torch.cpu._is_avx512_bf16_supported() else ["fp32"]


def settings_for(framework, args):
    return {"llmtrain": args.settings, "nanochat": args.nanochat_options.split()}.get(framework, [])


def describe(result):
    cold = "" if result["warm_cache"] else " (with a cold compile cache)"
    return (
        f"{result['train_s']:.1f} s in the steps, {result['total_s']:.1f} s in total{cold}, "
        f"{result['parameters']:,} parameters, {result['peak_gib']:.2f} GiB"
    )


def main():
    parser = rung_parser(__doc__)
    parser.add_argument("--framework", choices=["llmtrain", *PEERS], default="llmtrain")
    parser.add_argument("--steps", type=int, help="by default, the rung's")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", choices=["bf16", "fp32"], help="by default bf16, if the hardware has it")
    parser.add_argument("--lr-scale", type=float, default=1.0, help="multiplies a peer's learning rates")
    args = parser.parse_intermixed_args()
    if args.framework == "llmtrain" and args.lr_scale != 1:
        parser.error("--lr-scale is for the peers. Set optim.lr instead.")
    steps, precision = args.steps or RUNGS[args.rung], args.precision or precisions()[0]
    settings = settings_for(args.framework, args)
    result = Rung(args).run(args.framework, steps, args.seed, precision, args.lr_scale, settings)
    name = " ".join([args.framework, *settings, *([f"at {args.lr_scale:g} x lr"] if args.lr_scale != 1 else [])])
    print(
        f"{name}, rung {args.rung}, {steps} steps, seed {args.seed}, {precision}: "
        f"loss {result['loss']:.4f}, {describe(result)}"
    )


if __name__ == "__main__":
    main()
