import json
import sys

import pytest

import llmtrain
from llmtrain.cli import main
from llmtrain.errors import UserError
from llmtrain.inference import LanguageModel
from llmtrain.inference.prompt_file import Request, read_prompts
from tests.inference.models import RELEASED_RUN


def generate(capsys, *arguments):
    assert main(["generate", str(RELEASED_RUN), "--max-tokens", "9", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def test_a_prompt_is_streamed_or_given_as_json(capsys):
    options = ("--prompt", "To", "--temperature", "1.5", "--top-k", "9", "--top-p", "0.7", "--seed", "3")
    expected = llmtrain.load(RELEASED_RUN).generate("To", max_tokens=9, temperature=1.5, top_k=9, top_p=0.7, seed=3)
    assert generate(capsys, *options) == expected + "\n"
    result = json.loads(generate(capsys, *options, "--json"))
    assert (result["text"], result["tokens"], result["finish"]) == (expected, 9, "length")
    assert json.loads(generate(capsys, "--int8", "--device", "cpu", "--json"))["weight_bytes"] < result["weight_bytes"]


def test_a_file_is_answered_in_order(capsys, tmp_path):
    (file := tmp_path / "prompts.jsonl").write_text('{"prompt": "To"}\n{"prompt": "O", "max_tokens": 1.0}\n"a"\n')
    results = json.loads(generate(capsys, "--prompts", file, "--batch-size", 2, "--json"))["results"]
    assert [(each["prompt"], each["tokens"]) for each in results] == [("To", 9), ("O", 1), ("a", 9)]
    assert generate(capsys, "--prompts", file).startswith(f"=== 1\nTo{results[0]['text']}\n=== 2\nO")


def test_a_prompt_that_is_too_long_is_named_by_its_line(capsys, tmp_path):
    (file := tmp_path / "long.txt").write_text("To\n\n" + "x" * 40)
    assert main(["generate", str(RELEASED_RUN), "--prompts", str(file)]) == 1
    assert "long.txt, line 3: the prompt has 4" in capsys.readouterr().err


def test_a_terminal_is_shown_the_prompt_and_no_escape_codes(capsys, monkeypatch):
    monkeypatch.setattr(LanguageModel, "stream", lambda *_, **__: iter([" be", "\x1b[2J"]))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert generate(capsys, "--prompt", "To") == "To be\N{REPLACEMENT CHARACTER}[2J\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffTo be \r\n\r\n é\u2028x\r\n"),
        ("a.JSONL", '\ufeff{"prompt": "To be ", "id": 1}\r\n\r\n" é\u2028x"'),
        ("a.json", '[\n"To be ",\n{"prompt": " é\u2028x"}]'),
    ],
)
def test_byte_order_marks_and_windows_line_endings_are_accepted(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert list(read_prompts(tmp_path / name).values()) == [Request("To be "), Request(" é\u2028x")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "To be".encode("utf-16"), "not UTF-8"),
        ("a.txt", "To be".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", b"\n", "is empty"),
        ("a.json", b'["a", {"prompt": "b", "temperature": 0}]', "item 2: .* its own temperature"),
        ("a.csv", b"prompt\nTo be", "is a table"),
        ("a.jsonl", b'"a"\n\n{"text": "b"}', "line 3: .* `prompt`"),
        ("a.jsonl", b'{"prompt": "b", "max_tokens": 0}', "line 1: .*max_tokens"),
    ],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_prompts(tmp_path / name)
