"""Compare the default learning rate with the best of a sweep, at several model widths.

    python benchmarks/learning_rates.py --widths 64 128 256 [KEY=VALUE ...]

Without settings it trains on the demo's text. Finished runs are kept in --folder and not repeated.
"""

import argparse
import tempfile
from pathlib import Path

import yaml
from sweeps import ResultCache, llmtrain, source_digest, sweep

from llmtrain.runs.folder import RunFolder

FACTOR = 1.4


def trained(settings):
    with tempfile.TemporaryDirectory() as folder:
        run = RunFolder(Path(folder, "run"))
        llmtrain("train", *settings, f"run.dir={run.path}", "eval.sample_tokens=0")
        lr = yaml.safe_load(run.config_file.read_bytes())["optim"]["lr"]
        return {"lr": lr, "loss": run.metrics()[-1]["val/loss"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 128, 256])
    parser.add_argument("--folder", type=Path, default=Path("runs/rates"))
    args = parser.parse_intermixed_args()

    cache = ResultCache(args.folder, code=source_digest())
    for width in args.widths:
        settings = [f"model.dim={width}", *args.settings]
        default = cache.result(trained, settings=settings)

        def loss_at(lr, settings=settings, default=default):
            same = lr == default["lr"]
            return (default if same else cache.result(trained, settings=[*settings, f"optim.lr={lr}"]))["loss"]

        losses = sweep(loss_at, default["lr"], FACTOR)
        by_lr = ", ".join(f"{lr}: {loss:.3f}" for lr, loss in losses.items())
        print(f"width {width}: the default is {default['loss'] - min(losses.values()):.3f} above the best of {by_lr}")


if __name__ == "__main__":
    main()
