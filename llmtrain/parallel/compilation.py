"""`torch.compile`, one block at a time. Blocks of one kind share a compiled graph, so depth adds no compile time."""

import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from llmtrain.model import Model


def compile_model(model: Model, compiler: Callable[..., Any] = torch.compile) -> None:
    torch.compiler.reset()  # Otherwise the models of a sweep would together reach the limit on recompiles.
    # A plug-in that reads its layer's index is compiled once for each block.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 2 * len(model.all_blocks()))
    final_norms = [module for name, module in model.named_children() if name.endswith("norm")]
    for module in (*model.all_blocks(), *final_norms):
        module.forward = compiler(module.forward, dynamic=False)
    model.loss_kernel = compiler(model.loss_kernel, dynamic=False)


def why_no_compiler(device: torch.device) -> str | None:
    """Return the reason why `torch.compile` cannot run on this machine, or None if it can."""
    if device.type == "cuda":
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed (pip install triton)"
        if torch.cuda.get_device_capability(device) < (7, 0):
            return "Triton does not support this GPU"
    variable, defaults = ("CC", ("gcc", "clang")) if device.type == "cuda" else ("CXX", ("g++",))
    compilers = (os.environ[variable],) if variable in os.environ else defaults
    if not any(map(shutil.which, compilers)):
        return f"the compiler `{compilers[0]}` is missing (install build-essential, or set {variable})"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers are missing (install python3-dev)"
    return None
