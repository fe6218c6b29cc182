"""The blocks' matmuls in FP8, using torchao. Weights, gradients and the output layer keep their precision."""

from dataclasses import replace

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor, nn

from llmtrain.errors import UserError
from llmtrain.model import Model
from llmtrain.runtime.device import is_cpu
from llmtrain.runtime.imports import import_quietly

ALIGNMENT = 16  # The kernels need every dimension to be a multiple of this.
MIN_CAPABILITY = (8, 9)


def use_fp8(model: Model, scaling: str, device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < MIN_CAPABILITY:
        name = torch.cuda.get_device_name(device)
        raise UserError(f"parallel.fp8: the {name} has no FP8, which came with the H100 and the L40. Leave it off.")
    if device.type == "cuda" and model.dtype != torch.bfloat16:
        raise UserError("parallel.fp8: on a GPU it needs train.precision=bf16.")
    import_quietly("torchao")  # The import takes seconds, so only FP8 runs pay for it.
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.float8.float8_linear import matmul_with_hp_or_float8_args

    if scaling == "rowwise":  # When compiled, it can give NaN if a fused kernel skips a cast (pytorch issue 150859).
        torch._inductor.config.emulate_precision_casts = True
    recipe = replace(Float8LinearConfig.from_recipe_name(scaling), emulate=is_cpu(device))
    # torchao converts only `nn.Linear`, so convert a dummy one to get its kernel settings.
    kernels = convert_to_float8_training(nn.Linear(1, 1, device="meta"), config=recipe).linear_mm_config

    def matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not torch.is_grad_enabled():  # Validation and sampling skip FP8, to match the exported model.
            return F.linear(x, weight, bias)
        y: Tensor = matmul_with_hp_or_float8_args.apply(_aligned(x), _aligned(weight).T, kernels, recipe)
        y = y[: len(x), : len(weight)]
        return y if bias is None else y + bias

    for layer in model.linears().values():
        layer.matmul = matmul


def _aligned(matrix: Tensor) -> Tensor:
    rows, columns = (-size % ALIGNMENT for size in matrix.shape)
    return F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix
