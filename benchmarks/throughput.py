"""Time llmtrain's full training step against `transformers` and litgpt, on this machine's GPU or CPU.

    python benchmarks/throughput.py [--shape benchmark 125m 1b] [--precision bf16] [--json FILE]

Every framework gets the same shape, batch and precision, is compiled, keeps fp32 master weights, and clips gradients.
The peers use fused AdamW and no document masks. llmtrain uses its defaults: Muon, QK-norm and document masks. Each
has its own process, and they take turns in short rounds, so that drift in the machine's speed affects all equally.

The peers get llmtrain's CPU allocator settings too. A peer whose name ends in +graphs uses CUDA graphs.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from peers import PEERS
from shapes import SHAPES
from sweeps import litgpt_python


class Contender:
    def __init__(self, name, python, shape, args):
        self.name, self.rounds, self.facts = name, [], {}
        command = [python, Path(__file__).with_name("contenders.py"), name, shape, args.precision, *args.settings]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, seconds=None):
        """Wait for the warm-up or, given `seconds`, time one round. A contender that has failed is skipped."""
        if "error" in self.facts:
            return
        if seconds:
            print(seconds, file=self.process.stdin, flush=True)
        self.facts |= json.loads(self.process.stdout.readline() or '{"error": "failed: see standard error"}')
        if "tokens_per_s" in self.facts:
            self.rounds.append(self.facts.pop("tokens_per_s"))

    def finish(self):
        self.process.communicate()
        speed = {"tokens_per_s": statistics.median(self.rounds), "rounds": self.rounds} if self.rounds else {}
        return speed | self.facts


def compare(shape, pythons, args):
    # All compile at once, and nothing is timed until all are ready.
    contenders = [Contender(name, python, shape, args) for name, python in pythons.items()]
    for contender in contenders:
        contender.ask()
    for _ in range(args.rounds):
        for contender in contenders:
            contender.ask(args.seconds)
    return {contender.name: contender.finish() for contender in contenders}


def report(shape, results):
    print(f"\n{shape}")
    for name, result in results.items():
        if "error" in result:
            print(f"  {name:<22} {result['error']}")
            continue
        spread = f"({min(result['rounds']):,.0f} to {max(result['rounds']):,.0f})"
        ours = results["llmtrain"].get("tokens_per_s", 0)
        verdict = f"llmtrain is {ours / result['tokens_per_s']:.2f}x" if name != "llmtrain" else ""
        verdict += f"MFU {result['mfu']:.1%}" if "mfu" in result else ""
        facts = f"{result['peak_gib']:.1f} GiB  {result['precision']}  {result['device']}"
        print(f"  {name:<22} {result['tokens_per_s']:>10,.0f} tokens/s {spread}  {verdict}  {facts}", flush=True)


def contender_names(shape, peers):
    """llmtrain and the peers. On a GPU with no gradient accumulation, each peer also runs with CUDA graphs."""
    graphs = torch.cuda.is_available() and SHAPES[shape].rows == SHAPES[shape].micro_rows
    return ["llmtrain", *peers, *(f"{peer}+graphs" for peer in peers if graphs)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="further settings for llmtrain")
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=["benchmark"])
    parser.add_argument("--precision", choices=["auto", "bf16", "fp32"], default="auto")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--litgpt-python", help="an interpreter that has litgpt; by default one is set up")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=3, help="the length of one round")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()

    litgpt = "litgpt" in args.peers and (args.litgpt_python or litgpt_python())
    results = {}
    for shape in args.shape:
        pythons = {name: litgpt if "litgpt" in name else sys.executable for name in contender_names(shape, args.peers)}
        results[shape] = compare(shape, pythons, args)
        report(shape, results[shape])
        if args.json:
            args.json.write_text(json.dumps(results, indent=2))
    sys.exit(any("error" in result for of_shape in results.values() for result in of_shape.values()))


if __name__ == "__main__":
    main()
