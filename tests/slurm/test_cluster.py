"""Against a real Slurm of two nodes, from scripts/local-slurm."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from llmtrain.cli import main
from llmtrain.runs.folder import RunFolder
from llmtrain.slurm.queue import Submission
from tests.helpers import ROOT, assert_same_bits, column, on_ranks, run, saved_tensors
from tests.launching.jobs import Disturbance, events_named, needs, wait_for_steps, wait_until

pytestmark = needs("slurmctld", "slurmd", "sbatch", "munged")
# Simulates a controller that drops each kind of request once, and sends its SIGTERM late.
BUSY = """busy() { ! mkdir "$run_dir/dropped $1 $2" 2>/dev/null && command "$@"; }
squeue() { kill $BASHPID; busy squeue "$@"; }; scontrol() { busy scontrol "$@"; }"""
SLOW = "time.sleep(1)\n"


@pytest.fixture(scope="module", autouse=True)
def cluster():
    script = ROOT / "scripts/local-slurm"
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        Path(folder).chmod(0o755)  # munge's socket must be open to all.
        patch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        patch.setenv("FIRST_JOB_ID", str(1 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])))
        subprocess.run([script, "start", folder], check=True, stdout=subprocess.DEVNULL)
        try:
            yield
        finally:
            subprocess.run([script, "stop", folder], check=True)


def slurm(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def submit(folder, *settings):
    assert main(["submit", "slurm.gpus_per_node=0", *settings, f"run.dir={folder}"]) == 0
    return Submission(folder).id_file.read_text()


def field(job, name):
    return re.search(rf"\b{name}=(\S*)", slurm("scontrol", "show", "job", job))[1]


def end_of(job):
    """Wait for the job to end. Return its final state and its number of requeues."""
    wait_until(lambda: job not in slurm("squeue", "--noheader", "--format=%i").split())
    return field(job, "JobState"), int(field(job, "Restarts"))


def state(folder, capsys):
    capsys.readouterr()
    assert main(["status", str(folder), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["state"]


def test_a_job_that_is_warned_preempted_killed_and_cancelled_ends_like_an_uninterrupted_run(
    small_run, tmp_path, monkeypatch, capsys
):
    settings, folder = (*small_run, "train.steps=120"), tmp_path / "run"
    disturbance = Disturbance(tmp_path, SLOW + "time.sleep(40 * stopping)")  # Longer than torchrun would wait.
    for name, value in disturbance.env.items():
        monkeypatch.setenv(name, value)
    job = submit(folder, *settings, "slurm.nodes=2", "slurm.time=60", "slurm.warning_minutes=10")

    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=10")  # This makes Slurm send its time-limit warning.
    wait_for_steps(folder, start=1, steps=1)
    step = slurm("scontrol", "show", "step", f"{job}.0")
    assert "Nodes=2 CPUs=8 Tasks=2" in step, step
    wait_until(lambda: field(job, "Restarts") == "1")
    disturbance.set(SLOW)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    assert RunFolder(folder).checkpoints()[-1] == RunFolder(folder).checkpoint(events_named(folder, "stop")[0]["step"])

    wait_for_steps(folder, start=2)
    assert state(folder, capsys) == "running"
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")

    wait_for_steps(folder, start=3)
    disturbance.set(SLOW + "if rank == 1 and os.environ['SLURM_RESTART_COUNT'] == '2': os.kill(os.getpid(), 9)")

    wait_for_steps(folder, start=4)
    wait_until(lambda: column(folder, "step")[-1] >= events_named(folder, "start")[3]["step"] + 5)
    slurm("scancel", job)
    assert end_of(job) == ("CANCELLED", 3)
    assert state(folder, capsys) == "stopped"

    disturbance.set("")
    assert end_of(submit(folder)) == ("COMPLETED", 0)  # It reuses the previous settings and nodes.
    starts, stops = ([event["step"] for event in events_named(folder, name)] for name in ("start", "stop"))
    assert len(starts) == 5 and [starts[1], starts[2], starts[4]] == stops
    assert {event["ranks"] for event in events_named(folder, "start")} == {2}
    assert state(folder, capsys) == "finished"
    on_ranks(2, run, *settings, f"run.dir={tmp_path}/reference")
    assert_same_bits(saved_tensors(folder), saved_tensors(tmp_path / "reference"))
    assert column(folder, "train/loss") == column(tmp_path / "reference", "train/loss")


def fake_torchrun(folder, lines):
    """Settings that run these shell lines in place of torchrun, on one CPU."""
    folder.mkdir()
    program = folder / "python"
    program.write_text(f"#!/bin/bash\ncd {shlex.quote(str(folder))}\nstart=${{SLURM_RESTART_COUNT:-0}}\n{lines}\n")
    program.chmod(0o755)
    return f"slurm.python={program}", "slurm.cpus_per_node=1", "slurm.retries=1", f"slurm.setup={BUSY}"


def test_when_the_script_requeues_and_when_not(small_run, tmp_path, capsys):
    long_job = "touch began; ((start)) && touch done || sleep 600"
    cases = {
        "overruns its limit": (long_job, "node1", ("COMPLETED", 1)),
        "loses its node": (long_job, "node2", ("COMPLETED", 1)),
        "crashes": ("exit 1", "node1", ("FAILED", 1)),
        "crashes after saves": (
            "mkdir -p checkpoints/step-0$start; ((start == 3)) && touch done",
            "node1",
            ("COMPLETED", 3),
        ),
        "diverges": ("touch diverged", "node1", ("FAILED", 0)),
        "is stopped while warned": ("touch pause stop", "node1", ("COMPLETED", 0)),
    }
    jobs = {
        name: submit(tmp_path / name, *small_run, *fake_torchrun(tmp_path / name, lines), f"slurm.directives=-w {node}")
        for name, (lines, node, _) in cases.items()
    }
    wait_until(lambda: len(list(tmp_path.glob("*/began"))) == 2)
    slurm("scontrol", "update", f"JobId={jobs['overruns its limit']}", "EndTime=now+2")
    slurm("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=lost")
    wait_until(lambda: field(jobs["loses its node"], "JobState") == "PENDING")
    slurm("scontrol", "update", "NodeName=node2", "State=RESUME")
    assert {name: end_of(job) for name, job in jobs.items()} == {name: case[2] for name, case in cases.items()}
    assert state(tmp_path / "crashes", capsys) == "failed"


def test_a_queued_run_is_pinned_shown_not_submitted_twice_and_stopped(small_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    original = next(each for each in small_run if each.startswith("tokenizer.path=")).partition("=")[2]
    tokenizer, corpus = Path(shutil.copy(original, tmp_path)), tmp_path / "corpus"
    corpus.mkdir()
    shutil.copy(Path(original).parents[1] / "train.jsonl", corpus)
    settings = [*small_run, "data.train=corpus", f"tokenizer.path={tokenizer}", "slurm.gpus_per_node=0"]

    for mistake in ("slurm.partition=absent", "data.train=absent", "slurm.setup=if", "parallel.replicate=2"):
        assert main(["submit", *settings, mistake]) == 1
        assert re.split("[.=]", mistake)[1] in capsys.readouterr().err
    assert main(["submit", *settings, f"checkpoint.remote={tokenizer}/beneath a file"]) == 1
    assert "checkpoint.remote" in capsys.readouterr().err
    assert main(["submit", *settings, "model.layers=8000", "model.ffn_dim=100000"]) == 1
    assert "checkpoints will need" in capsys.readouterr().err
    assert not list(tmp_path.glob("runs/*/run.json"))

    assert main(["submit", *settings, "slurm.directives=--hold"]) == 0
    folder = next(tmp_path.glob("runs/corpus-*"))
    assert state(folder, capsys) == "queued"
    assert main(["submit", *settings]) == 1
    assert "is pending" in capsys.readouterr().err
    assert main(["stop", str(folder), "--wait"]) == 0
    assert end_of(Submission(folder).id_file.read_text()) == ("CANCELLED", 0)

    tokenizer.unlink()
    (corpus / "later.jsonl").write_text("not even JSON")
    monkeypatch.setattr("llmtrain.training.resume.leases.source_digest", lambda: "edited")
    assert main(["train", "--config", str(Submission(folder).config_file)]) == 0
    assert column(folder, "step")[-1] == 10


def test_user_values_are_never_run_as_shell_code(small_run, tmp_path, monkeypatch):
    text = """a b $(touch pwned) `touch pwned` "q" 'r' #s %j ; é {{ x }} *"""
    (home := tmp_path / f"home {text}").mkdir()
    monkeypatch.chdir(home)
    folder = home / text
    program = fake_torchrun(folder, 'printf "%s\\n" "$OLDPWD" "${@: -1}" "$GREETING" >seen; touch done')
    comment = shlex.quote(text + "\\")
    job = submit(
        folder, *small_run, *program, f"slurm.mail={text}", f"slurm.directives=--comment={comment}",
        "slurm.setup=export GREETING=hello\r\nGREETING=\\${GREETING}!\r\n",
    )  # fmt: skip
    assert end_of(job) == ("COMPLETED", 0)
    assert slurm("squeue", "--states=all", "--noheader", f"--jobs={job}", "--format=%j|%k") == f"{text}|{text}\\"
    assert (folder / "seen").read_text().splitlines() == [str(home), f"{folder}/slurm/job.yaml", "hello!"]
    assert "Start 1" in (folder / f"slurm/{job}.log").read_text()
    assert not list(tmp_path.rglob("pwned"))
    assert main(["train", "--config", f"{folder}/slurm/job.yaml", "train.stop_at=1"]) == 0
    assert main(["train", f"run.dir={folder}"]) == 0


def test_a_run_goes_from_bare_srun_to_the_example_script(small_run, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    line = ["srun", "--nodes=2", "--ntasks=2", "llmtrain", "train", *small_run, f"run.dir={tmp_path}/run"]
    result = subprocess.run([*line, "train.stop_at=5"], capture_output=True, text=True, timeout=240)
    assert (result.returncode, result.stderr.count("parameters")) == (0, 1), result.stderr

    script = tmp_path / "example.sbatch"
    script.write_text((ROOT / "scripts/example.sbatch").read_text().replace("#SBATCH --gpus-per-node=8\n", ""))
    job = slurm("sbatch", "--parsable", f"--output={tmp_path}/log", script, tmp_path / "run", *small_run)
    assert end_of(job) == ("COMPLETED", 0), (tmp_path / "log").read_text()
    assert [(event["step"], event["ranks"]) for event in events_named(tmp_path / "run", "start")] == [(0, 2), (5, 2)]
