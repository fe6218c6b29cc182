"""Convolutions and lookup tables on each parallel axis, where they need tokens or features that other ranks hold."""

import pytest
import torch

from llmtrain.model.packing import pack
from llmtrain.parallel.sharding import forward_only
from tests.helpers import CPU, make_stepper, on_ranks, settings, take_steps

MODEL = ("model.style=speedrun", "model.max_ngram=3", "model.conv_kernel=4")
LAYOUTS = {
    2: ["", "parallel.tensor=2", "parallel.context=2"],
    4: ["parallel.tensor=2 parallel.context=2", "parallel.tensor=2", "parallel.context=4"],
}


def train_and_predict(world, layout=""):
    stepper = make_stepper(settings(*MODEL, *layout.split()), world)
    curves = [report[key] for report in take_steps(stepper, [1, 2, 3]) for key in ("loss", "grad_norm")]
    with forward_only(stepper.model):  # A rank's slice of these five tokens is shorter than the kernel.
        return curves, stepper.model(pack([[3, 4, 5, 6, 7]]), slice(None))


def on_each_layout(world):
    return [train_and_predict(world, layout) for layout in LAYOUTS[world.size]]


@pytest.mark.parametrize("ranks", LAYOUTS)
def test_equals_one_rank(ranks):
    wanted_curves, wanted_logits = train_and_predict(CPU)
    for layout, (curves, logits) in zip(LAYOUTS[ranks], on_ranks(ranks, on_each_layout), strict=True):
        assert curves == pytest.approx(wanted_curves, rel=1e-4), layout
        torch.testing.assert_close(logits, wanted_logits, atol=1e-4, rtol=1e-4)
