import numpy as np
import pytest
import torch
import torch.nn.functional as F

from llmtrain.data.rows import Row
from llmtrain.objectives import make_batch
from llmtrain.optim.orthogonalise import orthogonalise
from tests.helpers import make_stepper, settings, take_steps
from tests.model.family import assert_close_gradient, randomised_model

FOUR = "model.experts.count=4"


@pytest.mark.parametrize("crowded", [False, True])
@pytest.mark.parametrize(("top_k", "renormalise"), [(1, True), (2, True), (3, False)])
def test_equals_every_expert_on_every_token_weighted_by_its_gate(top_k, renormalise, crowded):
    model, *_ = randomised_model(FOUR, f"model.experts.top_k={top_k}", f"model.experts.renormalise={renormalise}")
    layer, x = model.blocks["0"].feed_forward, torch.randn(50, 32)
    x = (x[:1] + x / 100 if crowded else x).requires_grad_()  # If crowded, some expert gets no token.
    routing = (x @ layer.router.T).softmax(-1)
    gates = routing * (routing >= routing.topk(top_k).values[:, -1:])
    if renormalise and top_k > 1:
        gates = gates / gates.sum(-1, keepdim=True)
    gate, up = (matrix.view(4, 40, 32) for matrix in layer.gate_up.parts.split(layer.gate_up.weight))
    each = (F.silu(x @ gate.mT) * (x @ up.mT)) @ layer.down.weight.view(4, 32, 40).mT
    expected, actual = torch.einsum("te,etd->td", gates, each), layer(x)[0]
    torch.testing.assert_close(actual, expected)
    leaves = [x, *layer.parameters()]
    for a, b in zip(*(torch.autograd.grad(y.square().sum(), leaves) for y in (actual, expected)), strict=True):
        assert_close_gradient(a, b)


def test_at_steady_loads_the_balancing_loss_equals_switch_transformers_and_ignores_padding():
    model, _, batch = randomised_model(FOUR, "model.experts.top_k=1", "model.layers=1")
    routings = []
    model.blocks["0"].feed_forward.register_forward_hook(lambda _, __, output: routings.append(output[1]["routing"]))
    model(batch)
    model.losses.balance.after_step(lambda counts: counts, applied=torch.ones(()))
    losses, routing = model(batch), routings[0][batch.targets >= 0]
    fractions = F.one_hot(routing.argmax(-1), 4).float().mean(0)
    assert model.losses.balance.counts.sum() == 80
    torch.testing.assert_close(losses.auxiliary / 80, 0.01 * (4 * (fractions * routing.mean(0)).sum() - 1))


@pytest.mark.parametrize("objective", ["causal", "masked", "span"])
def test_the_balancing_loss_has_the_same_weight_under_any_objective(objective):
    config = settings(FOUR, f"model.objective={objective}", "data.seq_len=896", "train.batch_tokens=896")
    model = make_stepper(config).model
    model.losses.balance.loads.fill_(2)  # So every token's loss equals the loss weight.
    losses = model(make_batch([Row(np.arange(896) % 301, np.array([896]), None)], 1, config, bos_id=1))
    assert (losses.auxiliary / losses.target_count).item() == pytest.approx(0.01, rel=0.02)


def test_the_balancing_loss_evens_out_the_loads():
    def least_load(weight):
        stepper = make_stepper(settings(FOUR, f"model.experts.balance={weight}", "train.steps=40"))
        return sum(report["expert_load_min"] for report in take_steps(stepper)[-20:]) / 20

    assert least_load(0.1) > 1.5 * least_load(0)


def test_a_skipped_step_leaves_the_loads_alone():
    stepper = make_stepper(settings(FOUR))
    take_steps(stepper, [1])
    before = stepper.model.losses.balance.loads.clone()
    stepper.should_apply = lambda *_: torch.zeros(())
    take_steps(stepper, [2])
    assert stepper.model.losses.balance.loads.equal(before) and before.std() > 0


def test_muon_orthogonalises_each_expert_separately():
    stepper = make_stepper(settings(FOUR, "optim.weight_decay=0", "optim.momentum=0"))
    weight, gradients = stepper.model.blocks["0"].feed_forward.down.weight, []
    weight.register_hook(lambda grad: gradients.append(grad.clone()))
    (report,) = take_steps(stepper, [1])
    expected = -report["lr"] * orthogonalise(gradients[0].view(4, 32, 40))
    torch.testing.assert_close(weight.detach().view(4, 32, 40), expected, atol=1e-5, rtol=1e-3)
