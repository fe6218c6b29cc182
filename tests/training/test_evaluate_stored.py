import json
import math

import pytest
import torch
import torch.nn.functional as F

from llmtrain.checkpoint.models import open_model
from llmtrain.cli import main
from llmtrain.config.compose import compose
from llmtrain.step.build import weights
from llmtrain.training.evaluate_stored import evaluate_stored
from tests.helpers import CPU, column, on_ranks, run
from tests.hf.folders import write_hf_model

TEXTS = ["To be, or not to be.", "漢字 é", "That is the question"]


@pytest.fixture
def run_eval(capsys):
    def evaluate(*arguments):
        capsys.readouterr()
        assert main(["eval", *map(str, arguments), "train.precision=fp32", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return evaluate


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    return tmp_path / "text.jsonl"


def test_the_scores_match_transformers_on_each_document(tmp_path, text, run_eval, monkeypatch):
    reference, total, count = write_hf_model(tmp_path / "model"), 0, 0
    for ids in open_model(tmp_path / "model").tokenizer.encode(TEXTS):
        tokens = torch.tensor([0, *ids, 1])
        total += F.cross_entropy(reference(tokens[None, :-1]).logits[0], tokens[1:], reduction="sum").item()
        count += len(ids) + 1
    monkeypatch.chdir(tmp_path)
    expected = {"loss": total / count, "perplexity": math.exp(total / count), "tokens": count}
    expected["bits_per_byte"] = total / math.log(2) / len("".join(TEXTS).encode())
    result = run_eval("model", f"data.val={text}")
    assert result.pop("sources") == {"val": result}
    assert result == pytest.approx(expected, rel=1e-5)
    assert {path.name for path in tmp_path.iterdir()} == {"model", "text.jsonl"}


@pytest.mark.parametrize("settings", [("data.val=null", "eval.tokens=100"), ("model.objective=masked", "run.seed=3")])
def test_a_run_without_data_val_gives_its_last_validation_loss(small_run, tmp_path, run_eval, settings):
    run(CPU, *small_run, *settings, "train.steps=2", f"run.dir={tmp_path}/run")
    result = run_eval(tmp_path / "run")
    assert result["loss"] == pytest.approx(column(tmp_path / "run", "val/loss")[-1], rel=1e-6)
    assert (result["bits_per_byte"] is None) == ("model.objective=masked" in settings)


def on_layouts(world, model, *settings):
    layouts = ("parallel.replicate=1", "parallel.replicate=2", "parallel.tensor=2", "parallel.context=2")
    layouts += ("train.precision=bf16",)
    return [evaluate_stored(model, compose("data.train=none", *settings, layout), world) for layout in layouts]


def test_two_ranks_in_any_layout_match_one_rank(tmp_path, text):
    write_hf_model(model := tmp_path / "model")
    settings = (f"data.val={{a: {text}, b: {text}}}", "data.seq_len=14", "train.precision=fp32")
    alone = evaluate_stored(model, compose("data.train=none", *settings), CPU)
    *exact, rounded = on_ranks(2, on_layouts, model, *settings, "train.micro_batch_size=1")
    for scores in exact:
        assert scores == {name: pytest.approx(score, rel=1e-6) for name, score in alone.items()}
    assert rounded == {name: pytest.approx(score, rel=1e-2) for name, score in alone.items()}


def test_bf16_evaluation_keeps_bf16_weights_and_matches_the_runs_loss(small_run, tmp_path, monkeypatch):
    run(CPU, *small_run, "train.steps=2", "train.precision=bf16", f"run.dir={tmp_path}")
    models = []
    monkeypatch.setattr(
        "llmtrain.training.evaluate_stored.weights", lambda model: models.append(model) or weights(model)
    )
    scores = evaluate_stored(tmp_path, compose("data.train=none", "train.precision=bf16"), CPU)
    assert scores["val"].loss == pytest.approx(column(tmp_path, "val/loss")[-1], rel=1e-5)
    assert {parameter.dtype for parameter in models[0].parameters()} == {torch.bfloat16}
    assert {buffer.dtype for buffer in models[0].buffers()} == {torch.float32}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ((), "data.val: is not set"),
        (("data.train=x",), "eval reads data.val"),
        (("data.val=missing.jsonl",), "data.val"),
        (("model.layers=3",), "model.layers: the model has 2"),
    ],
)
def test_bad_settings_are_named(tmp_path, capsys, settings, message):
    write_hf_model(tmp_path)
    assert main(["eval", str(tmp_path), *settings]) == 1
    assert message in capsys.readouterr().err
