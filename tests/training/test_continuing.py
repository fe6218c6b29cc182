import json
import shutil

import pytest
import torch
import transformers

from llmtrain.checkpoint.export import export
from llmtrain.checkpoint.models import open_model
from llmtrain.config.compose import compose
from llmtrain.errors import UserError
from llmtrain.model.inherit import inherit
from llmtrain.training.evaluate import overall
from llmtrain.training.evaluate_stored import evaluate_stored
from llmtrain.training.resume.pretrained import with_stored_model
from tests.helpers import CPU, ROOT, assert_same_bits, column, on_ranks, run, saved_tensors, settings
from tests.hf.folders import TOKENS, load, logits_of, no_warning, tensors_in, write_hf_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It differs from our defaults wherever it can, and has more rows than tokens."""
    rope = {"rope_type": "default", "rope_theta": 500.0}
    folder = tmp_path_factory.mktemp("mistral")
    write_hf_model(
        folder, "mistral", vocab_size=TOKENS + 9, tie_word_embeddings=True, sliding_window=9, rope_parameters=rope
    )
    return folder


@pytest.fixture(scope="module")
def common(small_run):
    return tuple(each for each in small_run if not each.startswith(("model.", "tokenizer.")))


def test_a_run_starts_from_the_models_weights_with_a_low_learning_rate(model, common, tmp_path):
    run(CPU, *common, f"train.init_from={model}", f"run.dir={tmp_path}")
    before, *_, after = column(tmp_path, "val/loss")
    assert column(tmp_path, "step")[:2] == [0, 1]
    assert before == pytest.approx(overall(evaluate_stored(model, compose(*common), CPU)).loss, rel=1e-6)
    assert after < before
    assert open_model(tmp_path).state["settings"]["optim.name"] == "adamw"
    moved = [
        (new - old).abs().max() for new, old in zip(*(load(x).parameters() for x in (tmp_path, model)), strict=True)
    ]
    assert 0 < min(moved) <= max(moved) < 2e-3


def test_three_ranks_with_a_learning_rate_of_0_export_the_original_model(model, common, tmp_path):
    asked = (f"train.init_from={model}", "optim.lr=0", "train.steps=1", f"run.dir={tmp_path}/run")
    on_ranks(3, run, *common, *asked)
    export(open_model(tmp_path / "run"), tmp_path / "out", torch.float32)
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(model))
    old, new = (json.loads((folder / "config.json").read_text()) for folder in (model, tmp_path / "out"))
    for key in ("architectures", "max_position_embeddings", "vocab_size", "sliding_window", "rms_norm_eps"):
        assert new[key] == old[key]


@pytest.mark.parametrize("extra", [(), ("optim=muon", "model.rope.factor=2")])
def test_a_resume_does_not_need_the_original_model(model, common, tmp_path, extra):
    asked = (*common, *extra, f"train.init_from={shutil.copytree(model, tmp_path / 'model')}", "train.steps=4")
    run(CPU, *asked, f"run.dir={tmp_path}/whole")
    run(CPU, *asked, f"run.dir={tmp_path}/parts", "train.stop_at=2")
    shutil.rmtree(tmp_path / "model")
    run(CPU, *asked, f"run.dir={tmp_path}/parts")
    assert_same_bits(saved_tensors(tmp_path / "parts"), saved_tensors(tmp_path / "whole"))
    assert open_model(tmp_path / "parts").state["settings"]["optim.name"] == ("muon" if extra else "adamw")


def test_the_rope_factor_scales_the_models_own_context_length(model, common, tmp_path, caplog):
    longer = (*common, f"train.init_from={model}", "data.seq_len=128", "train.batch_tokens=128", "train.steps=1")
    run(CPU, *longer, f"run.dir={tmp_path}/unscaled")
    assert "model.rope.factor=2 " in caplog.text
    run(CPU, *longer, "model.rope.factor=2", f"run.dir={tmp_path}/run")
    export(open_model(tmp_path / "run"), tmp_path / "out", torch.float32)
    with no_warning():
        reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    rope = reference.config.rope_parameters
    assert (rope["factor"], rope["original_max_position_embeddings"], rope["rope_theta"]) == (2, 64, 500)
    assert reference.config.max_position_embeddings == 128
    ids = torch.arange(128)
    torch.testing.assert_close(
        logits_of(load(tmp_path / "run", 128), ids), reference(ids[None]).logits[0], atol=1e-4, rtol=0
    )


def test_continuing_a_run_with_the_same_data_and_seed_warns(small_run, tmp_path, caplog):
    run(CPU, *small_run, "train.steps=2", f"run.dir={tmp_path}/first")
    run(CPU, *small_run, "train.steps=2", f"train.init_from={tmp_path}/first", f"run.dir={tmp_path}/second")
    assert column(tmp_path / "second", "val/loss")[0] == column(tmp_path / "first", "val/loss")[-1]
    assert "another run.seed" in caplog.text


def test_rope_settings_are_refused_for_a_model_without_rope():
    with pytest.raises(UserError, match=r"model\.rope\.factor: the model's positions are learned"):
        inherit(compose("data.train=x", "model.rope.factor=4").model, settings("model.positions=learned").model)


def test_an_explicit_default_overrides_the_model_also_after_a_resume(model, common, tmp_path):
    asked = (*common, f"train.init_from={model}", "model.window=null", "model.rope.base=1e4", "train.steps=2")
    for stop in (1, 2):
        run(CPU, *asked, f"train.stop_at={stop}", f"run.dir={tmp_path}")
    config = open_model(tmp_path).config
    assert (config.window, config.rope.base, config.tie_embeddings) == (None, 10_000, True)


@pytest.mark.parametrize(("declared", "taken"), [(64, 64), (1 << 20, 4096)])
def test_the_default_context_is_the_models_up_to_4096(tmp_path, declared, taken):
    write_hf_model(tmp_path, max_position_embeddings=declared)
    assert with_stored_model(open_model(tmp_path), compose("data.train=x")).data.seq_len == taken


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.dim=64", "model.dim: the model has 32"),
        ("model=125m", "model.layers: the model has 2"),
        ("model.qk_norm=true", "model.qk_norm: the model has false"),
        ("model.norm_eps=0.1", "model.norm_eps"),
        ("model.experts.count=4", "model.experts.count"),
        ("tokenizer.vocab_size=500", f"500, but the model has {TOKENS + 9}"),
        ("tokenizer.path=tests/checkpoint/format1/run", "not the model's own tokenizer"),
        ("train.init_from=./missing", "train.init_from: ./missing: there is no such folder"),
    ],
)
def test_settings_that_conflict_with_the_model_are_refused_and_leave_no_run(
    model, common, tmp_path, setting, message, monkeypatch
):
    monkeypatch.chdir(ROOT)
    with pytest.raises(UserError, match=message):
        run(CPU, *common, f"train.init_from={model}", setting, f"run.dir={tmp_path}/run")
    assert not (tmp_path / "run").exists()
