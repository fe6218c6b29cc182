"""`torch.compile`, a block at a time: all blocks share one compiled graph, so depth costs nothing."""

import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from llmtrain.model.transformer import Transformer


def compile_model(model: Transformer, compiler: Callable[..., Any] = torch.compile) -> None:
    torch.compiler.reset()  # The models of a sweep would otherwise add up to the limit on recompiles.
    for module in (*model.all_blocks(), model.encoder_norm, model.norm):
        module.forward = compiler(module.forward, dynamic=False)
    model.score = compiler(model.score, dynamic=False)


def why_no_compiler(device: torch.device) -> str | None:
    """What `torch.compile` lacks on this machine, if anything."""
    if device.type == "cuda":
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed (pip install triton)"
        if torch.cuda.get_device_capability(device) < (7, 0):
            return "Triton does not support this card"
    variable, defaults = ("CC", ("gcc", "clang")) if device.type == "cuda" else ("CXX", ("g++",))
    compilers = (os.environ[variable],) if variable in os.environ else defaults
    if not any(map(shutil.which, compilers)):
        return f"the compiler `{compilers[0]}` is missing (install build-essential, or set {variable})"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers are missing (install python3-dev)"
    return None
