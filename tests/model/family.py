"""Small models of every kind."""

import torch

from llmtrain.objectives import make_batch
from tests.helpers import make_stepper, random_rows, settings

PRESETS = ("transformer_2017", "bert_base", "gpt2", "mistral_7b", "switch", "mixtral")


def randomised_model(*overrides):
    """A model in which no weight is 0 or 1, with its config and a batch that has padding and an empty row."""
    config = settings(*overrides)
    model = make_stepper(config).model
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=name.endswith("norm.weight"), std=0.2)
    return model, config, make_batch(random_rows(3, 32), 4, config, bos_id=1)


def assert_close_gradient(actual, expected, name=""):
    assert (actual - expected).norm() < 2e-5 * expected.norm() + 1e-5, name
