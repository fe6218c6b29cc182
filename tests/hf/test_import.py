import json
import re
import shutil
from contextlib import contextmanager

import pytest
import torch
import transformers
from safetensors.torch import save_file

from llmtrain.checkpoint.export import export
from llmtrain.checkpoint.models import open_model
from llmtrain.errors import UserError
from llmtrain.hf.config import SUPPORTED_VALUES, read_config
from llmtrain.hf.families import TRANSFORMERS_FAMILIES
from llmtrain.hf.reading import Weights
from llmtrain.runtime.shards import Shard
from llmtrain.tokenizer import train_tokenizer
from tests.helpers import assert_same_bits
from tests.hf.folders import TOKENS, edit, load, logits_of, tensors_in, write_hf_model
from tests.tokenizer.texts import scenes

LLAMA3 = {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 2.0, "original_max_position_embeddings": 16}
HALF_ROPE = {"rope_type": "proportional", "rope_theta": 70.0, "partial_rotary_factor": 0.5}
LFM3 = {"num_hidden_layers": 5, "head_dim": 8, "sliding_window": 5, "use_sandwich_norm": False, "pad_token_id": None}
LFM3 |= {"rope_parameters": {"full_attention": HALF_ROPE, "sliding_attention": HALF_ROPE}}
MODELS = {
    "llama": {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "llama3", "rope_theta": 70.0, **LLAMA3}},
    "mistral": {"sliding_window": 5, "shard": "20kB"},
    "qwen3": {"head_dim": 12, "vocab_size": TOKENS + 40},
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "lfm3": LFM3,
}
IDS = torch.arange(3, 290, 7)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    write_hf_model(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture(scope="module")
def original_lfm3(tmp_path_factory):
    write_hf_model(folder := tmp_path_factory.mktemp("lfm3"), "lfm3", **LFM3)
    return folder


@pytest.fixture
def lfm3(original_lfm3, tmp_path):
    return shutil.copytree(original_lfm3, tmp_path / "lfm3")


def assert_same_logits(folder):
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(IDS[None]).logits[0]
    torch.testing.assert_close(logits_of(load(folder), IDS), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("family", MODELS)
def test_an_imported_model_has_the_same_logits_and_exports_back_bit_for_bit(tmp_path, family):
    write_hf_model(tmp_path / "in", family, **MODELS[family])
    assert_same_logits(tmp_path / "in")
    export(open_model(tmp_path / "in"), tmp_path / "out", torch.float32)
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "in"))


@pytest.mark.parametrize("full_layers", [1, 2, 3])
def test_qwen3_slides_its_window_only_after_max_window_layers(tmp_path, full_layers):
    window = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": full_layers}
    write_hf_model(folder := tmp_path / "in", "qwen3", num_hidden_layers=4, head_dim=8, **window)
    assert_same_logits(folder)
    edit(folder / "config.json", drop=("layer_types",))  # As older versions of `transformers` saved it.
    assert_same_logits(folder)
    export(open_model(folder), tmp_path / "out", torch.float32)
    assert_same_logits(tmp_path / "out")
    config = open_model(tmp_path / "out").config
    assert [config.window_at(layer) for layer in range(4)] == [None] * full_layers + [5] * (4 - full_layers)


@pytest.mark.parametrize(
    "spelling",
    [
        {},
        {"rope_theta": 70, "rope_scaling": None},
        {"rope_theta": 70, "rope_scaling": {"type": "llama3", **LLAMA3}},
        {"rope_theta": 70, "rope_parameters": {"rope_type": "default", "rope_theta": 500}},
    ],
)
def test_rope_keys_and_missing_keys_are_read_as_in_transformers(folder, spelling):
    edit(folder / "config.json", drop=("rope_parameters", "rms_norm_eps", "head_dim", "tie_word_embeddings"))
    edit(folder / "config.json", **spelling)
    assert_same_logits(folder)


@pytest.mark.parametrize(
    ("named", "changes"),
    [
        ("model_type", {"model_type": "gemma"}),
        ("architectures", {"architectures": ["LlamaForSequenceClassification"]}),
        ("hidden_act", {"hidden_act": "gelu"}),
        ("attention_bias=true with mlp_bias=false", {"attention_bias": True}),
        ("rope_scaling.*yarn", {"rope_scaling": {"rope_type": "yarn", "factor": 4}}),
        ("rope_scaling.*linear", {"rope_scaling": {"type": "linear", "factor": 4}}),
        ("partial_rotary_factor", {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}),
        ("partial_rotary_factor", {"partial_rotary_factor": 0.5}),
        ("proportional", {"rope_parameters": HALF_ROPE}),
        ("layer_types.*conv", {"model_type": "qwen3", "layer_types": ["conv", "full_attention"]}),
        ("is_causal=false", {"is_causal": False}),
        ("rope_interleaved", {"rope_interleaved": True}),
        ("sliding_window", {"sliding_window": 8}),
        ("quantization_config", {"quantization_config": {"bits": 4}}),
        ("auto_map", {"auto_map": {"AutoModel": "mine.Model"}}),
        ("num_experts_per_tok", {"model_type": "mixtral", "architectures": None, "num_experts_per_tok": 1}),
        ("hidden_size", {"hidden_size": None}),
        ("num_hidden_layers.*up to", {"num_hidden_layers": 10**12}),
        ("layer_types", {"layer_types": ["full_attention", "linear_attention"]}),
        ("vocab_size", {"vocab_size": "many"}),
        (f"has {TOKENS} tokens.* is 290", {"vocab_size": 290}),
        (r"gate_proj.weight has the shape \[40, 32\].*\[48, 32\]", {"intermediate_size": 48}),
        ("lack model.layers.2", {"num_hidden_layers": 3}),
        ("hold model.layers.1", {"num_hidden_layers": 1}),
        ("tie_word_embeddings", {"tie_word_embeddings": True}),
    ],
)
def test_an_unsupported_or_inconsistent_config_is_refused_by_name(folder, named, changes):
    edit(folder / "config.json", **changes)
    with pytest.raises(UserError, match=f"{re.escape(str(folder))}: .*{named}"):
        open_model(folder)


def test_lfm3s_missing_keys_have_the_defaults_of_the_class():
    given = {
        "use_sandwich_norm": False,
        "num_hidden_layers": 4,
    }  # Sliding layers, with another RoPE, start at the fifth.
    assert read_config({"model_type": "lfm3", **given}) == read_config(transformers.Lfm3Config(**given).to_dict())


@pytest.mark.parametrize(
    "changes",
    [
        {"rms_norm_eps": 0.1},
        {"rope_parameters": {"full_attention": {}, "sliding_attention": {}}},
        {"rope_theta": 70, "rope_parameters": {"full_attention": {}, "sliding_attention": {"rope_theta": 70}}},
    ],
)
def test_lfm3s_other_spellings_are_read_as_in_transformers(lfm3, changes):
    edit(lfm3 / "config.json", drop=("layer_types", "norm_eps", "sliding_window"), **changes)
    tensors = {name.replace("gate_proj", "g_proj"): tensor for name, tensor in tensors_in(lfm3).items()}
    save_file(tensors, lfm3 / "model.safetensors")
    assert_same_logits(lfm3)


