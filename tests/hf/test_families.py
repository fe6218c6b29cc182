from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

from llmtrain.checkpoint.export import export
from llmtrain.checkpoint.models import StoredModel, open_model
from llmtrain.config.plugins import import_plugins
from llmtrain.hf.config import exports_as
from llmtrain.hf.families import LLMTRAIN_FAMILY
from llmtrain.hf.rope import LLAMA3_KEYS
from llmtrain.model.inherit import computation
from llmtrain.tokenizer import SentencePieceTokenizer, train_tokenizer
from tests.helpers import ROOT, VOCAB, assert_same_bits, make_stepper, settings
from tests.hf.folders import assert_generates_like, edit, load, logits_of, no_warning, randomise
from tests.tokenizer.test_load import stock_sentencepiece
from tests.tokenizer.texts import scenes

PLAIN, EXPERTS = "qk_norm=false", "experts.count=4"
SCALED = "rope.base=50 rope.factor=8 rope.original_context=32 rope.low_freq_factor=2 rope.high_freq_factor=3"
TRANSFORMERS_CLASSES = {
    f"{PLAIN} tie_embeddings=true norm_eps=0.01 {SCALED}": "LlamaForCausalLM",
    f"{PLAIN} bias=true ffn_dim=96 head_dim=12 attention_dropout=0.1": "LlamaForCausalLM",
    f"{PLAIN} window=5": "MistralForCausalLM",
    f"{PLAIN} heads=6 head_dim=8": "MistralForCausalLM",
    f"{PLAIN} window=5 full_every=2 layers=3": "MinistralForCausalLM",
    "init=normal dropout=0.1 head_dim=12": "Qwen3ForCausalLM",
    f"window=5 full_every=2 layers=3 {SCALED}": "Qwen3ForCausalLM",
    "window=5 layers=3 layer_types=[attention,sliding,sliding]": "Qwen3ForCausalLM",
    f"{PLAIN} {EXPERTS} window=5 ffn_dim=96": "MixtralForCausalLM",
    f"{EXPERTS} experts.top_k=3": "Qwen3MoeForCausalLM",
    f"{EXPERTS} experts.renormalise=false window=5": "Qwen3MoeForCausalLM",
    f"{EXPERTS} experts.top_k=1": "Qwen3MoeForCausalLM",
    f"{PLAIN} objective=masked": "EuroBertForMaskedLM",
    f"{PLAIN} objective=masked tie_embeddings=true {SCALED}": "EuroBertForMaskedLM",
    "layer_types=[conv,attention] conv_kernel=4 norm_eps=0.01 tie_embeddings=true": "Lfm3ForCausalLM",
    "layer_types=[conv]": "Lfm3ForCausalLM",
    f"attention_gate=true window=5 full_every=2 head_dim=12 {SCALED}": "Lfm3ForCausalLM",
    "rope.fraction=0.4 rope.base=50 head_dim=12": "Lfm3ForCausalLM",
    "style=speedrun value_embeddings=false max_ngram=1 layers=4 window=5 full_every=4": "Lfm3ForCausalLM",
}
LLMTRAIN_ONLY = (
    "norm=layer bias=true feed_forward=gelu positions=learned tie_embeddings=true",
    "norm_place=post",
    "positions=sinusoidal",
    "bias=true",
    f"{PLAIN} {EXPERTS} experts.top_k=1",
    f"{PLAIN} {EXPERTS} experts.renormalise=false",
    f"{EXPERTS} window=5 full_every=2",
    "objective=masked",
    f"{PLAIN} objective=masked window=5",
    f"objective=span noise.sentinels=7 encoder_layers=3 window=5 full_every=3 {EXPERTS} {SCALED}",
    f"{PLAIN} rope.fraction=0.5",
    f"{PLAIN} attention_gate=true",
    f"{PLAIN} objective=masked value_embeddings=true",
    f"rope.fraction=0.5 {SCALED}",
    "layer_types=[conv,attention] bias=true",
    f"style=speedrun {EXPERTS} conv_kernel=2 max_ngram=3 ngram_table_size=2",
)


@cache
def tokenizer():
    return train_tokenizer(scenes(2), VOCAB)


def random_model(variant):
    model = make_stepper(settings(*(f"model.{setting}" for setting in variant.split()))).model.eval()
    torch.manual_seed(0)
    randomise(model)
    for table in filter(torch.is_tensor, (model.embedding, model.head)):
        table.data[model.vocab_size :] = 0
    return model


def exported(model, value, folder, tokenizer=tokenizer):
    def fill(shards):
        for name, shard in shards.items():
            shard.local.copy_(value(model.get_parameter(name)))

    export(StoredModel(Path("memory"), model.config, tokenizer(), 32, fill), folder, torch.float32)
    return folder


