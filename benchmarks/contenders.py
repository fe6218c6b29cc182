"""One framework's process in `throughput.py`. It warms up, then times one round for each line on standard input."""

import itertools
import json
import os
import sys
import time
import timeit
from pathlib import Path

from shapes import SHAPES

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

WARM_UP_STEPS = 3


def llmtrain_step(shape, device, precision, settings):
    import numpy as np

    from llmtrain.config.compose import compose
    from llmtrain.data.rows import Row
    from llmtrain.model.size import model_size
    from llmtrain.recipe import derive_recipe, derive_shape
    from llmtrain.runtime.world import World
    from llmtrain.step.stepper import Stepper
    from llmtrain.training.auto_settings import choose_runtime_settings

    config = compose(*shape.settings(), f"train.precision={precision}", "train.steps=100000", "data.train=x", *settings)
    config, world = derive_shape(config, 0), World(device)
    size = model_size(config.model, shape.vocab_size, shape.seq_len)
    config = derive_recipe(config, shape.vocab_size, 10**12, size.active_parameters)
    stepper = Stepper(config, None, choose_runtime_settings(config, config.train.steps, world), 0, world)
    random, count = np.random.default_rng(0), itertools.count(1)

    def row():
        ends = np.flatnonzero(random.random(shape.seq_len - 1) < 1 / shape.document_tokens) + 1
        return Row(random.integers(shape.vocab_size, size=shape.seq_len), np.diff([0, *ends, shape.seq_len]), None)

    batches = itertools.cycle([[row() for _ in range(shape.rows)] for _ in range(32)])
    return lambda: stepper.step(next(batches), next(count), config.train.steps)


def peer_step(name, shape, device, dtype):
    import torch
    from peers import trainer

    _, take_step = trainer(name, "llama", shape, device, dtype)
    batches = itertools.cycle(torch.randint(shape.vocab_size, (32, shape.rows, shape.seq_len + 1), device=device))
    return lambda: take_step(next(batches), 1, 100)


def matmul_flops(dtype):
    """A CPU has no published peak, so use its best speed on a large matmul."""
    import torch

    square = torch.randn(2048, 2048, dtype=dtype)
    return 2 * len(square) ** 3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=3))


def main(name, shape_name, precision, *settings):
    import torch

    from llmtrain.runtime.device import claim_device, compute_dtype, device_name, peak_flops, peak_memory_bytes

    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Send what libraries print to standard error, so that it does not corrupt the JSON.
    shape, device = SHAPES[shape_name], claim_device()
    dtype = compute_dtype(precision, device)
    if name == "llmtrain":
        step = llmtrain_step(shape, device, precision, settings)
    else:
        step = peer_step(name, shape, device, dtype)

    def run(steps):
        began = time.perf_counter()
        for _ in range(steps):
            report = step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / steps, report

    def answer(**facts):
        torch.cuda.empty_cache()  # Free the GPU's memory for the next framework.
        print(json.dumps(facts | {"peak_gib": peak_memory_bytes(device) / 2**30}), file=answers)

    run(WARM_UP_STEPS)
    peak = peak_flops(device_name(device), dtype)
    answer(device=device_name(device), precision=str(dtype).removeprefix("torch."), torch=torch.__version__)
    for seconds in sys.stdin:
        if name == "llmtrain" and device.type == "cpu":
            peak = max(peak or 0, matmul_flops(dtype))
        step_s, _ = run(1)  # Not counted, because it has to allocate the memory again.
        step_s, report = run(max(2, round(float(seconds) / step_s)))
        speed, facts = shape.batch_tokens / step_s, {}
        if name == "llmtrain" and peak:
            facts["mfu"] = speed * report["flops_per_token"].item() / peak
        answer(tokens_per_s=speed, **facts)


if __name__ == "__main__":
    main(*sys.argv[1:])
