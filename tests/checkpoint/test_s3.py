"""Against rclone's S3 server, on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import time

import pytest

from benchmarks.processes import Processes
from llmtrain.runs.folder import RunFolder
from tests.helpers import CPU, assert_same_bits, column, events, run, saved_tensors
from tests.launching.jobs import needs

KEYS = "tester,dummy-secret"

pytestmark = needs("rclone")


@pytest.fixture
def server(tmp_path):
    """The environment of its clients. It keeps the bucket `runs` in `tmp_path/store`."""
    (tmp_path / "store/runs").mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    line = ["rclone", "serve", "s3", tmp_path / "store", "--addr", f"127.0.0.1:{address[1]}", "--auth-key", KEYS]
    with subprocess.Popen([*line, "--config", os.devnull, "--cache-dir", tmp_path / "rclone", "--quiet"]) as process:
        try:
            while process.poll() is None:
                with socket.socket() as client:
                    if client.connect_ex(address) == 0:
                        break
                time.sleep(0.05)
            assert process.poll() is None, "`rclone serve s3` needs rclone 1.65 or newer"
            yield {
                "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{address[1]}",
                "AWS_ACCESS_KEY_ID": "tester",
                "AWS_SECRET_ACCESS_KEY": "dummy-secret",
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "NO_PROXY": "127.0.0.1",
            }
        finally:
            process.kill()


def test_a_killed_run_whose_disk_is_gone_ends_like_the_reference(small_run, server, tmp_path):
    settings = *small_run, "train.steps=60", "checkpoint.every=4", "model.layers=1", "eval.every=60"
    reference = run(CPU, *settings, f"run.dir={tmp_path}/reference").folder
    disk, log, stored = tmp_path / "disk", tmp_path / "output", RunFolder(tmp_path / "store/runs/first")
    command = *settings, f"run.dir={disk}/run", "checkpoint.remote=s3://runs/first"

    job = Processes(command, 1, log, server)
    assert job.until(lambda: (stored.path / "has-saved").exists()), log.read_text()
    job.send(signal.SIGKILL)
    assert job.wait() == [-signal.SIGKILL]
    shutil.rmtree(disk)

    for wrong, env in (((), {"AWS_SECRET_ACCESS_KEY": "stale"}), (("checkpoint.remote=s3://rnus/first",), {})):
        assert Processes((*command, *wrong), 1, log, server | env).wait() == [1]
        assert "error: checkpoint.remote: cannot" in log.read_text() and not (disk / "run").exists()

    Processes(command, 1, log, server).succeed()
    first, second = (event["step"] for event in events(disk / "run") if event["event"] == "start")
    assert first == 0 < second < 60
    assert column(disk / "run", "train/loss") == column(reference, "train/loss")
    assert_same_bits(saved_tensors(disk / "run"), saved_tensors(reference))
    assert_same_bits(saved_tensors(stored.path), saved_tensors(reference))
