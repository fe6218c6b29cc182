"""The probe: compare a backend with a float64 reference before use, on this device and with this model's heads."""

from itertools import pairwise

import torch
from torch import Tensor

from llmtrain.config.model import ModelConfig
from llmtrain.kernels.attention.backends import BACKENDS
from llmtrain.kernels.attention.interface import Attend, Spans, visible

# The largest relative error allowed. Rounding gives about a tenth of it, and a wrong mask far more.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
LENGTHS = (1, 70, 70, 259, 3, 0, 0)
CROSS_LENGTHS = (3, 20, 20, 300, 0, 0, 0)  # The number of queries for each document in cross-attention.
MAX_WINDOW = 128


def reference(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, *, causal: bool, window: int | None, dropout: float = 0
) -> Tensor:
    assert not dropout
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    outputs = []
    for (a, b), (c, d) in zip(pairwise(spans.host_queries.tolist()), pairwise(spans.host_keys.tolist()), strict=True):
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]) * q.size(2) ** -0.5
        mask = visible(b - a, d - c, (d - c) - (b - a), causal, window, q.device)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(~mask, -torch.inf).softmax(-1), v[c:d]))
    return torch.cat(outputs)


def probe_error(attend: Attend, model: ModelConfig, dtype: torch.dtype, device: torch.device) -> float:
    """The worst relative error of the output and its gradients against float64, over all masks that the model uses."""
    # Shorten a long window so that it masks some keys, which exposes off-by-one errors.
    windows = [window and min(window, MAX_WINDOW) for window in model.windows]
    masks = [(LENGTHS, model.causal, window) for window in windows]
    if model.encoder_layers:
        masks += [*((LENGTHS, False, window) for window in windows), (CROSS_LENGTHS, False, None)]
    return torch.stack([_error(attend, model, dtype, device, *mask) for mask in masks]).max().item()


def _error(
    attend: Attend,
    model: ModelConfig,
    dtype: torch.dtype,
    device: torch.device,
    queries: tuple[int, ...],
    causal: bool,
    window: int | None,
) -> Tensor:
    spans = Spans.of_lengths(queries, LENGTHS).to(device)
    q_shape, k_shape = (sum(queries), model.heads), (sum(LENGTHS), model.kv_heads)
    generator = torch.Generator().manual_seed(0)
    q, k, v, grad = (
        torch.randn(*shape, model.head_dim, generator=generator).to(device, dtype)
        for shape in (q_shape, k_shape, k_shape, q_shape)
    )

    def results(function: Attend, precision: torch.dtype) -> list[Tensor]:
        inputs = [x.to(precision).detach().requires_grad_() for x in (q, k, v)]
        out = function(inputs[0], inputs[1], inputs[2], spans, causal=causal, window=window)
        return [out.detach(), *torch.autograd.grad(out, inputs, grad.to(precision))]

    actual, expected = results(attend, dtype), results(reference, torch.float64)
    # With a window of 1, the gradients of q and k are zero. To avoid dividing by zero, the denominator is at least half
    # the output's norm.
    errors = [(a - b).norm() / b.norm().maximum(expected[0].norm() / 2) for a, b in zip(actual, expected, strict=True)]
    return torch.stack(errors).max()


def why_unusable(name: str, model: ModelConfig, dtype: torch.dtype, device: torch.device) -> str | None:
    """Why a backend cannot be used here, or None if it passes."""
    backend = BACKENDS[name]
    if reason := backend.why_unsupported(device, dtype, model):
        return reason
    try:
        error = probe_error(backend.load(), model, dtype, device)
    except ImportError as failure:
        absent = isinstance(failure, ModuleNotFoundError)
        return f"{'is not installed' if absent else f'does not import: {failure}'} ({backend.install})"
    except Exception as failure:  # A third-party kernel can raise anything, and the next backend may still work.
        return f"fails: {type(failure).__name__}: {failure}".splitlines()[0]
    return None if error <= TOLERANCE[dtype] else f"gives wrong results (relative error {error:.1e})"