@pytest.mark.parametrize("variant", TRANSFORMERS_CLASSES)
def test_outputs_and_gradients_equal_those_of_transformers(tmp_path, variant):
    ours = random_model(variant)
    assert exports_as(ours.config) == TRANSFORMERS_CLASSES[variant]
    auto = transformers.AutoModelForCausalLM if ours.config.causal else transformers.AutoModelForMaskedLM
    with no_warning():
        reference = auto.from_pretrained(exported(ours, torch.Tensor.detach, tmp_path / "weights"))
        transformers.AutoTokenizer.from_pretrained(tmp_path / "weights")
    assert type(reference).__name__ == TRANSFORMERS_CLASSES[variant]

    ids, targets = torch.randint(ours.vocab_size, (2, 32))
    logits, expected = logits_of(ours, ids), reference(ids[None]).logits[0]
    torch.testing.assert_close(logits, expected, atol=2e-5, rtol=1e-5)
    for each in (logits, expected):
        F.cross_entropy(each, targets).backward()
    # Through a folder, since `transformers` fuses the experts' matrices as it loads them.
    gradients = auto.from_pretrained(exported(ours, lambda parameter: parameter.grad, tmp_path / "gradients"))
    for name, parameter in reference.named_parameters():
        assert (gradients.get_parameter(name) - parameter.grad).norm() < 2e-5 * parameter.grad.norm(), name


@pytest.mark.parametrize("variant", [*TRANSFORMERS_CLASSES, *LLMTRAIN_ONLY])
def test_any_export_imports_as_the_same_model(tmp_path, variant):
    ours = random_model(variant)
    again = load(exported(ours, torch.Tensor.detach, tmp_path))
    assert ("only llmtrain" in exports_as(ours.config)) == (variant in LLMTRAIN_ONLY)
    assert computation(again.config) == computation(ours.config)
    assert again.vocab_size == ours.vocab_size
    assert_same_bits(dict(again.named_parameters()), dict(ours.named_parameters()))


@pytest.mark.parametrize("variant", [variant for variant, name in TRANSFORMERS_CLASSES.items() if "Lfm3" in name])
def test_lfm3_generates_with_its_cache_from_our_logits(tmp_path, variant):
    ours = random_model(variant)
    reference = transformers.AutoModelForCausalLM.from_pretrained(exported(ours, torch.Tensor.detach, tmp_path))
    assert_generates_like(ours, reference)


def test_llmtrains_own_format_stores_every_setting_that_changes_the_outputs():
    stored = {*LLMTRAIN_FAMILY.keys.values(), "rope.base", *(f"rope.{name}" for name in LLAMA3_KEYS.values())}
    assert computation(settings().model).keys() <= stored


def test_llmtrains_own_format_loads_without_the_settings_added_since_0_3_1(tmp_path):
    ours = random_model(f"norm_place=post {SCALED}")
    added = ("name", "style", "layer_types", "conv_kernel", "attention_gate", "value_embeddings", "rope.fraction")
    config_file = exported(ours, torch.Tensor.detach, tmp_path) / "config.json"
    edit(config_file, drop=(*added, "max_ngram", "ngram_table_size", "args", "check_plugins"))
    assert computation(load(tmp_path).config) == computation(ours.config)


def with_a_dummy_prefix():
    return SentencePieceTokenizer(stock_sentencepiece(model_type="bpe", vocab_size=VOCAB))


@pytest.mark.parametrize("made", [tokenizer, with_a_dummy_prefix])
def test_a_typed_mask_stands_for_one_token_also_after_a_second_export(tmp_path, made):
    first = exported(random_model(f"{PLAIN} objective=masked"), torch.Tensor.detach, tmp_path / "first", made)
    export(open_model(first), tmp_path / "second", torch.float32)
    for folder in (first, tmp_path / "second"):
        with no_warning():
            fill = transformers.pipeline("fill-mask", model=str(folder))
            assert len(fill("to be or <mask> to be")) == 5
        for text, hidden in (("so a is", " a"), ("so a.", " a"), ("so, a", ",")):
            before, full = (ids.tolist() for ids in made().encode(["so", text]))
            full[len(before)] = VOCAB
            assert fill.tokenizer(text.replace(hidden, " <mask>" if " " in hidden else "<mask>")).input_ids == [
                *full,
                2,
            ]


def test_the_message_says_if_only_one_setting_rules_out_a_transformers_class():
    assert exports_as(settings("model.objective=masked").model).endswith(
        "qk_norm=false it would be EuroBertForMaskedLM"
    )
    for override, advice in (("qk_norm=false", "qk_norm=true"), ("rope.factor=2", "rope.factor=1")):
        model = settings("model.rope.fraction=0.5", f"model.{override}").model
        assert exports_as(model).endswith(f"{advice} it would be Lfm3ForCausalLM")
    assert exports_as(settings("model.norm_place=post").model).endswith("no class of transformers fits")


def test_a_plugin_models_export_says_which_plugin_it_needs(tmp_path):
    import_plugins([str(ROOT / "examples/recurrent_mixer.py")], "plugins")
    model = random_model("layer_types=[min_gru,attention]")
    assert exports_as(model.config).endswith("it needs --plugin for the mixer 'min_gru'")
    card = (exported(model, torch.Tensor.detach, tmp_path) / "README.md").read_text()
    assert "the mixer 'min_gru'" in card and "--plugin" in card
