import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from llmtrain.config.size import training_flops
from llmtrain.data.rows import Row
from llmtrain.kernels.attention.probe import reference
from llmtrain.monitor import meter
from llmtrain.runtime.device import peak_flops
from tests.helpers import CPU, make_stepper, random_rows, settings


def test_the_peak_is_the_exact_cards_dense_one_or_unknown():
    assert peak_flops("NVIDIA H100 80GB HBM3", torch.bfloat16) == 989e12
    assert peak_flops("NVIDIA H100 PCIe", torch.bfloat16) == 756e12
    assert peak_flops("NVIDIA H100 80GB HBM3 MIG 1g.10gb", torch.bfloat16) is None
    assert peak_flops("NVIDIA H100 80GB HBM3", torch.float32) is None


@pytest.mark.parametrize("card", ["NVIDIA H200", "A new card"])
def test_mfu_is_shown_only_for_a_known_card(monkeypatch, card):
    monkeypatch.setattr(meter, "device_name", lambda _: card)
    config = settings()
    metrics = meter.Meter(config, torch.bfloat16, 0, CPU).read(1000, attended=5)
    expected = training_flops(config.model, 301, 1, 5) * metrics["perf/tokens_per_s"] / 989e12
    assert metrics.get("perf/mfu") == (pytest.approx(expected) if "H200" in card else None)


def test_flops_equal_torchs_count():
    config = settings(vocab_size=384)
    stepper = make_stepper(config)
    for block in stepper.model.blocks:
        block.attention.attend = reference  # Dense, so it multiplies every pair in a document.
    [batch] = stepper.batches([Row(np.arange(32), np.array([20, 12]), None)] * 7, 1)
    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: addmm}) as counter:
        stepper.model(batch).total.backward()
    pairs = batch.spans.queries.diff().square().sum().item()
    assert counter.get_total_flops() == training_flops(config.model, 384, 7 * 32, pairs)


def addmm(total, a, b, **_):
    return 2 * a[0] * a[1] * b[1]


def test_only_unmasked_pairs_count():
    rows = random_rows(7, 32)
    seen = [min(index + 1, 4) for row in rows for length in row.lengths for index in range(length)]
    assert make_stepper(settings("model.window=4")).step(rows, 1, 1)["attended"] == pytest.approx(sum(seen) / len(seen))
