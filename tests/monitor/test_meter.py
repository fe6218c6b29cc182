import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from llmtrain.data.rows import Row
from llmtrain.kernels.attention.probe import reference
from llmtrain.model.size import size_of
from llmtrain.monitor import meter
from llmtrain.runtime.device import peak_flops
from tests.helpers import make_stepper, on_ranks, random_rows, settings

FLOPS_PER_PAIR = 12 * 4 * 8  # In each of the two layers, with 4 heads of size 8.


def test_peak_flops_are_dense_and_need_an_exact_gpu_name():
    assert peak_flops("NVIDIA H100 80GB HBM3", torch.bfloat16) == 989e12
    assert peak_flops("NVIDIA H100 PCIe", torch.bfloat16) == 756e12
    assert peak_flops("NVIDIA H100 80GB HBM3 MIG 1g.10gb", torch.bfloat16) is None
    assert peak_flops("NVIDIA H100 80GB HBM3", torch.float32) is None


def read_on(world, gpu):
    meter.device_name = lambda _: gpu
    return meter.Meter(torch.bfloat16, 0, world).read(1000, flops_per_token=5e9)


def test_mfu_counts_all_gpus_and_is_absent_for_an_unknown_gpu():
    metrics = on_ranks(2, read_on, "NVIDIA H200")
    flops = 5e9 * metrics["perf/tokens_per_s"]
    assert metrics["perf/mfu"] == pytest.approx(flops / (2 * 989e12), rel=1e-6, abs=0)
    assert "perf/mfu" not in on_ranks(1, read_on, "A new gpu")


def test_flops_equal_torchs_count():
    config = settings(vocab_size=384)
    stepper = make_stepper(config)
    for block in stepper.model.blocks.values():
        block.attention.core.backend = reference  # Dense, so it multiplies every pair in a document.
    [batch] = stepper.batches([Row(np.arange(32), np.array([20, 12]), None)] * 7, 1)
    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: addmm}) as counter:
        stepper.model(batch).cross_entropy.backward()
    pairs = batch.spans.queries.diff().square().sum().item()
    assert counter.get_total_flops() == size_of(config).flops_per_token * 7 * 32 + 2 * FLOPS_PER_PAIR * pairs


def test_only_active_experts_count():
    flops = {k: size_of(settings("model.experts.count=8", f"model.experts.top_k={k}")).flops_per_token for k in (1, 2)}
    assert flops[1] - size_of(settings()).flops_per_token == 6 * 2 * 8 * 32  # The routers.
    assert flops[2] - flops[1] == 6 * 2 * 3 * 32 * 40


def addmm(total, a, b, **_):
    return 2 * a[0] * a[1] * b[1]


def test_only_unmasked_pairs_count():
    rows = random_rows(7, 32)
    seen = [min(index + 1, 4) for row in rows for length in row.lengths for index in range(length)]
    found = make_stepper(settings("model.window=4")).step(rows, 1, 1)["flops_per_token"]
    assert found - size_of(settings()).flops_per_token == pytest.approx(
        2 * FLOPS_PER_PAIR * sum(seen) / len(seen), rel=1e-4
    )
