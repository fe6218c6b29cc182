"""Trust no backend until it has matched a plain reference on this machine, with this model's heads."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from llmtrain.config.model import ModelConfig
from llmtrain.kernels.attention.backends import BACKENDS
from llmtrain.kernels.attention.interface import Attend, Spans, visible

# Of the relative error. Rounding gives a tenth of these or so; a wrong mask gives far more.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
DOCUMENTS = (1, 70, 70, 259, 3, 0, 0)
DECODED = (3, 20, 20, 300, 0, 0, 0)  # The queries that read those documents in cross-attention.
LONGEST_WINDOW = 128


def reference(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, *, causal: bool, window: int | None, dropout: float = 0
) -> Tensor:
    assert not dropout
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    outputs = []
    for (a, b), (c, d) in zip(pairwise(spans.host_queries.tolist()), pairwise(spans.host_keys.tolist()), strict=True):
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]) * q.size(2) ** -0.5
        seen = visible(b - a, d - c, (d - c) - (b - a), causal, window, q.device)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), v[c:d]))
    return torch.cat(outputs)


def probe_error(attend: Attend, model: ModelConfig, dtype: torch.dtype, device: torch.device) -> float:
    """The worst relative error of the output and the three gradients, against float64, in each use the model makes."""
    # A long window is shortened until it binds, so that being off by one shows.
    window = model.window and min(model.window, LONGEST_WINDOW)
    uses = [(DOCUMENTS, model.causal, window)]
    if model.full_every:
        uses += [(DOCUMENTS, model.causal, None)]
    if model.encoder_layers:
        uses += [(DOCUMENTS, False, window), (DECODED, False, None)]
    return torch.stack([_error(attend, model, dtype, device, *use) for use in uses]).max().item()


def _error(
    attend: Attend,
    model: ModelConfig,
    dtype: torch.dtype,
    device: torch.device,
    queries: tuple[int, ...],
    causal: bool,
    window: int | None,
) -> Tensor:
    q_offsets, k_offsets = (list(accumulate(lengths, initial=0)) for lengths in (queries, DOCUMENTS))
    spans = Spans.of(q_offsets, k_offsets, max(queries), max(DOCUMENTS)).to(device)
    like_q, like_k = (q_offsets[-1], model.heads), (k_offsets[-1], model.kv_heads)
    generator = torch.Generator().manual_seed(0)
    q, k, v, grad = (
        torch.randn(*shape, model.head_dim, generator=generator).to(device, dtype)
        for shape in (like_q, like_k, like_k, like_q)
    )

    def results(function: Attend, precision: torch.dtype) -> list[Tensor]:
        inputs = [x.to(precision).detach().requires_grad_() for x in (q, k, v)]
        out = function(inputs[0], inputs[1], inputs[2], spans, causal=causal, window=window)
        return [out.detach(), *torch.autograd.grad(out, inputs, grad.to(precision))]

    found, wanted = results(attend, dtype), results(reference, torch.float64)
    # With a window of 1 two gradients are zero, so small ones are measured against the output.
    errors = [(a - b).norm() / b.norm().maximum(wanted[0].norm() / 2) for a, b in zip(found, wanted, strict=True)]
    return torch.stack(errors).max()


def why_unusable(name: str, model: ModelConfig, dtype: torch.dtype, device: torch.device) -> str | None:
    """Why a backend cannot be used here, or None if it passes."""
    backend = BACKENDS[name]
    if reason := backend.unsuited(device, dtype, model):
        return reason
    try:
        error = probe_error(backend.load(), model, dtype, device)
    except ImportError as failure:
        absent = isinstance(failure, ModuleNotFoundError)
        return f"{'is not installed' if absent else f'does not import: {failure}'} ({backend.install})"
    except Exception as failure:  # Another's kernel can fail in any way, and the next may work.
        return f"fails: {type(failure).__name__}: {failure}".splitlines()[0]
    return None if error <= TOLERANCE[dtype] else f"gives wrong results (relative error {error:.1e})"
