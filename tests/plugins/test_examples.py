"""Each file in `examples/`, with the settings from the command in its docstring."""

import ast
import json
import shlex

import pytest

import llmtrain
from llmtrain.cli import main
from tests.helpers import ROOT, assert_same_bits, column, command, on_ranks, saved_tensors

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
PROMPTS = ["To be", "", "O my lord, what is the"]


def options_for(example, small_run, folder):
    words = shlex.split(ast.get_docstring(ast.parse(example.read_text())).splitlines()[-1])
    assert words[:2] == ["llmtrain", "train"] and f"run.plugins=examples/{example.name}" in words
    options = [*small_run, *words[4:], f"run.plugins={example}", "train.steps=20", "eval.every=5"]
    if example.stem == "wet_reader":
        for key in ("train", "val"):
            [source] = (each.partition("=")[2] for each in small_run if each.startswith(f"data.{key}="))
            with open(source) as rows, (folder / f"{key}.wet").open("wb") as out:  # noqa: PTH123
                for body in (json.loads(row)["text"].encode() for row in rows):
                    out.write(
                        b"WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: %d\r\n\r\n%s\r\n\r\n" % (len(body), body)
                    )
            options.append(f"data.{key}={folder}/{key}.wet")
    return options


def train_and_resume(world, options, folder):
    from llmtrain.launch.settings import read_jobs
    from llmtrain.training.loop import train

    for name, stop_at in (("straight", "null"), ("resumed", 7), ("resumed", "null")):
        train(read_jobs([*options, f"run.dir={folder}/{name}", f"train.stop_at={stop_at}"], None)[""], world)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_trains_equals_itself_on_two_ranks_resumes_and_generates(example, small_run, tmp_path):
    options = options_for(example, small_run, tmp_path)
    for ranks in (1, 2):
        on_ranks(ranks, train_and_resume, options, folder := tmp_path / str(ranks))
        assert_same_bits(saved_tensors(folder / "resumed"), saved_tensors(folder / "straight"))
    alone, sharded = (column(tmp_path / ranks / "straight", "train/loss") for ranks in "12")
    assert len(alone) == 20 and alone[-1] < alone[0] - 0.3
    assert sharded == pytest.approx(alone, abs=1e-4)

    model = llmtrain.load(tmp_path / "2/resumed", plugins=f"examples.{example.stem}", dtype="fp32")
    assert model.transformer.can_use_cache
    cached, uncached = (
        model.generate(PROMPTS, max_tokens=[40, 5, 20], batch_size=2, use_cache=on) for on in (True, False)
    )
    assert cached == uncached and len(set(cached)) == 3


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_is_short_and_uses_only_public_names(example):
    assert len(example.read_text().splitlines()) < 60
    public = {"llmtrain": {"register", "Callback"}, "llmtrain.model": set(llmtrain.model.__all__)}
    for node in ast.walk(ast.parse(example.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("llmtrain"):
            assert {alias.name for alias in node.names} <= public[node.module]
        if isinstance(node, ast.Attribute):
            assert node.attr == "__init__" or not node.attr.startswith("_")
            assert getattr(node.value, "id", "") != "llmtrain" or node.attr in public["llmtrain"]


def test_a_model_with_a_plug_in_layer_opens_only_once_the_user_names_the_file(small_run, tmp_path):
    plugin = tmp_path / "mine.py"
    source = (ROOT / "examples/gated_attention.py").read_text().replace('"gated"', '"mine"')
    plugin.write_text(f"{source}\nopen({str(tmp_path / 'imported')!r}, 'w').close()\n")
    run = tmp_path / "run"
    assert (
        command("train", *small_run, f"run.dir={run}", f"run.plugins={plugin}", "model.layer_types=[mine]").returncode
        == 0
    )
    (tmp_path / "imported").unlink()

    commands = [
        f"generate {run} --max-tokens 2",
        f"eval {run}",
        f"export {run} {tmp_path}/out",
        f"generate {tmp_path}/out",
    ]
    for line in commands[:3]:
        assert main(line.split()) == 1
    with pytest.raises(
        llmtrain.errors.UserError, match=r"needs the mixer 'mine' .* trained with mine.py.* --plugin FILE"
    ):
        llmtrain.load(run)
    assert main(["train", *small_run, f"train.init_from={run}", f"run.dir={tmp_path}/next"]) == 1
    assert main(["report", str(run)]) == main(["status", str(run)]) == 0
    assert not (tmp_path / "imported").exists()
    for line in (*commands, f"report {run}"):
        assert main([*line.split(), "--plugin", str(plugin)]) == 0
    assert 'class="attention"' in (run / "report.html").read_text()
    assert (
        main(["train", *small_run, f"train.init_from={run}", f"run.dir={tmp_path}/next", f"run.plugins={plugin}"]) == 0
    )
