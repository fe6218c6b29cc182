"""How far the default rate is from a sweep's best, at several widths.

    python benchmarks/rates.py --widths 64 128 256 [KEY=VALUE ...]

Without settings it trains on the demo's text. Finished runs are kept in --folder and not repeated.
"""

import argparse
import tempfile
from pathlib import Path

import yaml
from sweeps import MemoryTracker, llmtrain, our_code, sweep

from llmtrain.runs.folder import RunFolder

FACTOR = 1.4


def trained(settings):
    with tempfile.TemporaryDirectory() as folder:
        run = RunFolder(Path(folder, "run"))
        llmtrain("train", *settings, f"run.dir={run.path}", "eval.sample_tokens=0")
        rate = yaml.safe_load(run.config_file.read_bytes())["optim"]["lr"]
        return {"lr": rate, "loss": run.metrics()[-1]["val/loss"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 128, 256])
    parser.add_argument("--folder", type=Path, default=Path("runs/rates"))
    args = parser.parse_intermixed_args()

    ledger = MemoryTracker(args.folder, code=our_code())
    for width in args.widths:
        settings = [f"model.dim={width}", *args.settings]
        default = ledger.result(trained, settings=settings)

        def loss_at(lr, settings=settings, default=default):
            same = lr == default["lr"]
            return (default if same else ledger.result(trained, settings=[*settings, f"optim.lr={lr}"]))["loss"]

        losses = sweep(loss_at, default["lr"], FACTOR)
        by_rate = ", ".join(f"{lr}: {loss:.3f}" for lr, loss in losses.items())
        print(f"width {width}: the default is {default['loss'] - min(losses.values()):.3f} above the best of {by_rate}")


if __name__ == "__main__":
    main()
