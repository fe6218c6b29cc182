import logging

import pytest
import torch

from llmtrain.errors import UserError
from llmtrain.memory.auto_batch import Choice
from llmtrain.training import auto_settings
from llmtrain.training.auto_settings import choose_runtime_settings
from tests.helpers import CPU, settings


def test_with_no_compiler_auto_runs_eagerly_and_says_why(monkeypatch, caplog):
    assert choose_runtime_settings(settings("train.compile=auto"), 10**9, CPU).compile
    monkeypatch.setenv("CXX", "absent-compiler")
    with caplog.at_level(logging.INFO, "llmtrain"):
        assert not choose_runtime_settings(settings("train.compile=auto"), 10**9, CPU).compile
    [line] = caplog.messages
    assert "absent-compiler" in line
    with pytest.raises(UserError, match=r"train\.compile.*absent-compiler"):
        choose_runtime_settings(settings("train.compile=true"), 1, CPU)


@pytest.mark.parametrize(("fast", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_bf16_only_where_it_is_fast(monkeypatch, fast, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: fast)
    assert choose_runtime_settings(settings("train.precision=auto"), 1, CPU).dtype == dtype


@pytest.mark.parametrize(
    ("checkpointing", "size", "peak_gib", "allowed", "expected"),
    [
        ("none", 2, 0.004, True, True),
        ("none", 2, 0.006, True, False),
        ("none", 7, 0.006, True, True),
        ("full", 2, 0.004, True, False),
        ("none", 7, 0.004, False, False),
    ],
)
def test_accumulated_micro_batches_use_cuda_graphs_if_there_is_room(
    monkeypatch, checkpointing, size, peak_gib, allowed, expected
):
    monkeypatch.setattr(auto_settings, "_supports_cuda_graphs", lambda *_: True)
    monkeypatch.setattr(auto_settings, "choose_micro_batch", lambda *_: Choice(checkpointing, size, peak_gib * 2**30))
    config = settings("plan.memory_gib=0.01", f"train.cuda_graphs={allowed}")
    first = choose_runtime_settings(config, 1, CPU)
    assert first.cuda_graphs == choose_runtime_settings(config, 1, CPU, first.to_save()).cuda_graphs == expected
