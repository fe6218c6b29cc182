import pytest
import torch

from llmtrain.errors import UserError
from llmtrain.inference import Sampling

PROBS = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15])
SAMPLES = 40_000


def samples(**options):
    return torch.tensor(Sampling(**options).sample(PROBS.log().expand(SAMPLES, -1), list(map(str, range(SAMPLES)))))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1, "top_k": 0}, PROBS),
        ({"temperature": 0.5}, PROBS**2),
        ({"temperature": 1, "top_k": 2}, [0, 0.4, 0, 0.3, 0]),
        ({"temperature": 1, "top_k": 0, "top_p": 0.75}, [0, 0.4, 0, 0.3, 0.15]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0]),
        ({"temperature": 1, "top_p": 0.01}, [0, 1.0, 0, 0, 0]),
        ({"temperature": 0}, [0, 1.0, 0, 0, 0]),
    ],
)
def test_token_frequencies_match_their_probabilities(options, weights):
    expected = torch.as_tensor(weights) / sum(weights)
    found = samples(**options).bincount(minlength=5) / SAMPLES
    assert ((found - expected).abs() <= 4 * (expected * (1 - expected) / SAMPLES).sqrt()).all()


def test_seeds_are_independent():
    same = (samples(temperature=1, seed=1) == samples(temperature=1, seed=2)).float().mean()
    assert same.item() == pytest.approx(PROBS.square().sum().item(), abs=0.01)


def test_equal_logits_are_sampled_uniformly():
    values = Sampling(1, 0).sample(torch.zeros(4000, 1000), list(map(str, range(4000))))
    chi_squared = (torch.tensor(values).bincount(minlength=1000) - 4).square().sum() / 4
    assert abs(chi_squared - 999) < 4 * (2 * 999) ** 0.5


@pytest.mark.parametrize("options", [{"temperature": -1}, {"temperature": float("nan")}, {"top_k": -1}, {"top_p": 0}])
def test_bad_options_are_refused(options):
    with pytest.raises(UserError, match="must be"):
        Sampling(**options)
