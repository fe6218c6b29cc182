"""Time the attention backends on this machine, to choose among those that pass the probe."""

import logging
import math
from collections.abc import Mapping
from time import perf_counter

import torch

from llmtrain.config.model import ModelConfig
from llmtrain.kernels.attention.backends import BACKENDS
from llmtrain.kernels.attention.interface import Spans

log = logging.getLogger(__name__)

REPEATS = 5
MARGIN = 1.05  # Times within this ratio count as a tie, so that noise does not decide.


def time_backend(name: str, model: ModelConfig, spans: Spans, dtype: torch.dtype, device: torch.device) -> float:
    """The minimum seconds for a forward and backward pass over each of the model's windows, or inf on failure."""
    tokens, generator = sum(spans.query_lengths), torch.Generator(device).manual_seed(0)
    windows = model.windows

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return perf_counter()

    try:
        attend, spans, times = BACKENDS[name].load(), spans.to(device), []
        q, k, v = (
            torch.randn(tokens, heads, model.head_dim, generator=generator, dtype=dtype, device=device).requires_grad_()
            for heads in (model.heads, model.kv_heads, model.kv_heads)
        )
        for _ in range(1 + REPEATS):  # The first call may compile a kernel.
            start = now()
            for window in windows:
                out = attend(q, k, v, spans, causal=model.causal, window=window)
                torch.autograd.grad(out, (q, k, v), out.detach())
            times.append(now() - start)
    except Exception:  # A third-party kernel can raise anything, and another backend may still work.
        log.debug("Attention backend %s could not be timed.", name, exc_info=True)
        return math.inf
    return min(times)


def fastest(seconds: Mapping[str, float]) -> str:
    """Return the name of the fastest backend. A tie goes to the backend that is listed first."""
    return next(name for name, time in seconds.items() if time <= MARGIN * min(seconds.values()))
