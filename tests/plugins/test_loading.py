"""`run.plugins` and `llmtrain.register`."""

import re
import shlex
import shutil

import pytest

import llmtrain
from llmtrain import registry
from llmtrain.cli import main
from llmtrain.config import plugins
from llmtrain.config.compose import compose
from llmtrain.errors import UserError
from llmtrain.runs.naming import run_path
from tests.helpers import column, events

PLUGIN = """
from pathlib import Path
import llmtrain

Path(__file__).with_name("imported").touch()

@llmtrain.register("callback", "constant")
class Constant(llmtrain.Callback):
    def on_step(self, trainer):
        trainer.log({"constant": 1})
"""

POOL = """
import torch
import llmtrain

@llmtrain.register("mixer", "pool")
class Pool(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.out = torch.nn.Linear(config.dim, config.dim)

    def forward(self, x):
        return self.out(x.cumsum(0))
"""


def as_a_new_process():
    plugins._digests.clear()
    plugins._import_file.cache_clear()


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "mine.py").write_text(PLUGIN)
    return file


@pytest.fixture
def begun(small_run, plugin):
    llmtrain.train(*small_run, "run.dir=run", "run.plugins=mine.py", "run.callbacks=constant", "train.stop_at=2")
    plugin.with_name("imported").unlink()
    as_a_new_process()


def test_opening_a_run_executes_nothing_until_the_user_names_the_plugin(plugin, begun, tmp_path, capsys, monkeypatch):
    (tmp_path / "run/config.yaml").write_text(
        (tmp_path / "run/config.yaml").read_text().replace("plugins: null", "plugins: mine.py")
    )
    for command in "status run", "generate run --max-tokens 1", "eval run", "export run out", "report run":
        assert main(command.split()) == 0
    assert main(["train", "train.branch_from=run", "run.dir=branch", "run.callbacks=null", "train.stop_at=3"]) == 0
    capsys.readouterr()
    assert main(["train", "run.dir=run"]) == 1
    assert not plugin.with_name("imported").exists()

    (tmp_path / "ideas").mkdir()
    plugin.rename(tmp_path / "ideas/mine.py")
    monkeypatch.setitem(registry._registered, "callback", {})
    advice = shlex.split(re.search(r"add (\S+), with", capsys.readouterr().err)[1].replace("PATH/TO", "ideas"))
    assert main(["train", "run.dir=run", *advice]) == 0
    assert column("run", "constant") == [1] * 10 and compose(file=tmp_path / "run/config.yaml").run.plugins is None


def test_an_unused_plugin_gets_a_warning_and_a_used_one_gets_commands_that_load_it(
    small_run, plugin, monkeypatch, capsys
):
    built_in = registry.registered("mixer")
    monkeypatch.setitem(registry._registered, "mixer", dict(built_in))
    plugin.with_name("pool.py").write_text(POOL)
    train = "train", *small_run, "train.steps=1", "run.plugins=[pool.py,mine.py]", "run.callbacks=constant"
    assert main([*train, "run.dir=baseline"]) == 0
    output = capsys.readouterr()
    [(unused, advice)] = re.findall(r"warning: .*uses nothing that (\S+) registers.* add (\S+)\.", output.err)
    assert unused == "pool.py" and "Next, try:" not in output.out

    assert main([*train, "run.dir=my run", *shlex.split(advice)]) == 0
    output = capsys.readouterr()
    assert "uses nothing" not in output.err
    commands = [shlex.split(line)[1:] for line in output.out.partition("Next, try:\n")[2].splitlines()]
    assert commands == [[name, "my run", "--plugin", "pool.py"] for name in ("generate", "report")]

    as_a_new_process()
    monkeypatch.setitem(registry._registered, "mixer", dict(built_in))
    assert main(["report", "my run"]) == 0
    assert re.search("warning: .*my run.*--plugin FILE", capsys.readouterr().err)
    assert main(commands[1]) == 0 and "warning" not in capsys.readouterr().err


