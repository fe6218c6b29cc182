"""Push every singular value of a matrix towards 1, using only matmuls."""

import torch
from torch import Tensor

# Each step maps a singular value s to a s + b s^3 + c s^5. Its coefficients bring the previous step's output range
# closest to 1 (arXiv 2505.16932). The first range is [0.003, 1], and each has a margin of 2% for rounding.
STEPS = [
    (8.0641, -22.0902, 15.5720),
    (3.9348, -2.7611, 0.4986),
    (3.4902, -2.5173, 0.4822),
    (2.5254, -1.8075, 0.4087),  # Within 23% of 1.
    (1.9148, -1.2712, 0.3593),  # Within 1%.
]
SMALL_MATRIX = 256  # Up to this rank, the last step takes a noticeable share of the time and helps little.


def steps_for(rank: int) -> list[tuple[float, float, float]]:
    return STEPS[:-1] if rank <= SMALL_MATRIX else STEPS


def orthogonalise(matrices: Tensor) -> Tensor:
    """Newton-Schulz iteration on [matrices, rows, columns], in the input's dtype."""
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-20)
    steps = steps_for(x.size(1))
    # Two steps on the small Gram matrix save two large matmuls. This is too inaccurate in bf16 or TF32.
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
