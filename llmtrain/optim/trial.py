"""Test a user's optimizer on two small matrices: whether it runs, resumes exactly and can be sharded."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from llmtrain.config.plugins import optimizer_class
from llmtrain.config.schema import OptimConfig
from llmtrain.errors import UserError
from llmtrain.optim.custom import CustomOptimizer
from llmtrain.optim.elementwise import COLLECTIVES
from llmtrain.runtime.shards import Shard

SHAPES = ((192, 128), (128, 128))
GRADIENT_STDS = (1e-2, 1e-4, 1, 1e-3, 1e-2, 1e-1, 1e-3, 1e-2)  # One for each step.
RESUME_STEP = 3
LR = 0.01
FULL = (slice(0, None), slice(0, None))
SHARD = (slice(32, 96), slice(64, 128))  # A block of each matrix, which stands in for one rank's shard.


@dataclass(frozen=True)
class Findings:
    why_not_sharded: str | None
    state_copies: float  # The size of the optimizer's state, as a multiple of the size of the weights.


def try_optimizer(config: OptimConfig, device: torch.device | str) -> Findings:
    """Test the optimizer. Raise if it would fail or train incorrectly even without sharding."""
    optimizer_class(config.name)
    try:
        return _findings(replace(config, lr=LR, weight_decay=0.0), device)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"optim.name: {config.name} failed in a trial on two small matrices, with {_with_location(error)}\n"
            "It is constructed as Optimizer(parameters, lr=optim.lr, **optim.args), and step() gets no closure."
        ) from error


def _findings(config: OptimConfig, device: torch.device | str) -> Findings:
    reasons_not_to_shard: list[str] = []

    def on_mixing(operator: str) -> None:
        if operator.startswith(COLLECTIVES):
            raise UserError(f"optim.name: {config.name} communicates between ranks. Use its single-device version.")
        reasons_not_to_shard.append(f"it calls {operator}")

    full = _train(config, device, FULL, on_mixing)
    resumed = _train(config, device, FULL, on_mixing, resume=True)
    if not all(_close(a, b, 0) for a, b in zip(full.local_weights, resumed.local_weights, strict=True)):
        raise UserError(
            f"optim.name: {config.name} would not resume exactly: in a trial, it took different steps after its state "
            "dict was loaded. Keep all mutable state in self.state or self.param_groups, and draw random numbers "
            "from torch's default generator."
        )
    if not reasons_not_to_shard and not _shard_matches_full(_train(config, device, SHARD, on_mixing), full):
        reasons_not_to_shard.append("its update or its state depends on a matrix's shape")
    state_bytes = sum(shard.local.nbytes for shard in full.state()[1].values())
    return Findings(
        next(iter(reasons_not_to_shard), None), state_bytes / sum(weight.nbytes for weight in full.local_weights)
    )


def _train(
    config: OptimConfig,
    device: torch.device | str,
    part: tuple[slice, slice],
    on_mixing: Callable[[str], None],
    resume: bool = False,
) -> CustomOptimizer:
    generator = torch.Generator().manual_seed(0)

    def random_matrices(std: float) -> list[Tensor]:
        return [(std * torch.randn(shape, generator=generator))[part].contiguous().to(device) for shape in SHAPES]

    offset = tuple(dim_slice.start for dim_slice in part)
    weights = {str(index): Shard(weight, offset, SHAPES[index]) for index, weight in enumerate(random_matrices(0.02))}
    optimizer = CustomOptimizer(config, weights, 0, on_mixing)
    for step, std in enumerate(GRADIENT_STDS, start=1):
        optimizer.step(random_matrices(std), LR, step)
        if resume and step == RESUME_STEP:
            optimizer = _resumed(optimizer)
    return optimizer


def _resumed(old: CustomOptimizer) -> CustomOptimizer:
    text, saved = old.state()
    new = CustomOptimizer(old.config, old.weights, old.seed, old.on_mixing)
    new.load(text, lambda tensors: [shard.local.copy_(saved[name].local) for name, shard in tensors.items()])
    return new


def _shard_matches_full(sharded: CustomOptimizer, full: CustomOptimizer) -> bool:
    (text, shard_tensors), (full_text, full_tensors) = sharded.state(), full.state()
    if text != full_text:
        return False
    shard_tensors, full_tensors = {**sharded.weights, **shard_tensors}, {**full.weights, **full_tensors}
    return all(
        _close(shard.local, full_tensors[name].local[SHARD] if any(shard.offset) else full_tensors[name].local, 1e-5)
        for name, shard in shard_tensors.items()
    )


def _close(a: Tensor, b: Tensor, tolerance: float) -> bool:
    return torch.allclose(a.double(), b.double(), rtol=tolerance, atol=tolerance * LR, equal_nan=True)


def _with_location(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
