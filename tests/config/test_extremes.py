"""Absurd settings and files are refused with a message, and quickly."""

import errno

import pytest

from llmtrain.cli import main, stop
from llmtrain.config.compose import compose, compose_jobs
from llmtrain.config.validate import SETTINGS, UNBOUNDED, to_config, union_members
from llmtrain.errors import UserError
from llmtrain.inference.prompt_file import read_prompts

NUMERIC = [key for key, declared in SETTINGS.items() if {int, float} & set(union_members(declared.type))]
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(10))


@pytest.mark.parametrize("value", [1e300, 10**40, float("nan")])
def test_every_number_has_a_limit(value):
    for key in set(NUMERIC) - set(UNBOUNDED):
        tree = value
        for name in reversed(key.split(".")):
            tree = {name: tree}
        with pytest.raises(UserError, match=key):
            to_config(tree)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.steps=1e30", r"must be at most 1e\+18, not 1e\+30"),
        ("job.timeout_s=1e10", r"must be at most 1e\+09"),
        ("model.layers=1000000", "must be at most 8192"),
        ("profile.steps=[1,99999999999999999999]", "must be at most"),
        ("train.steps=" + "9" * 5000, "train.steps: "),
        ("train.steps=" + "[" * 5000 + "]" * 5000, "nested"),
        ("train" + ".a" * 5000 + "=1", "nested"),
        ("run.seed=range(1000000000000)", "more than 10,000 values"),
    ],
    ids=lambda text: text[:24],
)
def test_an_absurd_argument_is_refused(argument, message):
    with pytest.raises(UserError, match=message) as refusal:
        compose_jobs([argument], None, None, multirun=True)
    assert len(str(refusal.value)) < 300


@pytest.mark.parametrize(
    "text",
    [
        "train: " + "[" * 5000 + "]" * 5000,
        ALIASES,
        "a: &a [*a]",
        "? train" + ".a" * 5000 + "\n: 1",
        "train: {steps: " + "9" * 5000 + "}",
        'run: {dir: "a\\0"}',
    ],
    ids=["deep", "aliases", "loop", "key", "digits", "nul"],
)
def test_an_absurd_file_is_refused(tmp_path, text):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(UserError, match=r"job\.yaml|run\.dir"):
        compose(file=tmp_path / "job.yaml")


def test_an_ordinary_alias_works(tmp_path):
    (tmp_path / "job.yaml").write_text("data: {train: {a: &a {path: x, min_tokens: 3}, b: {<<: *a, path: y}}}")
    assert compose(file=tmp_path / "job.yaml").data.train["b"].min_tokens == 3


def test_a_deeply_nested_prompt_is_refused(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "x", "m": ' + "[" * 200_000 + "]" * 200_000 + "}")
    with pytest.raises(UserError, match="line 1: is nested too deeply"):
        read_prompts(tmp_path / "a.jsonl")


def test_a_permission_error_names_the_file_without_a_traceback(monkeypatch, capsys):
    def run(_):
        raise OSError(errno.EACCES, "Permission denied", "theirs/run.json")

    monkeypatch.setattr(stop, "run", run)
    assert main(["stop", "theirs"]) == 1
    assert "error: theirs/run.json: Permission denied. Ask its owner" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("a.jsonl", ["a.jsonl"]),
        ("é b*.py", ["é b*.py"]),
        ("[007, é b, http://h/a?b=1]", ["007", "é b", "http://h/a?b=1"]),
        ("['a,b',c]", ["a,b", "c"]),
    ],
)
def test_a_list_of_names_needs_no_quotes(text, items):
    assert compose(f"data.exclude={text}").data.exclude == items
