import copy
import math

import pytest
import torch

from llmtrain.config.schema import OptimConfig
from llmtrain.model.linear import Linear
from llmtrain.optim.orthogonalise import orthogonalise, steps_for
from llmtrain.optim.schedule import lr_multiplier, momentum
from tests.helpers import CPU, assert_same_bits, make_stepper, settings, take_steps, whole


def by_svd(matrix):
    """What the iteration does to the singular values, in float64."""
    u, s, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    s = s / s.norm()
    for a, b, c in steps_for(len(s)):
        s = a * s + b * s**3 + c * s**5
    return (u * s) @ vh


@pytest.mark.parametrize(("shape", "distance"), [((48, 16), 0.24), ((16, 48), 0.24), ((300, 600), 0.02)])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e6])
def test_orthogonalised_singular_values_are_near_one(shape, distance, scale):
    matrices = scale * torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    assert (torch.linalg.svdvals(orthogonalise(matrices)) - 1).abs().max() < distance
    assert not orthogonalise(0 * matrices).any()


@pytest.mark.parametrize("shape", [(64, 64), (192, 64), (64, 192), (300, 600)])
def test_singular_values_from_one_to_a_millionth_match_float64(shape):
    u, _, vh = torch.linalg.svd(torch.randn(shape, generator=torch.Generator().manual_seed(0)), full_matrices=False)
    matrix = (u * torch.logspace(0, -6, len(vh))) @ vh
    assert (orthogonalise(matrix[None])[0] - by_svd(matrix)).norm() < 1e-3 * by_svd(matrix).norm()


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_updates_equal_torchs_adamw_and_a_reference_muon(name):
    config = settings(f"optim={name}", "optim.weight_decay=0.3", "optim.warmup_steps=2")
    stepper, optim = make_stepper(config), config.optim
    reference = copy.deepcopy(stepper.model)
    layers = [module for module in reference.modules() if isinstance(module, Linear)]
    groups = [
        {"params": [reference.embedding], "scale": optim.embedding_lr_scale},
        {"params": [reference.head], "scale": optim.head_lr_scale},
        {"params": [p for p in reference.parameters() if p.ndim == 1], "scale": optim.gain_lr_scale},
        {"params": [layer.weight for layer in layers if name == "adamw"], "scale": 1, "weight_decay": 0.3},
    ]
    adamw = torch.optim.AdamW(groups, betas=(optim.beta1, optim.beta2), eps=1e-10, weight_decay=0)
    momenta = dict.fromkeys(layers if name == "muon" else [], 0)

    torch.manual_seed(0)
    for step, size in enumerate([1, 1e-4, 0.1, 1, 1, 1], start=1):  # The second is too small to be clipped.
        for ours, theirs in zip(stepper.model.parameters(), reference.parameters(), strict=True):
            theirs.grad = size * torch.randn_like(theirs)
            ours.grad = 7 * theirs.grad
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), optim.clip)
        torch.testing.assert_close(stepper.optimizer.squared_gradient_norm().sqrt() / 7, norm)
        stepper.optimizer.schedule(step, 10)
        stepper.optimizer.step(torch.tensor(7.0), norm, torch.tensor(1.0))

        lr, beta = optim.lr * lr_multiplier(optim, step, 10), momentum(optim, step)
        for group in adamw.param_groups:
            group["lr"] = lr * group["scale"]
        adamw.step()
        for layer in momenta:
            momenta[layer] = beta * momenta[layer] + (1 - beta) * layer.weight.grad
            matrices = layer.parts.split(beta * momenta[layer] + (1 - beta) * layer.weight.grad)
            update = layer.parts.join([by_svd(m) * math.sqrt(max(1, len(m) / m.size(1))) for m in matrices])
            layer.weight.data = (layer.weight.data * (1 - lr * 0.3) - lr * update).float()
    torch.testing.assert_close(stepper.model.state_dict(), reference.state_dict(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("bad_value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_a_non_finite_gradient_changes_nothing(name, bad_value):
    stepper = make_stepper(settings(f"optim={name}"))
    take_steps(stepper, [1, 2])
    before = whole(stepper.tensors(), CPU)
    with stepper.model.blocks["0"].attention.qkv.weight.register_hook(lambda grad: grad + bad_value):
        assert take_steps(stepper, [3])[0]["applied"] == 0
    assert_same_bits(whole(stepper.tensors(), CPU), before)
    assert take_steps(stepper, [4])[0]["applied"] == 1


def test_schedules():
    def multipliers(**options):
        return [lr_multiplier(OptimConfig(**options), step, 10) for step in range(1, 11)]

    assert multipliers(warmup_steps=2, decay_fraction=0.4) == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert multipliers(warmup_steps=0, decay_fraction=0) == [1] * 10
    cosine = [0.1 + 0.9 * math.cos(math.pi * done / 16) ** 2 for done in range(8)]
    assert multipliers(warmup_steps=2, schedule="cosine", final_lr_fraction=0.1) == pytest.approx([0.5, 1, *cosine])
