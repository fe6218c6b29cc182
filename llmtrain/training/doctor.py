"""The checks behind `llmtrain doctor`. Each one runs the code that training would run."""

import platform
import shutil
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from rich.filesize import decimal

from llmtrain.config.compose import compose
from llmtrain.kernels.attention.backends import BACKENDS
from llmtrain.kernels.attention.probe import why_unusable
from llmtrain.parallel.compilation import why_no_compiler
from llmtrain.recipe import derive_shape
from llmtrain.runtime.device import compute_dtype, device_name, memory_bytes
from llmtrain.runtime.world import World, connect


class Finding(NamedTuple):
    verdict: Literal["ok", "no", "FAIL"]  # "no" means that something optional is missing.
    subject: str
    detail: str


def run_checks(world: World) -> Iterator[Finding]:
    device, dtype = world.device, compute_dtype("auto", world.device)
    yield Finding("ok", "software", f"Python {platform.python_version()}, torch {torch.__version__}")
    count = torch.cuda.device_count() or 1
    precision = str(dtype).removeprefix("torch.")
    yield Finding("ok", "device", f"{count} x {device_name(device)}, {decimal(memory_bytes(device))}, {precision}")
    if device.type == "cpu" and shutil.which("nvidia-smi"):
        yield Finding("no", "GPU", "there is a driver, but torch sees no GPU: install a matching CUDA build")
    yield from _attention(world, dtype)
    yield _collectives(world)
    yield _compiler(device)


def _attention(world: World, dtype: torch.dtype) -> Iterator[Finding]:
    model = derive_shape(compose("model=125m"), text_bytes=0).model
    default = None
    for name in BACKENDS:
        reason = world.first_error(why_unusable(name, model, dtype, world.device))
        default = default or (None if reason else name)
        passed = "matches the reference" + (", and is preferred" if default == name else "")
        yield Finding("no" if reason else "ok", f"attention {name}", reason or passed)
    if default is None:
        yield Finding("FAIL", "attention", "no backend works: reinstall torch")


def _collectives(world: World) -> Finding:
    try:
        with nullcontext(world) if world.control else connect(dist.HashStore(), 0, 1, world.device) as group:
            ranks = torch.arange(group.size, dtype=torch.float32, device=group.device)
            own_rank, exchanged = torch.full_like(ranks, group.rank), torch.empty_like(ranks)
            dist.all_to_all_single(exchanged, own_rank)
            correct = exchanged.equal(ranks) and group.sum(own_rank).eq(ranks.sum()).all().item()
            detail = f"all-reduce and all-to-all over {dist.get_backend()}, {group.size} rank(s)"
            return Finding("FAIL" if group.any(not correct) else "ok", "collectives", detail)
    except RuntimeError as error:
        return Finding("FAIL", "collectives", str(error).partition("\n")[0])


def _compiler(device: torch.device) -> Finding:
    if reason := why_no_compiler(device):
        return Finding("no", "compiler", f"{reason}; training runs eagerly, and slower")
    x = torch.linspace(-1, 1, 64, device=device)
    try:
        torch.testing.assert_close(torch.compile(lambda x: x.sin() + x)(x), x.sin() + x)
    except (RuntimeError, AssertionError) as error:
        return Finding("FAIL", "compiler", str(error).partition("\n")[0] + " (train.compile=false avoids it)")
    return Finding("ok", "compiler", "compiles and runs a kernel")