@pytest.mark.parametrize(
    ("named", "changes"),
    [
        ("use_sandwich_norm=true", {"use_sandwich_norm": True}),
        ("use_sandwich_norm=true", {"drop": ("use_sandwich_norm",)}),
        ("rope_parameters.*different RoPE", {"drop": ("rope_parameters",)}),
        ("rope_parameters.sliding_attention=null", {"rope_parameters": {"full_attention": HALF_ROPE}}),
        ("rope_parameters.full_attention.*factor", {"rope_parameters": {"full_attention": HALF_ROPE | {"factor": 2}}}),
        ("conv_bias=true", {"conv_bias": True}),
        ("attention_bias=true", {"attention_bias": True}),
        ("sliding_window=null", {"sliding_window": None}),
        ("layer_types.*linear_attention", {"layer_types": ["linear_attention"] * 5}),
    ],
)
def test_an_lfm3_that_llmtrain_does_not_compute_is_refused_by_name(lfm3, named, changes):
    edit(lfm3 / "config.json", **changes)
    with pytest.raises(UserError, match=named):
        open_model(lfm3)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", None, "Only safetensors"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors", slice(-9), "truncated"),
        ("config.json", slice(-9), "config.json as JSON"),
        ("config.json", b"[]", "JSON object"),
        pytest.param("config.json", b'{"a":' * 99_999 + b"0" + b"}" * 99_999, "config.json is nested", id="deep"),
        ("generation_config.json", b'{"a":' * 300 + b"0" + b"}" * 300, "generation_config.json is nested"),
        ("config.json", None, "not a model"),
        ("tokenizer.json", None, "no tokenizer.json"),
        ("tokenizer.json", slice(-9), "not a tokenizer"),
    ],
)
def test_a_missing_or_broken_file_is_named(folder, file, content, message):
    path = folder / file
    if content is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[content] if isinstance(content, slice) else content)
    with pytest.raises(UserError, match=message):
        open_model(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_an_editor_saved_reads_the_same(original, folder, encoding):
    for name in ("config.json", "tokenizer_config.json", "generation_config.json"):
        (folder / name).write_text((folder / name).read_text(), encoding, newline="\r\n")
    edited, clean = open_model(folder), open_model(original)
    assert (edited.config, edited.tokenizer.files) == (clean.config, clean.tokenizer.files)


def test_a_mistyped_path_is_not_sent_to_the_hub(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    for name in ("model/typo", "./typo", str(folder / "typo")):
        with pytest.raises(UserError, match="no such folder"):
            open_model(name)


@pytest.mark.parametrize("kept", [("lm_head.weight",), ("lm_head.weight", "model.embed_tokens.weight")])
def test_a_tied_matrix_may_be_stored_under_either_name_beside_old_rotary_tables(folder, kept):
    tensors = tensors_in(folder)
    embedding = tensors.pop("model.embed_tokens.weight")
    tensors |= {name: embedding.clone() for name in kept}
    save_file(tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}, folder / "model.safetensors")
    edit(folder / "config.json", tie_word_embeddings=True)
    model = load(folder)
    assert model.head is None
    assert model.embedding[:TOKENS].equal(embedding)


def test_keys_that_cannot_change_the_outputs_are_accepted(folder):
    harmless = {"finetuning_task": "mine", "task_specific_params": {"a": 1}, "temperature": 0.6, "notes": ["by Ada"]}
    harmless |= {
        "architectures": ["LLaMAForCausalLM"],
        "auto_map": {"AutoTokenizer": ["a.B", None]},
        "hidden_act": "swish",
    }
    harmless |= {"sliding_window": 64, "layer_types": ["full_attention"] * 2, "router_jitter_noise": 0.1}
    edit(folder / "config.json", **harmless, rope_parameters={"rope_type": "linear", "factor": 1.0, "rope_theta": 1e4})
    assert_same_logits(folder)


@pytest.mark.parametrize("family", TRANSFORMERS_FAMILIES, ids=lambda family: family.model_type)
def test_every_key_of_a_transformers_class_is_read_refused_or_known_to_be_harmless(family):
    """Unknown keys are ignored, so a key that `transformers` adds must be reviewed."""
    declared = transformers.AutoConfig.for_model(family.model_type).to_dict().keys()
    general = transformers.PreTrainedConfig().to_dict().keys()
    read = {"vocab_size", "max_position_embeddings", "rope_parameters", "layer_types", *family.keys, *family.defaults}
    harmless = {"initializer_range", "use_cache", "pretraining_tp", "classifier_pooling", "intermediate_size"}
    harmless |= {
        "output_router_logits",
        "router_aux_loss_coef",
        "router_jitter_noise",
    }  # Only in its own training loss.
    unknown = declared - general - read - harmless - SUPPORTED_VALUES.keys() - family.supported_values.keys()
    assert not {key for key in unknown if not key.endswith("_token_id")}


def test_a_tied_matrix_that_differs_in_its_last_value_is_refused(folder, monkeypatch):
    monkeypatch.setattr("llmtrain.hf.reading.VALUES_PER_CHUNK", 1000)
    tensors = tensors_in(folder)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1, -1] += 1
    save_file(tensors, folder / "model.safetensors")
    edit(folder / "config.json", tie_word_embeddings=True)
    with pytest.raises(UserError, match="Set it to false"):
        open_model(folder)
    edit(folder / "config.json", tie_word_embeddings=False)
    assert_same_logits(folder)


