"""The peak memory of a full step: by sequence length, with activation checkpointing, and against `transformers`."""

import argparse
import json
import statistics
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from allocator import peak_of_a_step
from contenders import llmtrain_step, peer_step
from shapes import SHAPES, Shape

from llmtrain.runtime.device import claim_device, compute_dtype, device_name

MIB = 2**20
LENGTHS = [1024 << doublings for doublings in range(6)]
# By device: a GPU needs larger shapes to be busy.
ONE_ROW = {"cpu": Shape(64, 2, 1, 1, 192, 4096, 0, 1, 1), "cuda": Shape(768, 12, 6, 2, 2048, 4096, 0, 1, 1)}
DEEP = {"cpu": Shape(256, 24, 4, 4, 768, 4096, 512, 8, 8), "cuda": Shape(1024, 32, 8, 4, 2816, 32768, 2048, 16, 16)}
WIDE = {"cpu": SHAPES["benchmark"], "cuda": SHAPES["125m"]._replace(rows=16, micro_rows=16)}


def ours(shape, device, compiled, checkpointing="none"):
    settings = [f"train.compile={compiled}", f"parallel.activation_checkpointing={checkpointing}"]
    # Turn off CUDA graphs, because the allocator does not see a replay.
    with mock.patch("llmtrain.training.auto_settings.LAUNCH_BOUND_FLOPS", 0):
        return llmtrain_step(shape, device, "auto", settings)[0]


def length(device, compiled):
    shape = ONE_ROW[device.type]
    peaks = [peak_of_a_step(lambda n=n: ours(shape._replace(seq_len=n), device, compiled), device) for n in LENGTHS]
    line = np.polynomial.Polynomial.fit(LENGTHS, peaks, 1)
    off = max(abs(line(np.array(LENGTHS)) / peaks - 1))
    # Each doubling would add twice what the one before did if the growth were linear, and four times if quadratic.
    last_growth = (peaks[-1] - peaks[-2]) / (peaks[-2] - peaks[-3])
    mib = {n: peak / MIB for n, peak in zip(LENGTHS, peaks, strict=True)}
    return {"peak_mib": mib, "furthest_from_a_line": off, "last_growth": last_growth}


def checkpointing(device, compiled):
    peaks = {
        mode: peak_of_a_step(lambda mode=mode: ours(DEEP[device.type], device, compiled, mode), device) / MIB
        for mode in ("none", "selective", "full")
    }
    return {"peak_mib": peaks, "saved": {mode: 1 - peaks[mode] / peaks["none"] for mode in ("selective", "full")}}


def checkpointing_time(device, compiled, rounds=5):
    steps = {mode: ours(DEEP[device.type], device, compiled, mode) for mode in ("none", "full")}

    def seconds(step):
        began = time.perf_counter()
        step()["loss"].item()
        return time.perf_counter() - began

    _, *timed = [{mode: seconds(step) for mode, step in steps.items()} for _ in range(1 + rounds)]
    extra = sorted(each["full"] / each["none"] - 1 for each in timed)
    medians = {mode: statistics.median(each[mode] for each in timed) for mode in steps}
    return {"seconds": medians, "extra_time": statistics.median(extra), "rounds": extra}


def vocabulary(device, compiled):
    shape, dtype = WIDE[device.type]._replace(vocab_size=128256), compute_dtype("auto", device)
    peaks = {"llmtrain": peak_of_a_step(lambda: ours(shape, device, compiled), device) / MIB}
    with torch.compiler.set_stance("default" if compiled else "force_eager"):
        peaks["transformers"] = peak_of_a_step(lambda: peer_step("transformers", shape, device, dtype), device) / MIB
    return {"peak_mib": peaks, "share": peaks["llmtrain"] / peaks["transformers"]}


BENCHMARKS = {each.__name__: each for each in (length, checkpointing, checkpointing_time, vocabulary)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--compile", action="store_true", help="compile llmtrain and transformers")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()

    device = claim_device()
    results = {"device": device_name(device), "torch": torch.__version__, "compiled": args.compile}
    for name in args.only:
        results[name] = BENCHMARKS[name](device, args.compile)
        rounded = json.loads(json.dumps(results[name]), parse_float=lambda text: round(float(text), 3))
        print(name, json.dumps(rounded), flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
