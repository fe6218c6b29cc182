"""Push every singular value of a matrix towards 1, by matrix products alone."""

import torch
from torch import Tensor

# Each step maps a singular value s to a s + b s^3 + c s^5.
STEPS = [(3.4445, -4.7750, 2.0315)] * 5


def orthogonalise(matrices: Tensor) -> Tensor:
    """[matrices, rows, columns], by Newton-Schulz iteration in the precision given."""
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-20)
    for a, b, c in STEPS:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x
