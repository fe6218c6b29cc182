import shutil
import signal
import subprocess
import sys
import time

import pytest
import yaml

from llmtrain.cli import main
from llmtrain.config.compose import compose
from llmtrain.monitor.console import printable
from tests.helpers import CPU, ROOT, assert_same_bits, column, command, events, run, saved_tensors


def test_the_demo_needs_no_arguments(tmp_path):
    result = command("train", "train.steps=3", "eval.sample_tokens=5", "eval.tokens=500", cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    for expected in ("parameters", "step 3/3", "tokens/s", "Validation loss", "Sample:", "Next, try:", "demo's text"):
        assert expected in result.stdout
    assert "` attention backend" in result.stdout
    assert "\x1b" not in result.stdout and "warning" not in result.stdout.lower()
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


def test_torchrun_gives_the_losses_of_one_process(small_run, tmp_path):
    result = command("train", *small_run, f"run.dir={tmp_path}/deux rangés", ranks=2)
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("Validation loss") == 1
    alone = run(CPU, *small_run, f"run.dir={tmp_path}/alone").folder
    assert column(tmp_path / "deux rangés", "train/loss") == pytest.approx(column(alone, "train/loss"), abs=1e-4)


def test_a_killed_run_resumes_bit_for_bit(small_run, tmp_path):
    arguments = [*small_run, "train.steps=60", "checkpoint.every=1"]
    with command("train", *arguments, f"run.dir={tmp_path}/killed", background=True) as process:
        while process.poll() is None and not list(tmp_path.glob("killed/checkpoints/step-*")):
            time.sleep(0.01)
        process.kill()
    for name in ("killed", "uninterrupted"):
        assert main(["train", *arguments, f"run.dir={tmp_path}/{name}"]) == 0
    assert 0 < [event["step"] for event in events(tmp_path / "killed") if event["event"] == "start"][1] < 60
    assert_same_bits(saved_tensors(tmp_path / "killed"), saved_tensors(tmp_path / "uninterrupted"))


def test_a_run_dir_alone_resumes_and_its_config_file_starts_a_new_run(small_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["train", *small_run, "run.dir=first", "train.stop_at=4"]) == 0
    assert main(["train", "--config", "first/config.yaml"]) == 0
    assert column("first", "step")[-1] == 4
    assert main(["train", "run.dir=first"]) == 0
    assert_same_bits(saved_tensors("first"), saved_tensors(next(tmp_path.glob("runs/train-*"))))
    assert main(["train", "run.dir=first", "train.steps=9"]) == 1


@pytest.mark.parametrize("path", ["my/texts", "my/**/*.jsonl", "../start/my/texts/train.jsonl"])
def test_a_run_with_a_relative_path_resumes_from_another_folder(small_run, tmp_path, monkeypatch, path):
    (texts := tmp_path / "start/my/texts").mkdir(parents=True)
    shutil.copy(compose(*small_run).data.train, texts)
    monkeypatch.delattr("llmtrain.data.sources.hub.hub_files")  # my/texts must not be taken for a Hub dataset.
    monkeypatch.chdir(tmp_path / "start")
    assert main(["train", *small_run, f"data.train={path}", "run.dir=run", "train.stop_at=1"]) == 0
    monkeypatch.chdir(tmp_path)
    assert main(["train", "run.dir=start/run", "train.stop_at=2"]) == 0
    assert column("start/run", "step") == [1, 2]
    shutil.rmtree(texts.parent)
    assert main(["train", "run.dir=start/run"]) == 1


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["generate", "run", "Once upon"], "--prompt TEXT"),
        (["train", "--resume"], "run the same command again"),
        (["train", "--lr=1"], "KEY=VALUE, without dashes"),
        (["train", "--plugin", "pool.py"], "as run.plugins=FILE"),
        (["generate", "run", "run.plugins=pool.py"], "as --plugin FILE"),
        (["report", "run", "run.plugins=pool.py"], "as --plugin FILE"),
        (["eval", "run", "--plugins", "pool.py"], "as --plugin FILE"),
        (["status", "run", "--all"], "no option --all.\n"),
    ],
)
def test_an_unknown_argument_gets_a_hint_that_suits_the_command(arguments, expected, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert expected in capsys.readouterr().err


def test_a_run_dir_alone_finds_its_settings_before_a_save_and_from_the_remote(small_run, tmp_path, capsys):
    short = [f"run.dir={tmp_path}/run", f"checkpoint.remote={tmp_path}/remote"]
    assert main(["train", *small_run, *short, "train.stop_at=1"]) == 0
    (tmp_path / "run/events.jsonl").unlink()
    for gone, arguments in (("run/checkpoints", short[:1]), ("run", short)):
        shutil.rmtree(tmp_path / gone)
        capsys.readouterr()
        assert main(["train", *arguments, "--cfg", "job"]) == 0
        assert yaml.safe_load(capsys.readouterr().out)["data"]["train"].endswith("train.jsonl")


def test_closing_the_terminal_saves_the_run(small_run, tmp_path, request):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, the run would ignore the signal.
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, inherited))
    with command("train", *small_run, "train.steps=99999", f"run.dir={tmp_path}", background=True) as process:
        next(line for line in process.stdout if line.startswith("step"))
        process.stdout.close()
        process.send_signal(signal.SIGHUP)
    assert [event["event"] for event in events(tmp_path)] == ["start", "save", "stop"]


