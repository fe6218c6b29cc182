"""Time llmtrain to the validation losses that tuned peers reach on a rung of the ladder, on this machine's GPU or CPU.

    python benchmarks/time_to_loss.py CORPUS --nanochat CHECKOUT [--rung s] [KEY=VALUE ...]
    python benchmarks/time_to_loss.py CORPUS --nanochat CHECKOUT --rung 125m --peers nanochat

Each peer trains for the rung's steps, at the best learning rate of a full-length sweep with seed 0. llmtrain trains
for shorter or longer until it has a run on either side of each peer's loss, and its time is interpolated between them.
Every run completes its schedule. Each framework uses the faster of bf16 and fp32. Figures are means over the seeds.

The runs are those of `ladder.py`, and share its cache, so an interrupted benchmark resumes.
"""

from argparse import ArgumentTypeError
from functools import partial
from itertools import pairwise
from statistics import fmean

from ladder import PEERS, Rung, describe, precisions, rung_parser, settings_for
from shapes import RUNGS
from sweeps import sweep

TRIAL_STEPS = 20
LR_FACTOR = 2
LENGTH_FACTOR, MAX_LENGTHS = 1.5, 6


def runner(rung, framework, args):
    """Return `run(steps, seed, lr_scale=)`, in the faster precision. The trials also fill the compile cache."""
    run = partial(rung.run, framework, settings=settings_for(framework, args))
    faster = min(precisions(), key=lambda precision: run(TRIAL_STEPS, 0, precision)["train_s"])
    print(f"{framework} uses {faster}.")
    return partial(run, precision=faster)


def over_seeds(run, steps, seeds):
    results = [run(steps, seed) for seed in range(seeds)]
    means = {key: fmean(result[key] for result in results) for key in ("loss", "train_s", "total_s", "peak_gib")}
    losses, warm = [result["loss"] for result in results], all(result["warm_cache"] for result in results)
    return results[0] | means | {"steps": steps, "losses": losses, "warm_cache": warm}


def best_lr_scale(run, name, steps):
    losses = sweep(lambda scale: run(steps, 0, lr_scale=scale)["loss"], 1.0, LR_FACTOR)
    print(
        f"{name}, loss by learning rate scale:", ", ".join(f"{scale:g}: {loss:.3f}" for scale, loss in losses.items())
    )
    return min(losses, key=losses.get)


def runs_around(run, steps, losses):
    """Return runs from the shortest to the longest, with lengths added until they span `losses`."""
    runs = [run(steps)]
    while len(runs) < MAX_LENGTHS:
        if runs[-1]["loss"] > min(losses):
            runs.append(run(round(runs[-1]["steps"] * LENGTH_FACTOR)))
        elif runs[0]["loss"] < max(losses):
            runs.insert(0, run(round(runs[0]["steps"] / LENGTH_FACTOR)))
        else:
            break
    return runs


def at_loss(runs, loss):
    """Interpolate geometrically between the runs on either side of `loss`. None if there are no such runs."""
    for short, long in pairwise(runs):
        if long["loss"] <= loss <= short["loss"]:
            part = (short["loss"] - loss) / (short["loss"] - long["loss"])
            return {key: short[key] ** (1 - part) * long[key] ** part for key in ("steps", "train_s", "total_s")}
    return None


def report(ours, peers):
    print(f"\nOn {ours[0]['device']}:")
    for name, run in [*(("llmtrain", run) for run in ours), *peers.items()]:
        seeds = ", ".join(f"{loss:.3f}" for loss in run["losses"])
        print(f"{name:<24} {run['steps']:>6} steps  loss {run['loss']:.3f} ({seeds})  {describe(run)}")
    for name, peer in peers.items():
        if (equal := at_loss(ours, peer["loss"])) is None:
            print(f"Against {name}: give --steps that end on both sides of a loss of {peer['loss']:.3f}.")
            continue
        steps, train, total = (peer[key] / equal[key] for key in ("steps", "train_s", "total_s"))
        print(
            f"Against {name}: llmtrain needs {equal['steps']:.0f} steps and {equal['train_s']:.0f} s. Speed-up "
            f"{train:.2f}: {steps:.2f} from the steps, {train / steps:.2f} from throughput. With start-up, {total:.2f}."
        )


def peer_option(text):
    name, _, scale = text.partition("=")
    if name not in PEERS:
        raise ArgumentTypeError(f"{name} is not one of {', '.join(PEERS)}")
    return name, float(scale) if scale else None


def main():
    parser = rung_parser(__doc__)
    parser.add_argument(
        "--peers",
        nargs="+",
        type=peer_option,
        default=[(name, None) for name in PEERS],
        metavar="NAME[=SCALE]",
        help=f"of {', '.join(PEERS)}. A scale multiplies the peer's learning rates, and skips its sweep",
    )
    parser.add_argument("--steps", type=int, nargs="+", help="the lengths of llmtrain's runs; by default searched for")
    parser.add_argument("--seeds", type=int, choices=range(1, 11), default=2)
    args = parser.parse_intermixed_args()

    rung, steps, peers = Rung(args), RUNGS[args.rung], {}
    # All the trials come first, so that a framework that cannot run fails early.
    runners = {name: runner(rung, name, args) for name in [*dict(args.peers), "llmtrain"]}
    for name, scale in args.peers:
        scale = scale or best_lr_scale(runners[name], name, steps)
        peers[f"{name} at {scale:g} x lr"] = over_seeds(partial(runners[name], lr_scale=scale), steps, args.seeds)
    run = partial(over_seeds, runners["llmtrain"], seeds=args.seeds)
    losses = [peer["loss"] for peer in peers.values()]
    report([*map(run, sorted(args.steps))] if args.steps else runs_around(run, steps, losses), peers)


if __name__ == "__main__":
    main()
