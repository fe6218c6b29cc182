import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from llmtrain.config.changes import SettingChange
from llmtrain.config.compose import compose, presets
from llmtrain.config.resume import changes_between, reconcile, to_saved
from llmtrain.errors import UserError
from llmtrain.hf.config import family_of
from llmtrain.hf.families import LLMTRAIN_FAMILY
from llmtrain.hf.tensor_map import parameters
from llmtrain.model.meta import meta_model
from llmtrain.model.size import model_size, size_of
from llmtrain.recipe import DEFAULT_SIZES, derive_shape, total_steps
from tests.helpers import SMALL, derived, settings
from tests.model.stock import stock_config

PUBLISHED = {"llama2_7b": 6_738_415_616, "llama3_8b": 8_030_261_248, "llama3_70b": 70_553_706_496}
PUBLISHED |= {"mistral_7b": 7_241_732_096, "mixtral": 46_702_792_704}
NAMED = {"125m": 125e6, "350m": 350e6, "1b": 1e9, "3b": 3e9}


@pytest.mark.parametrize("preset", presets("model"))
def test_parameter_counts_equal_transformers(preset):
    model = derive_shape(compose(f"model={preset}"), 0).model
    vocab_size = model.default_vocab_size
    pieces = [
        piece
        for each in parameters(meta_model(model, vocab_size, 1), LLMTRAIN_FAMILY).values()
        for piece in each.hf_tensors
    ]
    ours = sum(math.prod(piece.shape) for piece in pieces)  # Without the vocabulary's padding.
    with torch.device("meta"):
        if family_of(model).architecture:
            assert ours == AutoModelForCausalLM.from_config(stock_config(model, vocab_size)).num_parameters()
    assert ours == model_size(model, vocab_size, 1).parameters == PUBLISHED.get(preset, ours)
    assert ours == pytest.approx(NAMED.get(preset, ours), rel=0.05)


@pytest.mark.parametrize(("text_bytes", "dim"), [(10**4, 256), (10**8, 256), (10**9, 512), (10**13, 768)])
def test_the_default_width_and_length_follow_the_corpus_size(text_bytes, dim):
    config = derive_shape(compose("data.train=corpus"), text_bytes)
    config = derived(config, config.model.default_vocab_size, text_bytes // 4)
    assert config.model.dim == dim
    assert config.train.tokens == min(text_bytes, 20 * size_of(config).parameters)
    assert 15 <= total_steps(config, text_bytes // 4) <= 20_000


@pytest.mark.parametrize("dim", [2, 48, 100, 320, 640, 896, 1000, 5120])
def test_any_even_width_alone_gives_a_valid_shape(dim):
    model = derive_shape(compose("data.train=corpus", f"model.dim={dim}"), 0).model
    assert model.heads * model.head_dim == dim


def test_a_length_in_tokens_counts_steps_done_with_another_batch_size():
    config = compose("data.train=x", "train.tokens=1000", "train.batch_tokens=100")
    assert total_steps(config, 0) == 10
    assert total_steps(config, 0, steps_done=2, tokens_done=750) == 5


def test_a_resume_keeps_what_was_derived_reports_changes_and_refuses_fixed_keys():
    saved = settings()
    assert reconcile(compose("data.train=none", *SMALL), to_saved(saved)) == saved
    config = reconcile(compose("data.train=moved", "optim.lr=0.01", "log.every=3"), to_saved(saved))
    assert (config.model, config.train.steps, config.log.every) == (saved.model, 10, 3)
    assert changes_between(to_saved(saved), to_saved(config)) == [SettingChange("optim.lr", saved.optim.lr, 0.01)]
    with pytest.raises(UserError, match=r"(?s)model\.dim.*32.*64.*run\.seed"):
        reconcile(compose("data.train=none", "model.dim=64", "run.seed=1"), to_saved(saved))
    with pytest.raises(UserError, match=r"model\.window: this run began with the setting unset\. For 8, use"):
        reconcile(compose("data.train=none", *SMALL, "model.window=8"), to_saved(saved))


@pytest.mark.parametrize(
    ("overrides", "betas"),
    [
        (["train.batch_tokens=4096"], (0.05, 0.995)),
        (["train.batch_tokens=32768"], (0.4, 0.975)),
        (["train.batch_tokens=1048576"], (0.8, 0.95)),
        (["optim=adamw"], (0.8, 0.95)),
        (["model.tie_embeddings=true"], (0.8, 0.95)),
        (["optim.beta1=0.9"], (0.9, 0.995)),
    ],
)
def test_with_muon_adamws_betas_depend_on_a_small_batch_size(overrides, betas):
    optim = settings(*overrides).optim
    assert (optim.beta1, optim.beta2) == betas


def test_a_run_keeps_the_betas_that_it_began_with():
    saved = to_saved(settings("optim.beta1=0.8", "optim.beta2=0.95"))
    config = reconcile(compose("data.train=none", *SMALL), saved)
    assert (config.optim.beta1, config.optim.beta2, changes_between(saved, to_saved(config))) == (0.8, 0.95, [])


@pytest.mark.parametrize("dim", list(DEFAULT_SIZES)[1:])
def test_the_table_of_default_sizes_matches_the_models(dim):
    model = derive_shape(compose("data.train=none", f"model.dim={dim}"), 0).model
    assert model_size(model, model.default_vocab_size, 1).parameters == DEFAULT_SIZES[dim]