def test_a_sweep_trains_each_job(small_run, tmp_path):
    assert main(["train", *small_run, "--multirun", "optim.lr=0.01,0.02", "train.steps=2", f"run.dir={tmp_path}"]) == 0
    assert [column(tmp_path / f"optim.lr={lr}", "train/lr")[0] for lr in (0.01, 0.02)] == pytest.approx([0.01, 0.02])


@pytest.mark.parametrize("flags", [["--config", "{}/train.yaml"], ["--config-path", "{}", "--config-name", "train"]])
def test_cfg_job_prints_the_composed_settings(tmp_path, capsys, flags):
    (tmp_path / "train.yaml").write_text("data: {train: corpus}\nmodel: 1b")
    assert main(["train", *(flag.format(tmp_path) for flag in flags), "--cfg", "job", "model.layers=3"]) == 0
    model = yaml.safe_load(capsys.readouterr().out)["model"]
    assert (model["dim"], model["layers"]) == (2048, 3)


@pytest.mark.parametrize(
    ("argument", "message"),
    [("data.train=absent", "absent"), ("parallel.replicate=2", "parallel.replicate"), ("--config=no.yaml", "no.yaml")],
)
def test_bad_input_gives_a_message_and_leaves_no_run(tmp_path, monkeypatch, capsys, argument, message):
    monkeypatch.chdir(tmp_path)
    assert main(["train", argument]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("runs/*"))


def test_a_typo_is_refused_before_torch_is_imported():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / "train.py", "train.stpes=1"], capture_output=True, text=True
    )
    assert (result.returncode, "Did you mean train.steps?" in result.stderr) == (1, True)
    assert "torch" not in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("arguments", [("export", "out"), ("generate", "--max-tokens=2")])
def test_opening_a_model_does_not_import_the_compiler(small_run, tmp_path, arguments):
    folder = run(CPU, *small_run, f"run.dir={tmp_path}/run", "train.steps=1").folder
    result = command(arguments[0], folder, *arguments[1:], cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stdout.splitlines()}
    assert (result.returncode, imported & {"torch", "torch._dynamo", "torch.distributed.tensor"}) == (0, {"torch"})


def test_doctor_says_what_works_and_what_to_install(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "absent-compiler")
    assert main(["doctor"]) == 0
    lines = {line[6:24].strip(): line for line in capsys.readouterr().out.splitlines()}
    assert lines["attention sdpa"].startswith("ok") and lines["collectives"].startswith("ok")
    assert lines["compiler"].startswith("no") and "install" in lines["compiler"]


def test_characters_that_the_locale_lacks_are_escaped():
    result = command("train", "data.train=é", "--cfg", "job", env={"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, "train: \\xe9" in result.stdout) == (0, True)


def test_a_sample_cannot_send_escape_sequences():
    assert printable("a\x1b]0;title\x07\n\tb") == "a\ufffd]0;title\ufffd\n\tb"
