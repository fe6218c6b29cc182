"""Our calls against the real flash-attn packages, without a GPU. `scripts/check-flash-attn` fetches them and runs this.

Versions 2 and 3 run their own Python over a plain-torch stand-in for the compiled extension, which checks the
numbers. Version 4 compiles its real kernels for fake tensors, which checks the arguments.
"""

import importlib
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from llmtrain.kernels.attention import flash
from tests.kernels.cases import CASES, dense, worst_error

VERSION = os.environ.get("FLASH_ATTN_UNDER_TEST")


def only(version):
    return pytest.mark.skipif(version != VERSION, reason="scripts/check-flash-attn runs this")


def plain(q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, left, right):
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert max_q >= cu_q.diff().max() and max_k >= cu_k.diff().max()
    assert scale == pytest.approx(q.size(-1) ** -0.5)
    assert right == (0 if causal else left)
    return dense(q, k, v, cu_q.diff().tolist(), cu_k.diff().tolist(), causal, None if left < 0 else left + 1)


def plain_backward(grad, inputs, outputs, *options):
    # An operator's body runs below autograd, so autograd has to be enabled again.
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
        excluded = excluded.remove(getattr(torch._C.DispatchKey, key))
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded), torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in inputs]
        grads = torch.autograd.grad(plain(*inputs, *options), inputs, grad)
    for output, value in zip(outputs, grads, strict=True):
        output.copy_(value)
    return *outputs, grad.new_zeros(grad.size(1), len(grad))


@pytest.fixture(scope="module")
def flash2():
    def forward(q, k, v, *rest):
        out = plain(q, k, v, *rest[1:3], *rest[7:9], rest[10], *rest[12:15]).contiguous()
        return out, q.new_zeros(q.size(1), len(q)), q.new_empty(0), torch.zeros(2, dtype=torch.int64)

    def backward(grad, *rest):
        return plain_backward(grad, rest[:3], rest[5:8], *rest[8:10], *rest[11:13], rest[14], *rest[16:19])

    sys.modules["flash_attn_2_cuda"] = SimpleNamespace(varlen_fwd=forward, varlen_bwd=backward)
    real = importlib.import_module("flash_attn.flash_attn_interface")
    for operator in (real._flash_attn_varlen_forward, real._flash_attn_varlen_backward):
        operator.register_kernel("cpu")(operator._init_fn)
    return flash.flash2()


@pytest.fixture(scope="module")
def flash3():
    def forward(q, k, v, *rest):
        out = plain(q, k, v, *rest[4:6], *rest[9:11], *rest[20:24])
        return out, q.new_zeros(q.size(1), len(q))

    def backward(grad, *rest):
        return plain_backward(grad, rest[:3], rest[5:8], *rest[8:10], *rest[12:18])

    sys.modules["flash_attn_3"] = sys.modules["flash_attn_3._C"] = SimpleNamespace()
    real = sys.modules["flash_attn_interface"] = importlib.import_module("hopper.flash_attn_interface")
    real.flash_attn_3_cuda = SimpleNamespace(fwd=forward, bwd=backward)
    return flash.flash3()


@only("2")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("version", ["flash2", "flash3"])
def test_numbers(request, version, case):
    assert worst_error(request.getfixturevalue(version), "cpu", torch.float32, **CASES[case]) < 2e-6


@only("2")
def test_version_2_compiles_as_one_graph(flash2):
    assert worst_error(torch.compile(flash2, fullgraph=True), "cpu", torch.float32, window=9) < 2e-6


@only("4")
def test_version_4_is_not_mistaken_for_version_2():
    with pytest.raises(ImportError):
        flash.flash2()


@only("4")
@pytest.mark.parametrize("window", [None, 100])
def test_version_4_compiles_its_kernels_and_returns_what_our_operator_declares(window):
    from llmtrain.kernels.attention import flash4

    def described(tensors):
        return [(x.shape, x.stride(), x.dtype) for x in tensors]

    with FakeTensorMode():
        q, k, v = (torch.empty(512, heads, 128, dtype=torch.bfloat16, device="cuda") for heads in (4, 2, 2))
        inputs = (q, k, v, *(torch.empty(8, dtype=torch.int32, device="cuda") for _ in "qk"), 256, 256, True, window)
        out, lse = flash4.forward(*inputs)
        assert described([out, lse]) == described(torch.ops.llmtrain.flash4(*inputs))
        grads = flash4.backward(q, out, lse, *inputs)
        assert described(grads) == described(torch.ops.llmtrain.flash4_backward(q, out, lse, *inputs))
