"""Push every singular value of a matrix towards 1, by matrix products alone."""

import torch
from torch import Tensor

# Each step maps a singular value s to a s + b s^3 + c s^5: the quintic that stays closest to 1 over the range which
# the step before leaves (the method of arXiv 2505.16932), from [0.003, 1], with 2% to spare for rounding.
STEPS = [
    (8.0641, -22.0902, 15.5720),
    (3.9348, -2.7611, 0.4986),
    (3.4902, -2.5173, 0.4822),
    (2.5254, -1.8075, 0.4087),  # Within 23% of 1.
    (1.9148, -1.2712, 0.3593),  # Within 1%.
]
SMALL_MATRIX = 256  # Up to this rank, the last step costs a visible share of training and gains less.


def steps_for(rank: int) -> list[tuple[float, float, float]]:
    return STEPS[:-1] if rank <= SMALL_MATRIX else STEPS


def orthogonalise(matrices: Tensor) -> Tensor:
    """[matrices, rows, columns], by Newton-Schulz iteration in the precision given."""
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-20)
    steps = steps_for(x.size(1))
    # Two steps on the small Gram matrix save two large products. bf16 and a GPU's TF32 are too coarse for it.
    while len(steps) >= 2 and x.is_cpu and x.dtype == torch.float32 and x.size(2) >= 2 * x.size(1):
        gram = x @ x.mT
        first = _factor(gram, *steps[0])
        x, steps = _factor(first @ gram @ first, *steps[1]) @ first @ x, steps[2:]
    for a, b, c in steps:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def _factor(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    """The matrix that takes x through a step."""
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor
