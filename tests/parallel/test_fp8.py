"""FP8 with torchao's emulation, which rounds as the kernels do and multiplies in fp32."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from llmtrain.parallel.sharding import forward_only
from tests.helpers import CPU, assert_same_bits, on_ranks
from tests.parallel.axes import my_rows, parallel, reports, stepper_for

FP8 = parallel(fp8=True)


def with_gradients(matmul, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = matmul(*inputs)
    return output, *torch.autograd.grad(output, inputs, output.detach().sin())


def fp8_matmul(*overrides):
    return stepper_for(CPU, *FP8, *overrides).model.blocks["0"].attention.out.matmul


def test_the_matmul_equals_torchaos_own_layer():
    layer = convert_to_float8_training(nn.Linear(32, 48), config=Float8LinearConfig(emulate=True))
    inputs = torch.randn(64, 32), layer.weight, layer.bias

    def theirs(x, weight, bias):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x)

    ours = fp8_matmul("parallel.fp8_scaling=tensorwise")
    assert_same_bits(with_gradients(ours, *inputs), with_gradients(theirs, *inputs))


class MatmulOperands(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.mm.default:
            self.seen += args
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("scaling", ["rowwise", "tensorwise"])
def test_odd_sizes_are_padded_for_the_kernels_and_round_like_fp8(scaling):
    torch.manual_seed(0)
    matmul, inputs = fp8_matmul(f"parallel.fp8_scaling={scaling}"), (torch.randn(37, 40), torch.randn(21, 40), None)
    with MatmulOperands() as operands:
        actual = with_gradients(lambda x, weight: matmul(x, weight, None), *inputs[:2])
    assert len(operands.seen) == 6
    assert all(operand._data.element_size() == 1 for operand in operands.seen)
    assert not any(size % 16 for operand in operands.seen for size in operand.shape)
    exact = F.linear(*inputs)
    assert 0.01 < (actual[0] - exact).norm() / exact.norm() < 0.06


def test_validation_does_not_use_fp8():
    def loss(*overrides):
        stepper = stepper_for(CPU, *overrides)
        with forward_only(stepper.model):
            return stepper.model(stepper.batches(my_rows(stepper, 0), 1)[0]).cross_entropy

    assert loss(*FP8) == loss()


def first_steps(world, cases):
    return [reports(stepper_for(world, *case), [1, 2]) for case in cases]


def test_every_axis_matches_one_rank():
    """Rowwise scales are powers of two, so a layout changes how a number rounds only where it underflows."""
    layouts = [
        parallel(tensor=2, activation_checkpointing="full"),
        parallel(context=2, offload=True),
        parallel(replicate=2),
        parallel(activation_checkpointing="selective"),
    ]
    [alone] = first_steps(CPU, [FP8])
    for actual in on_ranks(2, first_steps, [(*FP8, *layout) for layout in layouts]):
        assert actual[0] == pytest.approx(alone[0], abs=1e-3)
        assert actual[1] == pytest.approx(alone[1], rel=0.02)


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ("parallel.fp8_scaling=tensorwise", "train.precision=bf16"),
        ("model.experts.count=3",),
        ("model.objective=span",),
    ],
    ids=str,
)
def test_gradients_are_near_those_of_full_precision(overrides):
    def gradient(*more):
        stepper = stepper_for(CPU, *overrides, *more)
        stepper.model(stepper.batches(my_rows(stepper, 0), 1)[0]).cross_entropy.backward()
        return torch.cat([weight.grad.flatten() for weight in stepper.model.parameters()])

    actual, exact = gradient(*FP8), gradient()
    assert 0.01 < (actual - exact).norm() / exact.norm() < 0.3


def test_matrices_that_start_at_zero_learn():
    taken = reports(stepper_for(CPU, *FP8, "model.init=recipe"))
    assert taken[-1]["loss"] < taken[0]["loss"] - 0.5