def test_an_index_with_outside_files_or_conflicting_tensors_is_refused(folder):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    save_file({"model.norm.weight": torch.zeros(32)}, folder / "b.safetensors")
    for second, message in (("b.safetensors", "hold different model.norm.weight"), ("../b.safetensors", "outside")):
        places = {"lm_head.weight": "a.safetensors", "model.norm.weight": second}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        with pytest.raises(UserError, match=message):
            open_model(folder)


@pytest.mark.parametrize("fixture", ["original", "original_lfm3"])
def test_a_shard_reads_only_its_own_part(request, fixture, monkeypatch):
    original = request.getfixturevalue(fixture)
    stored, full, read = open_model(original), load(original).state_dict(), []
    opened = Weights._slice

    class Counted:
        def __init__(self, values):
            self.values = values

        def __getitem__(self, index):
            read.append(self.values[index].numel())
            return self.values[index]

    @contextmanager
    def counted(weights, name):
        with opened(weights, name) as values:
            yield Counted(values)

    monkeypatch.setattr(Weights, "_slice", counted)
    for name, tensor in full.items():
        for rows in torch.arange(len(tensor)).chunk(7):
            box = (slice(int(rows[0]), int(rows[-1]) + 1), slice(3 * (tensor.ndim < 3), 20), slice(0, None))[
                : tensor.ndim
            ]
            local = torch.full_like(tensor[box], torch.nan, dtype=torch.bfloat16)
            read.clear()
            stored.fill({name: Shard(local, tuple(side.start for side in box), tuple(tensor.shape))})
            assert local.equal(tensor[box].bfloat16()), name
            assert sum(read) == local.count_nonzero()


def test_special_tokens_are_the_models_own_and_reach_the_export(folder, tmp_path):
    template = "{% for message in messages %}<turn>{{ message.content }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    edit(folder / "tokenizer_config.json", bos_token=None, name_or_path="/home/ada/model")
    edit(folder / "generation_config.json", eos_token_id=[2, 1], max_new_tokens=7, _from_model_config=False)
    tokenizer = open_model(folder).tokenizer
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.prefix_ids, tokenizer.stop_ids) == (0, 1, (), (2, 1))

    export(open_model(folder), out := tmp_path / "out", torch.float32)
    generation = transformers.GenerationConfig.from_pretrained(out)
    assert (generation.eos_token_id, generation.max_new_tokens) == ([2, 1], 7)
    chat = transformers.AutoTokenizer.from_pretrained(out).apply_chat_template([{"role": "user", "content": "Hi"}])
    assert chat["input_ids"] == [2, *tokenizer.encode(["Hi"])[0]]
    assert "ada" not in (out / "tokenizer_config.json").read_text()


def test_a_folder_with_only_a_sentencepiece_model_and_added_tokens(folder):
    pieces = train_tokenizer(scenes(2), TOKENS - 1)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(pieces.files["tokenizer.model"])
    (folder / "added_tokens.json").write_text(json.dumps({"<end>": TOKENS - 1}))
    edit(folder / "tokenizer_config.json", bos_token="<s>", eos_token={"content": "<end>"})
    tokenizer = open_model(folder).tokenizer
    assert (tokenizer.prefix_ids, tokenizer.eos_id) == ((1,), TOKENS - 1)
    assert tokenizer.encode(scenes(1))[0].tolist() == pieces.encode(scenes(1))[0].tolist()
