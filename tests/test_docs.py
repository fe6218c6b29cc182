"""The code and the commands in the docs work as written."""

import re
import runpy
import shlex
import shutil

import pytest

from llmtrain.cli import main
from tests.helpers import ROOT, column, make_stepper, settings, take_steps

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("page", "file", "setting"),
    [
        ("README.md", "relu2.py", "model.feed_forward=relu2"),
        ("docs/extending.md", "mine.py", "model.feed_forward=geglu"),
        ("docs/extending.md", "gru.py", "model.layer_types=[gru]"),
        ("docs/extending.md", "entropy.py", "train.losses.confidence=0.1"),
        ("docs/extending.md", "bigram.py", "model.name=bigram"),
    ],
)
def test_each_plug_in_trains(page, file, setting):
    [code] = (block for block in code_blocks(page, "python") if block.startswith(f"# {file}"))
    name = re.search(r'register\("\w+", "(\w+)"', code)[1]
    exec(code.replace(f'"{name}"', f'"docs_{name}"'), {"__name__": "docs"})  # Other tests register the same names.
    reports = take_steps(make_stepper(settings(setting.replace(name, f"docs_{name}"))))
    assert reports[-1]["loss"] < reports[0]["loss"] - 1


def test_the_tutorial_runs_with_a_smaller_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts").mkdir()
    shutil.copy(ROOT / "llmtrain/demo/shakespeare.jsonl.xz", "texts")
    [job] = code_blocks("docs/tutorial.md", "yaml")
    (tmp_path / "job.yaml").write_text(job.replace("dim: 128", "dim: 16").replace("2048", "256"))
    lines = [line for block in code_blocks("docs/tutorial.md", "sh") for line in block.splitlines()]
    for line in (line for line in lines if line.startswith("llmtrain ")):
        assert main(shlex.split(line)[1:]) == 0, line
    assert column("runs/plays", "step")[-1] == 400 and (tmp_path / "report.html").exists()
    capsys.readouterr()
    (tmp_path / "use.py").write_text(*code_blocks("docs/tutorial.md", "python"))
    runpy.run_path("use.py")
    assert capsys.readouterr().out.startswith("ROMEO.")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_files_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
    packages = "|".join(path.name for path in (ROOT / "llmtrain").iterdir() if path.is_dir())
    for path in re.findall(rf"`((?:{packages})/[\w/]+\.py)`", page.read_text()):
        assert (ROOT / "llmtrain" / path).exists(), path
