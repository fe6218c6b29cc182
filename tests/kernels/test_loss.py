import pytest
import torch
import torch.nn.functional as F

from llmtrain.kernels import loss
from tests.helpers import PeakMemory, make_stepper, random_rows, settings


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize(("tokens", "z_weight"), [(1, 0), (700, 0), (700, 0.1)])
def test_equals_float64_and_padding_gets_no_probability(monkeypatch, tokens, z_weight, dtype, tolerance):
    monkeypatch.setattr(loss, "CPU_LOGITS", 1)
    torch.manual_seed(0)
    hidden, weight = torch.randn(tokens, 16, dtype=dtype, requires_grad=True), torch.randn(64, 16) / 2
    targets = torch.randint(50, (tokens,))
    targets[1::3] = loss.IGNORED
    total, log_z, z_loss = loss.linear_cross_entropy(hidden, weight.requires_grad_(), targets, 50, z_weight=z_weight)
    logits = hidden.double() @ weight[:50].double().T
    expected = F.cross_entropy(logits, targets, reduction="sum")

    found = [total, log_z, *torch.autograd.grad(3 * total, [hidden, weight])]
    log_zs = logits[targets >= 0].logsumexp(-1)
    objective = expected + z_weight * log_zs.square().sum()
    wanted = [expected, log_zs.sum(), *torch.autograd.grad(3 * objective, [hidden, weight])]
    assert (
        z_loss is None if not z_weight else z_loss.item() == pytest.approx(log_zs.square().sum().item(), rel=tolerance)
    )
    for a, b in zip(found, wanted, strict=True):
        assert (a - b).norm() <= tolerance * b.norm()
    assert not found[-1][50:].any()


def test_in_a_step_logits_exist_one_chunk_at_a_time():
    tokens, vocab_size = 4096, 16384
    stepper = make_stepper(settings(f"train.batch_tokens={tokens}", vocab_size=vocab_size))
    assert stepper.runtime.accumulation_steps == 1
    with PeakMemory() as memory:
        stepper.step(random_rows(tokens // 32, 32), 1, 1)
    assert memory.largest == 4 * loss.CPU_LOGITS
    assert memory.peak < 4 * tokens * vocab_size / 3
