"""Two hosts, simulated by network namespaces that are connected only to each other."""

import os
import subprocess
import sys

import pytest

from tests.helpers import assert_same_bits, on_ranks, run, saved_tensors
from tests.launching.jobs import Disturbance, events_named, needs, wait_for_steps

pytestmark = needs("ip", root=True)


def ip(line):
    subprocess.run(["ip", *line.split()], check=True)


@pytest.fixture
def hosts():
    names = [f"llmtrain-{os.getpid()}-{index}" for index in range(2)]
    try:
        for name in names:
            ip(f"netns add {name}")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for index, name in enumerate(names):
            ip(f"-n {name} address add 192.0.2.{index + 1}/24 dev wire")
            ip(f"-n {name} link set lo up")
            ip(f"-n {name} link set wire up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def test_a_cut_link_ends_the_job_on_both_and_it_resumes(small_run, tmp_path, hosts):
    settings = (*small_run, "train.steps=40", "checkpoint.every=2", "job.timeout_s=8")
    disturbance = Disturbance(tmp_path, "time.sleep(0.5)")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=192.0.2.1"]
    training = ["-m", "llmtrain", "train", *settings, f"run.dir={tmp_path}/run"]

    def job(meanwhile):
        launchers = [
            subprocess.Popen(
                ["ip", "netns", "exec", host, *torchrun, f"--node-rank={index}", *training],
                env=os.environ | disturbance.env | {"GLOO_SOCKET_IFNAME": "wire"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for index, host in enumerate(hosts)
        ]
        try:
            meanwhile()
            # Far less than a collective, or TCP, would take to give up.
            return [(launcher.communicate(timeout=200)[0], launcher.returncode) for launcher in launchers]
        finally:
            for launcher in launchers:
                launcher.terminate()

    def cut():
        wait_for_steps(tmp_path / "run", start=1, steps=5)
        ip(f"-n {hosts[1]} link set wire down")

    (first, first_status), (second, second_status) = job(cut)
    assert first_status and "Rank 1 on" in first and "cut off" in first, first
    assert second_status and "lost contact" in second, second

    ip(f"-n {hosts[1]} link set wire up")
    disturbance.set("")
    results = job(lambda: None)
    assert [status for _, status in results] == [0, 0], results
    assert 0 < events_named(tmp_path / "run", "start")[1]["step"] < 40
    on_ranks(2, run, *settings, f"run.dir={tmp_path}/reference")
    assert_same_bits(saved_tensors(tmp_path / "run"), saved_tensors(tmp_path / "reference"))
