"""Test cases for attention, and a reference that builds one dense mask from the definition."""

from itertools import accumulate

import torch
import torch.nn.functional as F

from llmtrain.kernels.attention.interface import Spans

LENGTHS = [1, 300, 0, 40, 40, 600, 7, 0]
CASES = {
    "causal": {},
    "multi-head": {"kv_heads": 4},
    "multi-query": {"kv_heads": 1},
    "window": {"window": 9},
    "wide window": {"window": 280},
    "bidirectional": {"causal": False},
    "bidirectional window": {"causal": False, "window": 9},
    "cached keys": {"queries": [1, 1, 0, 3, 3, 290, 7, 0]},
    "cached keys in a window": {"queries": [1, 1, 0, 3, 3, 290, 7, 0], "window": 20},
    "cross": {"queries": [9, 2, 0, 50, 50, 30, 300, 0], "causal": False},
}


def dense(q, k, v, queries, keys, causal, window):
    def locate(lengths):
        document = torch.repeat_interleave(torch.tensor(lengths))
        return document, torch.arange(len(document)) - torch.tensor(lengths).cumsum(0)[document]

    (q_document, q_from_end), (k_document, k_from_end) = locate(queries), locate(keys)
    distance = q_from_end[:, None] - k_from_end
    mask = (q_document[:, None] == k_document) & (distance.abs() < (window or 10**9)) & ((distance >= 0) | (not causal))
    heads_first = (x.transpose(0, 1) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, mask.to(q.device), enable_gqa=True).transpose(0, 1)


def worst_error(attend, device, dtype, queries=LENGTHS, kv_heads=2, head_dim=16, causal=True, window=None):
    """The largest relative error among the output and the three gradients."""
    torch.manual_seed(0)
    offsets = (list(accumulate(lengths, initial=0)) for lengths in (queries, LENGTHS))
    spans = Spans.of(*offsets, 600, 600).to(torch.device(device))
    q, grad = torch.randn(2, sum(queries), 4, head_dim, device=device, dtype=dtype)
    # Strided, as in the model.
    k, v = torch.randn(sum(LENGTHS), kv_heads, 2, head_dim, device=device, dtype=dtype).unbind(2)
    ours, exact = [x.detach().requires_grad_() for x in (q, k, v)], [x.double().requires_grad_() for x in (q, k, v)]
    out, expected = attend(*ours, spans, causal=causal, window=window), dense(*exact, queries, LENGTHS, causal, window)
    actual = [out, *torch.autograd.grad(out, ours, grad)]
    expected = [expected, *torch.autograd.grad(expected, exact, grad.double())]
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(actual, expected, strict=True)]).max().item()
