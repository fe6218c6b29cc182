"""Newton-Schulz orthogonalisation: push every singular value of a matrix towards 1, using only matmuls."""

import torch
from torch import Tensor

# The coefficients (a, b, c) of each step, which maps a singular value s to a*s + b*s^3 + c*s^5. They are chosen to map
# the previous step's output range as close to 1 as possible (arXiv 2505.16932). The first step's input range is
# [0.003, 1]. Each range has a 2% margin for rounding errors.
COEFFICIENTS = [
    (8.0641, -22.0902, 15.5720),
    (3.9348, -2.7611, 0.4986),
    (3.4902, -2.5173, 0.4822),
    (2.5254, -1.8075, 0.4087),  # Within 23% of 1.
    (1.9148, -1.2712, 0.3593),  # Within 1%.
]
# Matrices whose shorter side is at most this size skip the last step, which is slow and helps them little.
SMALL_MATRIX = 256


def steps_for(shorter_side: int) -> list[tuple[float, float, float]]:
    return COEFFICIENTS[:-1] if shorter_side <= SMALL_MATRIX else COEFFICIENTS


def orthogonalise(matrices: Tensor) -> Tensor:
    """Newton-Schulz iteration on [matrices, rows, columns], in the input's dtype."""
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-20)
    steps = steps_for(x.size(1))
    # Taking two steps at once on the small Gram matrix saves two large matmuls, but is too inaccurate in bf16 or TF32.
    while len(steps) >= 2 and x.is_cpu and x.dtype == torch.float32 and x.size(2) >= 2 * x.size(1):
        gram = x @ x.mT
        first = _factor(gram, *steps[0])
        x, steps = _factor(first @ gram @ first, *steps[1]) @ first @ x, steps[2:]
    for a, b, c in steps:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def _factor(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    """The matrix F for which one step is F @ x."""
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor
