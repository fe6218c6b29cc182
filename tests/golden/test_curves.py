import json
import os

import pytest

from tests.golden.curves import CASES, FILE, METRICS, configure, train_curves

# Relative. Other instruction sets, and rounding noise added to the weights, move these by under 4e-7 and 1e-6.
TOLERANCE = {"loss": 2e-6, "grad_norm": 5e-6}
# Here rounding flips a ReLU whose input is nearly 0, which moves them by about 1e-4 and 2e-3.
TOLERANCE_BY_CASE = {"transformer_2017": {"loss": 1e-3, "grad_norm": 2e-2}}
RECORD = "If training is meant to change, record the curves again: python -m tests.golden.curves"


def recorded(name, exact=False):
    curves = json.loads(FILE.read_text())
    assert curves.keys() == CASES.keys(), RECORD
    tolerance = dict.fromkeys(METRICS, 0) if exact else TOLERANCE_BY_CASE.get(name, TOLERANCE)
    return {metric: pytest.approx(curves[name][metric], rel=tolerance[metric], abs=0) for metric in METRICS}


@pytest.mark.parametrize("name", CASES)
def test_training_gives_the_recorded_curves(name):
    expected = recorded(name, exact=os.environ.get("GOLDEN_EXACT", "") not in ("", "0"))
    actual = train_curves(*CASES[name])
    for metric in METRICS:
        assert actual[metric] == expected[metric], f"The {metric} differs. {RECORD}"


@pytest.mark.parametrize("name", ["default", "transformer_2017"])
def test_the_tolerance_catches_a_learning_rate_that_is_one_percent_off(name):
    lr = 1.01 * configure(*CASES[name]).optim.lr
    assert train_curves(*CASES[name], f"optim.lr={lr}")["loss"] != recorded(name)["loss"]
