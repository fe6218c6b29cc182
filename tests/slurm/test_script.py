import os
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

from llmtrain.cli import main
from llmtrain.config.compose import compose
from llmtrain.config.dump import to_yaml
from llmtrain.config.launching import SlurmConfig
from llmtrain.errors import UserError
from llmtrain.runs.flags import Flags
from llmtrain.runtime.launcher import set_env_from_srun
from llmtrain.slurm import queue


@pytest.fixture
def dry_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def script(*settings):
        assert main(["submit", "--dry-run", "data.train=corpus", *settings]) == 0
        return capsys.readouterr().out

    return script


def test_a_dry_run_prints_a_clean_script_with_every_option_and_writes_nothing(dry_run, tmp_path):
    script = dry_run(
        "slurm={nodes: 8, gpus_per_node: 8, time: '1-00:00:00', partition: gpu, account: lab, qos: high}",
        "slurm.mail=me@example.org",
        "slurm.directives=-C 'a|b' --mem=1T",
        "slurm.setup=module load cuda",
        "data.train=https://me:hunter2@example.org/a.jsonl",
    )
    directives = {line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH")}
    assert directives >= {
        "--nodes=8", "--ntasks-per-node=1", "--gpus-per-node=8", "--exclusive", "--time=1-00:00:00", "--partition=gpu",
        "--account=lab", "--qos=high", "--mail-user=me@example.org", "--signal=B:USR1@300", '-C "a|b"', "--mem=1T",
    }  # fmt: skip
    assert "--mem=0" not in directives and "hunter2" not in script
    assert "\nmodule load cuda\n" in script and "--nproc-per-node=8" in script
    assert not list(tmp_path.iterdir())
    shellcheck = shutil.which("shellcheck", path=Path(sys.executable).parent)
    linted = subprocess.run([shellcheck, "-"], input=script, capture_output=True, text=True)
    assert linted.returncode == 0, linted.stdout


def test_a_small_job_shares_its_node_and_gets_enough_cpus(dry_run):
    script = dry_run("slurm.gpus_per_node=2")
    assert "--cpus-per-task=16" in script and "--exclusive" not in script


def test_a_tilde_is_expanded(dry_run):
    script = dry_run("slurm={python: '~/env/python', container: '~/a.sif', mounts: '~/b:~/c~/d'}")
    assert all(f"{Path.home()}/{name}" in script for name in ("env/python", "a.sif", "b:", "c~/d"))


def test_submit_prints_the_time_limit_and_warns_about_the_demo_corpus(capsys):
    assert main(["submit", "--dry-run", "slurm.time=24:00"]) == 0
    message = capsys.readouterr().err
    assert "0 h 24 min" in message and "set data.train" in message


def test_a_container_gets_the_folders_that_the_run_needs(dry_run, tmp_path, tmp_path_factory):
    texts, scratch, safe = map(tmp_path_factory.mktemp, ("texts", "scratch", "safe"))
    common = (
        f"data.train={texts}/*.jsonl",
        f"run.dir={scratch}/run",
        "slurm.mounts=/x:/y:ro",
        f"checkpoint.remote={safe}",
    )
    mounts = ",".join(f"{path}:{path}" for path in sorted([tmp_path, texts, scratch, safe])) + ",/x:/y:ro"
    pyxis, apptainer = (dry_run(*common, f"slurm.container={image}") for image in ("registry#image:1", "/image.sif"))
    assert f"'--container-image=registry#image:1' --container-mounts={mounts} " in pyxis
    assert f"apptainer exec --nv --bind={mounts} --pwd={tmp_path} /image.sif" in apptainer
    assert sys.executable not in pyxis + apptainer


@pytest.mark.parametrize(
    "setting",
    [
        "slurm.partition=a\ntouch b",
        "slurm.directives=--comment='a\ntouch b'",
        "slurm.directives=touch b",
        "slurm.directives=--comment='a",
        "slurm.directives=--time-min=5 -N 4",
        "slurm.time=4h",
        "slurm.container=docker://me:hunter2@registry/image",
        "run.dir=a\ntouch b",
    ],
)
def test_what_cannot_be_written_safely_is_refused_by_key(setting, capsys):
    assert main(["submit", "--dry-run", setting]) == 1
    assert setting.partition("=")[0] in capsys.readouterr().err


def test_an_images_digest_and_a_later_line_are_not_taken_for_a_password():
    config = compose("slurm.container=docker://host:5000/a@sha256:ab", "slurm.setup=X=http://proxy:3128\nY=me@home")
    assert yaml.safe_load(to_yaml(config))["slurm"] == asdict(config.slurm)


def test_times_are_read_as_slurm_reads_them(tmp_path):
    minutes = {"90": 90, "90:30": 90.5, "2:30:00": 150, "1-2": 1560, "1-2:30": 1590, "1-0:0:30": 1440.5, "0": None}
    assert {time: SlurmConfig(time=time).limit_minutes for time in minutes} == minutes
    assert SlurmConfig(time="8").warning_s == 120
    with pytest.raises(UserError, match=r"slurm\.warning_minutes"):
        compose("slurm.time=10", "slurm.warning_minutes=9")
    (tmp_path / "mine.yaml").write_text("slurm: {time: 12:00:00}")
    with pytest.raises(UserError, match="quotes"):
        compose(file=tmp_path / "mine.yaml")


def test_the_job_gets_exactly_the_settings_and_only_its_owner_the_credentials(tmp_path, monkeypatch):
    monkeypatch.setattr(queue, "_call", lambda *_: "7;cluster\n")
    config = compose(
        "model=1b", "data.train={a: 'https://me:hunter2@example.org/a'}", r"slurm.setup=echo \${A} \\\${B}"
    )
    submission = queue.Submission(tmp_path)
    assert submission.submit("", config) == "7"
    assert compose(file=submission.config_file) == config
    assert submission.config_file.stat().st_mode & 0o077 == 0


def test_a_pin_holds_for_the_settings_that_made_it(tmp_path):
    flags = Flags(tmp_path)
    flags.pin(compose("data.train=a"))
    assert flags.is_pinned(compose("data.train=a", "log.every=3"))
    assert not flags.is_pinned(compose("data.train=b"))
    assert not flags.is_pinned(compose("data.train=a"))


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, ["19", "20", "3", "4", "gpu07-ib"]),
        ({"CUDA_VISIBLE_DEVICES": "3", "MASTER_ADDR": "mine"}, ["19", "20", "0", "4", "mine"]),
        ({"SLURM_PTY_PORT": "1"}, [None] * 5),
        ({"WORLD_SIZE": "3"}, [None, "3", None, None, None]),
    ],
)
def test_srun_variables_are_translated_except_under_torchrun_or_a_shell(monkeypatch, more, expected):
    step = {"PROCID": "19", "LOCALID": "3", "NODEID": "2", "JOB_ID": "5", "STEP_ID": "0", "STEP_NUM_TASKS": "20"}
    step |= {"STEP_TASKS_PER_NODE": "8(x2),4", "STEP_NODELIST": "gpu[07,09]-ib,other"}
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": value for name, value in step.items()} | more)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: Path("/no scontrol").read_text())
    set_env_from_srun()
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
    assert [os.environ.get(name) for name in names] == expected
