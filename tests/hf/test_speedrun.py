"""The export of a model with value embeddings or n-gram embeddings, which has its own modelling code."""

import json
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers

from llmtrain.checkpoint.export import export
from llmtrain.checkpoint.models import open_model
from llmtrain.config.compose import compose
from llmtrain.errors import UserError
from llmtrain.hf.config import exports_as
from llmtrain.hf.folder import MODELING_CODE
from llmtrain.model.inherit import computation, inherit
from tests.helpers import assert_same_bits, settings
from tests.hf.folders import assert_generates_like, edit, load, logits_of, no_warning, tensors_in
from tests.hf.test_families import exported, random_model

SPEEDRUN = "style=speedrun max_ngram=3"
NGRAMS_ONLY = "max_ngram=4 ngram_table_size=3"
VARIANTS = (f"{SPEEDRUN} layers=4 window=5 full_every=4", NGRAMS_ONLY, "value_embeddings=true tie_embeddings=true")


@pytest.fixture(autouse=True)
def module_cache(tmp_path, monkeypatch):
    """`transformers` copies the modelling code to a cache, and imports it from there."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def from_pretrained(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)


def both_models(variant, tmp_path):
    ours = random_model(variant)
    return ours, from_pretrained(exported(ours, torch.Tensor.detach, tmp_path / "model"))


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_gradients_equal_ours_also_with_activation_checkpointing(tmp_path, variant):
    with no_warning():
        ours, reference = both_models(variant, tmp_path)
    ids = torch.randint(ours.vocab_size, (32,))
    reference.train().activation_checkpointing_enable()
    logits, output = logits_of(ours, ids), reference(ids[None], labels=ids[None])
    torch.testing.assert_close(logits, output.logits[0], atol=2e-5, rtol=1e-5)
    F.cross_entropy(logits[:-1], ids[1:]).backward()
    output.loss.backward()
    gradients = from_pretrained(exported(ours, lambda parameter: parameter.grad, tmp_path / "gradients"))
    for name, parameter in reference.named_parameters():
        assert (gradients.get_parameter(name) - parameter.grad).norm() < 2e-5 * parameter.grad.norm(), name


@pytest.mark.parametrize("variant", VARIANTS)
def test_generation_from_a_padded_batch_has_our_logits_with_any_cache_or_none(tmp_path, variant):
    ours, reference = both_models(variant, tmp_path)
    for options in ({}, {"use_cache": False}, {"cache_implementation": "static"}, {"prefill_chunk_size": 4}):
        assert_generates_like(ours, reference, **options)


@pytest.mark.parametrize("variant", [SPEEDRUN, NGRAMS_ONLY])
def test_the_cached_ids_follow_beam_search_and_assisted_decoding(tmp_path, variant):
    _, reference = both_models(variant, tmp_path)
    prompt = torch.tensor([[5, 6, 7, 8, 9, 5, 6]])

    def generate(**options):
        return reference.generate(prompt, max_new_tokens=8, eos_token_id=None, **options)

    assert generate(num_beams=3).equal(generate(num_beams=3, use_cache=False))
    assert generate(prompt_lookup_num_tokens=3).equal(generate(use_cache=False))


def test_forward_passes_continue_from_a_cache_and_ignore_padding(tmp_path):
    ours, reference = both_models(NGRAMS_ONLY, tmp_path)
    ids = torch.arange(3, 12)
    expected = logits_of(ours, ids)
    for cache in (None, transformers.DynamicCache()):
        cache = reference(ids[None, :2], cache=cache).cache
        torch.testing.assert_close(reference(ids[None, 2:], cache=cache).logits[0], expected[2:], atol=2e-5, rtol=1e-5)
    padded = F.pad(ids, (2, 0))[None]
    torch.testing.assert_close(
        reference(padded, attention_mask=padded > 0).logits[0, 2:], expected, atol=2e-5, rtol=1e-5
    )


def test_a_fine_tuned_model_saves_and_loads_in_both_libraries(tmp_path):
    _, reference = both_models(SPEEDRUN, tmp_path)
    ids = torch.arange(3, 30)
    loss = reference(ids[None], labels=ids[None]).loss
    loss.backward()
    torch.optim.SGD(reference.parameters(), lr=0.01).step()
    output = reference(ids[None], labels=ids[None])
    assert output.loss < loss

    reference.save_pretrained(tuned := tmp_path / "tuned")
    transformers.AutoTokenizer.from_pretrained(tmp_path / "model", trust_remote_code=True).save_pretrained(tuned)
    assert from_pretrained(tuned)(ids[None]).logits.equal(output.logits)
    torch.testing.assert_close(logits_of(load(tuned), ids), output.logits[0], atol=2e-5, rtol=1e-5)


def test_what_the_tables_rule_out_is_refused(tmp_path):
    ours, reference = both_models(SPEEDRUN, tmp_path)
    with pytest.raises(ValueError, match="Pass input_ids"):
        reference(inputs_embeds=torch.zeros(1, 3, 32))
    assert reference.resize_token_embeddings(ours.vocab_size) is reference.model.embed_tokens
    with pytest.raises(ValueError, match="cannot be resized"):
        reference.resize_token_embeddings(ours.vocab_size + 1)


@pytest.mark.parametrize("variant", VARIANTS)
def test_llmtrain_imports_the_export_without_running_or_copying_its_code(tmp_path, variant):
    ours = random_model(variant)
    folder = exported(ours, torch.Tensor.detach, tmp_path / "model")
    code = (folder / MODELING_CODE).read_text()
    (folder / MODELING_CODE).write_text("raise AssertionError")
    again = load(folder)
    assert computation(again.config) == computation(ours.config)
    assert_same_bits(dict(again.named_parameters()), dict(ours.named_parameters()))
    export(open_model(folder), tmp_path / "out", torch.float32)
    assert (tmp_path / "out" / MODELING_CODE).read_text() == code
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(folder))


def test_an_auto_map_may_name_another_repository_but_not_another_class(tmp_path):
    config_file = exported(random_model(SPEEDRUN), torch.Tensor.detach, tmp_path / "model") / "config.json"
    auto_map = json.loads(config_file.read_text())["auto_map"]
    edit(config_file, auto_map={key: f"ada/model--{name}" for key, name in auto_map.items()})
    assert open_model(config_file.parent).config.max_ngram == 3
    edit(config_file, auto_map=auto_map | {"AutoModelForCausalLM": "mine.Model"})
    with pytest.raises(UserError, match="auto_map"):
        open_model(config_file.parent)


def test_the_export_needs_trust_remote_code_and_says_so(tmp_path):
    ours = random_model(SPEEDRUN)
    folder = exported(ours, torch.Tensor.detach, tmp_path / "model")
    assert "trust_remote_code=True" in exports_as(ours.config)
    assert (
        'pipeline("text-generation", model="THIS_FOLDER", trust_remote_code=True)' in (folder / "README.md").read_text()
    )
    with pytest.raises(ValueError, match="trust_remote_code"):
        transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
    pipeline = transformers.pipeline("text-generation", model=str(folder), trust_remote_code=True)
    assert pipeline("To be", max_new_tokens=2)[0]["generated_text"].startswith("To be")


def test_force_removes_the_previous_models_code(tmp_path):
    folder = exported(random_model(SPEEDRUN), torch.Tensor.detach, tmp_path / "model")
    plain = open_model(exported(random_model("qk_norm=false"), torch.Tensor.detach, tmp_path / "plain"))
    export(plain, folder, torch.float32, replace=True)
    assert_same_bits(tensors_in(folder), tensors_in(plain.path))
    assert not list(folder.glob("*.py"))


def test_continued_pretraining_cannot_change_the_style(tmp_path):
    asked = compose("data.train=x", "model.style=speedrun").model
    stored = open_model(exported(random_model(SPEEDRUN), torch.Tensor.detach, tmp_path / "model")).config
    assert computation(inherit(asked, stored)) == computation(stored)
    with pytest.raises(UserError, match=r'model\.style: the model has "llama"'):
        inherit(asked, settings("model.qk_norm=false").model)
