import logging
import sys
from dataclasses import replace

import pytest
import torch

from llmtrain.errors import UserError
from llmtrain.kernels.attention import blocked, sdpa
from llmtrain.kernels.attention.backends import BACKENDS, Backend
from llmtrain.kernels.attention.interface import Spans
from llmtrain.kernels.attention.probe import reference, why_unusable
from llmtrain.training.auto_settings import choose_attention
from tests.helpers import CPU, settings
from tests.kernels.cases import CASES, worst_error

ON_CPU = {"blocked": blocked.attend, "sdpa": sdpa.attend}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", [*ON_CPU, "reference"])
def test_outputs_and_gradients(name, case):
    assert worst_error(ON_CPU.get(name, reference), "cpu", torch.float32, head_dim=12, **CASES[case]) < 2e-6


@pytest.mark.parametrize("name", ON_CPU)
def test_bf16_passes_the_probe(name):
    assert why_unusable(name, settings().model, torch.bfloat16, CPU.device) is None


@pytest.mark.parametrize("causal", [False, True])
def test_dropout_applies_to_the_probabilities_and_backward_uses_the_same_mask(causal):
    torch.manual_seed(0)
    q, k, spans = torch.randn(300, 1, 300), torch.randn(300, 1, 300), Spans.of([0, 300], [0, 300], 300, 300)
    v = torch.eye(300)[:, None].requires_grad_()  # So the output is the probabilities.
    full, dropped = (sdpa.attend(q, k, v, spans, causal=causal, window=None, dropout=p)[:, 0] for p in (0, 0.25))
    assert (dropped[full > 0] == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    torch.testing.assert_close(dropped, full / 0.75 * (dropped > 0))
    torch.testing.assert_close(torch.autograd.grad(dropped[:, 0].sum(), v)[0][:, 0, 0], dropped.sum(0))
    assert choose_attention(settings("model.attention_dropout=0.1").model, torch.float32, CPU) == "sdpa"


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", ON_CPU)
def test_a_sliding_window_reduces_the_work(name, causal):
    def pairs(window):
        q, spans = torch.randn(4096, 1, 8), Spans.of([0, 4096], [0, 4096], 4096, 4096)
        with torch.profiler.profile(record_shapes=True) as profile:
            ON_CPU[name](q, q, q, spans, causal=causal, window=window)
        calls = [event.input_shapes for event in profile.events() if event.name.endswith("flash_attention_for_cpu")]
        return sum(queries[2] * keys[2] for queries, keys, *_ in calls)

    assert 0 < pairs(64) < pairs(1024) / 3 < pairs(None) / 6


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"window": window}) for name in ON_CPU for window in (None, 100)),
        ("sdpa", {"window": None, "dropout": 0.1}),
    ],
)
def test_memory_is_linear_in_length(name, options):
    def peak(length):
        q, k, v = (torch.randn(length, 1, 8, requires_grad=True) for _ in range(3))
        spans = Spans.of([0, length], [0, length], length, length)
        with torch.profiler.profile(profile_memory=True) as profile:
            ON_CPU[name](q, k, v, spans, causal=True, **options).sum().backward()
        changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        return torch.tensor([e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0).max()

    assert peak(8192) < 4.5 * peak(2048)
    assert peak(8192) < (4 * 8192**2 // 2 if "dropout" in options else 8192**2 // 8)


def ignores_documents(q, k, v, spans, **options):
    return reference(q, k, v, Spans.of([0, len(q)], [0, len(q)], len(q), len(q)), **options)


FAULTY = {
    "sees the future": lambda *inputs, causal, window: reference(*inputs, causal=False, window=window),
    "ignores documents": ignores_documents,
    "window off by one": lambda *inputs, causal, window: reference(*inputs, causal=causal, window=window + 1),
    "wrong backward": lambda q, *rest, **options: reference(2 * q - q.detach(), *rest, **options),
    "not a number": lambda *inputs, **options: reference(*inputs, **options) * torch.nan,
    "crashes": lambda *inputs, **options: 1 / 0,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", FAULTY)
def test_auto_skips_a_faulty_backend_and_a_forced_one_fails(monkeypatch, caplog, fault, dtype):
    monkeypatch.setitem(BACKENDS, "blocked", Backend(lambda: FAULTY[fault], devices=("cpu",)))
    model = settings("model.window=4096").model
    with caplog.at_level(logging.INFO, "llmtrain"):
        assert choose_attention(model, dtype, CPU) == "sdpa"
    assert "because blocked" in caplog.text
    with pytest.raises(UserError, match=r"model\.attention: blocked"):
        choose_attention(replace(model, attention="blocked"), dtype, CPU)


def test_the_message_for_a_missing_package_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(BACKENDS, "flash2", replace(BACKENDS["flash2"], devices=("cpu",), fused_on=None))
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    assert "pip install" in why_unusable("flash2", settings().model, torch.float32, CPU.device)


def test_a_backend_is_checked_with_full_attention_too_if_any_layer_has_it(monkeypatch):
    def right_only_with_a_window(*inputs, window, **options):
        return sdpa.attend(*inputs, window=window or 1, **options)

    monkeypatch.setitem(BACKENDS, "blocked", Backend(lambda: right_only_with_a_window, devices=("cpu",)))
    for layer_types, expected in (("[sliding,conv]", "blocked"), ("[sliding,attention]", "sdpa")):
        model = settings("model.window=8", f"model.layer_types={layer_types}").model
        assert choose_attention(model, torch.float32, CPU) == expected
