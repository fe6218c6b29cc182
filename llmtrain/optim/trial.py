"""Try a user's optimizer on two small matrices: does it run, does it resume, and may it be sharded?"""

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
GRADIENT_SIZES = (1e-2, 1e-4, 1, 1e-3, 1e-2, 1e-1, 1e-3, 1e-2)  # One for each step.
RESUMED_AFTER = 3
LR = 0.01
WHOLE = (slice(0, None), slice(0, None))
CORNER = (slice(32, 96), slice(64, 128))


@dataclass(frozen=True)
class Findings:
    why_not_sharded: str | None
    state_copies: float  # The size of its state, in multiples of the matrices'.


def try_optimizer(config: OptimConfig, device: torch.device | str) -> Findings:
    """Refuse one that would be wrong on any layout."""
    optimizer_class(config.name)
    try:
        return _findings(replace(config, lr=LR, weight_decay=0.0), device)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"optim.name: {config.name} failed in a trial on two small matrices, with {_located(error)}\n"
            "It is made as Optimizer(parameters, lr=optim.lr, **optim.args), and step() gets no closure."
        ) from error


def _findings(config: OptimConfig, device: torch.device | str) -> Findings:
    mixing: list[str] = []

    def note(operator: str) -> None:
        if operator.startswith(COLLECTIVES):
            raise UserError(f"optim.name: {config.name} communicates between ranks. Use its single-device version.")
        mixing.append(f"it calls {operator}")

    whole = _train(config, device, WHOLE, note)
    resumed = _train(config, device, WHOLE, note, resume=True)
    if not all(_close(a, b, 0) for a, b in zip(whole.locals, resumed.locals, strict=True)):
        raise UserError(
            f"optim.name: {config.name} would not resume exactly: in a trial, it took other steps after its state "
            "dict was loaded. Keep all that changes in self.state or self.param_groups, and draw random numbers "
            "from torch's default generator."
        )
    if not mixing and not _is_part_of(_train(config, device, CORNER, note), whole):
        mixing.append("its update or its state depends on a matrix's shape")
    state_bytes = sum(shard.local.nbytes for shard in whole.state()[1].values())
    return Findings(next(iter(mixing), None), state_bytes / sum(weight.nbytes for weight in whole.locals))


def _train(
    config: OptimConfig,
    device: torch.device | str,
    part: tuple[slice, slice],
    on_mixing: Callable[[str], None],
    resume: bool = False,
) -> CustomOptimizer:
    generator = torch.Generator().manual_seed(0)

    def draw(size: float) -> list[Tensor]:
        return [(size * torch.randn(shape, generator=generator))[part].contiguous().to(device) for shape in SHAPES]

    offset = tuple(each.start for each in part)
    weights = {str(index): Shard(weight, offset, SHAPES[index]) for index, weight in enumerate(draw(0.02))}
    optimizer = CustomOptimizer(config, weights, 0, on_mixing)
    for step, size in enumerate(GRADIENT_SIZES, start=1):
        optimizer.step(draw(size), LR, step)
        if resume and step == RESUMED_AFTER:
            optimizer = _resumed(optimizer)
    return optimizer


def _resumed(old: CustomOptimizer) -> CustomOptimizer:
    text, saved = old.state()
    new = CustomOptimizer(old.config, old.weights, old.seed, old.on_mixing)
    new.load(text, lambda tensors: [shard.local.copy_(saved[name].local) for name, shard in tensors.items()])
    return new


def _is_part_of(corner: CustomOptimizer, whole: CustomOptimizer) -> bool:
    (text, ours), (whole_text, theirs) = corner.state(), whole.state()
    if text != whole_text:
        return False
    ours, theirs = {**corner.weights, **ours}, {**whole.weights, **theirs}
    return all(
        _close(shard.local, theirs[name].local[CORNER] if any(shard.offset) else theirs[name].local, 1e-5)
        for name, shard in ours.items()
    )


def _close(a: Tensor, b: Tensor, tolerance: float) -> bool:
    return torch.allclose(a.double(), b.double(), rtol=tolerance, atol=tolerance * LR, equal_nan=True)


def _located(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
