"""Pretrain LLaMA-style language models from raw text. `llmtrain.train` trains one, and `llmtrain.load` opens one."""

import importlib
from typing import TYPE_CHECKING, Any

from llmtrain import errors as errors
from llmtrain.registry import register as register

if TYPE_CHECKING:
    from llmtrain.inference import load as load
    from llmtrain.launch.train import train as train
    from llmtrain.training.callbacks import Callback as Callback
    from llmtrain.training.callbacks import Trainer as Trainer

__version__ = "0.4.0"

_MODULES = {
    "load": "inference",
    "train": "launch.train",
    "Callback": "training.callbacks",
    "Trainer": "training.callbacks",
}


def __getattr__(name: str) -> Any:
    """Import the names in `_MODULES` on first use. They need torch, whose import most commands should not wait for."""
    if name in _MODULES:
        return getattr(importlib.import_module(f"llmtrain.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'llmtrain' has no attribute {name!r}")
