import logging

import pytest
import torch

from llmtrain.errors import UserError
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