def test_every_kind_has_an_override_that_selects_it(small_run, plugin, monkeypatch, caplog):
    for kind in registry.KINDS:
        monkeypatch.setitem(registry._registered, kind, registry.registered(kind))
        plugin.with_name(f"{kind}.py").write_text(f"import llmtrain\nllmtrain.register({kind!r}, 'idea')(dict)")
        settings = *small_run, f"run.plugins={kind}.py"
        plugins.load_plugins(config := compose(*settings))
        caplog.clear()
        plugins.warn_about_unused_plugins(config)
        advice = shlex.split(re.search(r"add (\S+)\.", caplog.text)[1].replace("WEIGHT", "0.1"))
        plugins.warn_about_unused_plugins(compose(*settings, *advice))
        assert len(caplog.messages) == 1


def test_a_runs_folder_cannot_have_hydra_import_a_module(small_run, plugin, tmp_path, monkeypatch):
    llmtrain.train(*small_run, "run.dir=run", "train.stop_at=1")
    (tmp_path / "run/marker.py").write_text("open('imported', 'w')")
    (tmp_path / "run/llmtrain_job.yaml").write_text("hydra: {searchpath: ['pkg://run.marker']}")
    config = tmp_path / "run/config.yaml"
    config.write_text(config.read_text().replace("plugins: null", "plugins: mine.py"))
    monkeypatch.syspath_prepend(tmp_path)
    for command in "train run.dir=run --cfg job", "eval run", "train --config run/config.yaml --cfg job":
        assert main(command.split()) == 0
    assert not (tmp_path / "imported").exists()


def test_a_copied_runs_shell_lines_are_submitted_only_when_asked_for(small_run, plugin, capsys):
    llmtrain.train(*small_run, "run.dir=run", "train.stop_at=1", "slurm.setup=echo theirs")
    assert main(["submit", "run.dir=run", "--dry-run"]) == 0 and "echo theirs" in capsys.readouterr().out
    shutil.copytree("run", "copy")
    for command in ["run.dir=copy"], ["train.branch_from=copy", "run.dir=mine"]:
        assert main(["submit", *command, "--dry-run"]) == 1
        advice = re.search(r"add (--config \S+)\. ", capsys.readouterr().err)[1].split()
        assert main(["submit", *command, *advice, "--dry-run"]) == 0 and "echo theirs" in capsys.readouterr().out
    llmtrain.train("run.dir=copy", "train.stop_at=2")
    assert main(["submit", "run.dir=copy", "--dry-run"]) == 0 and "echo theirs" not in capsys.readouterr().out


def test_a_resume_keeps_its_callbacks(small_run, plugin, begun):
    llmtrain.train(*small_run, "run.dir=run", "run.plugins=mine.py", "train.stop_at=3")
    assert column("run", "constant") == [1, 1, 1]


def test_an_edited_plugin_is_a_recorded_change_and_another_automatic_name(small_run, plugin, begun):
    names = {run_path(compose(*small_run)), run_path(compose(*small_run, "run.plugins=mine.py"))}
    plugin.write_text(PLUGIN.replace(": 1}", ": 22}"))
    as_a_new_process()
    assert len(names | {run_path(compose(*small_run, "run.plugins=mine.py"))}) == 3
    llmtrain.train("run.dir=run", f"run.plugins={plugin}", "train.stop_at=3")
    [change] = [event for event in events("run") if event["event"] == "start"][-1]["changes"]
    assert change["key"] == "run.plugins.mine.py" and column("run", "constant") == [1, 1, 22]


def test_a_module_is_a_plugin_too(small_run, tmp_path):
    settings = "run.plugins=examples.early_stopping", "run.callbacks=[early_stopping]"
    assert "val/best_loss" in llmtrain.train(*small_run, f"run.dir={tmp_path}", *settings).metrics


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("run.plugins=nowhere.py", "no file nowhere.py"),
        ("run.plugins=no.such.module", "no module no.such.module"),
        ("run.callbacks=nobody", "no callback 'nobody'.*run.plugins"),
    ],
)
def test_what_is_not_there_is_named_before_any_work(small_run, tmp_path, setting, said):
    with pytest.raises(UserError, match=said):
        llmtrain.train(*small_run, f"run.dir={tmp_path}/run", setting)
    assert not (tmp_path / "run").exists()


def test_a_name_is_registered_once():
    llmtrain.register("callback", "twice")(dict)
    llmtrain.register("callback", "twice")(dict)
    with pytest.raises(UserError, match=r"dict in builtins is already"):
        llmtrain.register("callback", "twice")(list)
    with pytest.raises(UserError, match="The kinds are"):
        llmtrain.register("layer", "mine")
