"""Pretrain LLaMA-style language models from raw text. `llmtrain.load(MODEL).generate(PROMPT)` uses one."""

import importlib
from typing import Any

from llmtrain import errors as errors

__version__ = "0.4.0"


def __getattr__(name: str) -> Any:
    """`load` needs torch, which most commands should not wait for."""
    if name == "load":
        return importlib.import_module("llmtrain.inference").load
    raise AttributeError(f"module 'llmtrain' has no attribute {name!r}")
