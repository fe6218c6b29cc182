import threading
import time
from pathlib import Path

import pytest

from llmtrain.config.compose import compose
from llmtrain.errors import UserError
from llmtrain.runs import identity, lease, naming
from llmtrain.runs.folder import RunFolder


def test_the_name_follows_every_setting_that_changes_the_numbers_and_not_the_code(monkeypatch):
    def name(*overrides):
        return naming.run_path(compose("data.train={web: a, code: b}", *overrides))

    plain = name()
    assert name("log.every=1", "train.micro_batch_size=1", "parallel.replicate=2", "train.stop_at=3") == plain
    changeable = [name("optim.lr=1"), name("data.train.web={path: a, weight: 2}")]
    changeable += map(name, ["train.precision=fp32", "parallel.fp8=true", "guard.enabled=false", "guard.loss_rise=1"])
    assert len({plain, *changeable}) == 7
    monkeypatch.setattr(identity, "source_digest", lambda: "upgraded")
    assert name() == plain
    assert {path.name.rpartition("-")[0] for path in changeable} == {plain.name.rpartition("-")[0]}
    assert name("run.seed=1").name.rpartition("-")[0] != plain.name.rpartition("-")[0]


def test_a_mapping_setting_names_a_run_whatever_its_key_order():
    values = "{eps: 1, alpha: 2}", "{alpha: 2, eps: 1}", "{alpha: 3, eps: 1}"
    first, reordered, other = (
        naming.run_path(compose("optim.name=torch.optim.RMSprop", f"optim.args={each}")) for each in values
    )
    assert first == reordered != other


def test_the_name_does_not_follow_a_paths_spelling():
    spellings = ["texts", "texts/", "./texts/", Path("texts").absolute()]
    assert len({naming.run_path(compose(f"data.train={path}")) for path in spellings}) == 1


def test_a_second_job_is_refused_until_the_first_ends(tmp_path):
    with (
        RunFolder(tmp_path).claim(),
        pytest.raises(UserError, match="in use"),
        RunFolder(tmp_path).claim(),
    ):
        pass
    with RunFolder(tmp_path).claim():
        assert RunFolder(tmp_path).identity().format == 2


def test_another_hosts_lease_is_held_only_while_it_has_a_heartbeat(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.2)
    path, dead = tmp_path / "lease", threading.Event()

    def other_host():
        while not dead.wait(0.01):
            with path.open("r+") as file:
                file.write(f"elsewhere process 1 {time.time()}")

    path.write_text("elsewhere process 1 0")
    holder = threading.Thread(target=other_host, daemon=True)
    holder.start()
    with pytest.raises(UserError, match="elsewhere"), lease.hold(path, "mine"):
        pass
    dead.set()
    holder.join()
    with lease.hold(path, "mine"):
        assert "elsewhere" not in path.read_text()


def test_a_users_own_files_are_not_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match=r"config\.yaml"), RunFolder(tmp_path).claim():
        pass
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_broken_lines_are_skipped_and_rewinding_drops_later_steps(tmp_path):
    run = RunFolder(tmp_path)
    run.metrics_file.write_text('{"step": 1}\n\0\0\0\n{"step": 2}\n{"ste')
    run.append_metrics({"step": 3})
    assert run.metrics() == [{"step": 1}, {"step": 2}, {"step": 3}]
    run.rewind_logs(1)
    run.append_metrics({"step": 2, "train/loss": float("nan")})
    assert run.metrics() == [{"step": 1}, {"step": 2, "train/loss": None}]
